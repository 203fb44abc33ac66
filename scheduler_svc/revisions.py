"""The models. Each revision of one has a core of its own, and lives while it has workers or requests.

The registry decides which of them serves a name. This file gives it the time, and turns its answers into messages.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic, time_ns
from typing import Any, NamedTuple

import structlog

from scheduler_svc.core.adapters import Adapter, AdapterRegistry
from scheduler_svc.core.config import Config, Limits
from scheduler_svc.core.encoder_scheduler import EncoderScheduler
from scheduler_svc.core.quotas import Quotas
from scheduler_svc.core.registry import Applicant, Claim, Registry
from scheduler_svc.core.replicas.base import AnyReplica
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.dispatch.adapters import WorkerAdapters
from scheduler_svc.dispatch.base import BaseDispatcher
from scheduler_svc.dispatch.decoder import Dispatcher
from scheduler_svc.dispatch.encoder import EncoderDispatcher
from scheduler_svc.telemetry.recorder import Recorder
from steeple.results import fields_of
from steeple.v1 import inference_pb2 as public
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1 import worker_pb2

log = structlog.get_logger()


class Refusal(NamedTuple):
    reason: str
    # Otherwise the worker should ask again.
    is_final: bool


class Revision:
    def __init__(
        self, revision_id: str, name: str, kind: public.ModelKind, config: Config, quotas: Quotas, recorder: Recorder
    ) -> None:
        self.id = revision_id
        self.name = name
        self.kind = kind or public.MODEL_KIND_GENERATE
        # None until a worker describes it: after a restart, its requests may come first.
        self.model: pb.Model | None = None
        self.dispatcher: BaseDispatcher[Any, Any] = (
            Dispatcher(Scheduler(config), quotas, recorder, name, revision_id)
            if self.kind == public.MODEL_KIND_GENERATE
            else EncoderDispatcher(EncoderScheduler(config), quotas, recorder, name, revision_id)
        )
        self._max_model_len = 0

    @property
    def replicas(self) -> list[AnyReplica]:
        return list(self.dispatcher.core.replicas.values())

    def capacity(self, adapters: list[Adapter]) -> pb.RevisionCapacity:
        # With no worker left, the last limit stands, so that requests can be checked while they wait for one.
        self._max_model_len = max((replica.capacity for replica in self.replicas), default=self._max_model_len)
        return pb.RevisionCapacity(
            revision=self.id,
            ready=any(not replica.draining for replica in self.replicas),
            max_model_len=self._max_model_len,
            has_workers=bool(self.replicas),
            adapters=self._adapter_capacities(adapters),
        )

    def count_holders(self, fingerprint: str) -> int:
        """The workers that take requests for that adapter."""
        return sum(fingerprint in worker.held for worker in self._adapters_by_worker())

    def _adapters_by_worker(self) -> list[WorkerAdapters]:
        """Without the draining workers."""
        if not isinstance(self.dispatcher, Dispatcher):
            return []
        return [worker for replica, worker in self.dispatcher.adapters.items() if not replica.draining]

    def _adapter_capacities(self, named: list[Adapter]) -> Iterator[pb.AdapterCapacity]:
        workers = self._adapters_by_worker()
        held = {fingerprint for worker in workers for fingerprint in worker.held}
        nameless = [Adapter("", each) for each in sorted(held.difference(each.fingerprint for each in named))]
        for adapter in named + nameless:
            errors = [worker.errors.get(adapter.fingerprint) for worker in workers]
            yield pb.AdapterCapacity(
                adapter=worker_pb2.Adapter(name=adapter.name, fingerprint=adapter.fingerprint),
                ready=adapter.fingerprint in held,
                error=errors[0] if errors and all(errors) else None,
            )


class Revisions:
    def __init__(self, config: Config, recorder: Recorder) -> None:
        self.registry = Registry(monotonic())
        self.adapters = AdapterRegistry()
        self._quotas = Quotas()
        self._config = config
        self._recorder = recorder
        self._by_id: dict[str, Revision] = {}
        # By name, the revision that its route led to when that was last logged.
        self._routed: dict[str, str] = {}

    def __iter__(self) -> Iterator[Revision]:
        return iter(list(self._by_id.values()))

    def get(self, revision_id: str, name: str, kind: public.ModelKind) -> Revision:
        """The revision with this id, which is created on first use."""
        if revision_id not in self._by_id:
            revision = Revision(revision_id, name, kind, self._config, self._quotas, self._recorder)
            self._by_id[revision_id] = revision
            self._recorder.metrics.watch(revision.dispatcher.core, name)
        return self._by_id[revision_id]

    def capacity(self) -> pb.Capacity:
        """What gateways are told."""
        routes = self.registry.routes().values()
        routed = {claim.revision for claim in routes if claim.is_held}
        listed = [revision.capacity(self.adapters.routes(revision.id)) for revision in self if revision.model]
        return pb.Capacity(
            ready=any(each.ready and each.revision in routed for each in listed),
            max_model_len=max((each.max_model_len for each in listed), default=0),
            revisions=listed,
            routes=map(_to_message, routes),
            claims=worker_pb2.Claims(
                claims=map(_to_message, self.registry.claims),
                adapters=[adapter._asdict() for adapter in self.adapters.changes.values()],
            ),
        )

    def recall(self, remembered: worker_pb2.Claims) -> None:
        self.registry.recall(map(_from_message, remembered.claims), monotonic())
        self.adapters.recall(Adapter(**fields_of(each)) for each in remembered.adapters)

    def expire(self) -> bool:
        """Stops waiting for the workers that were lost too long ago. Returns whether that changes anything."""
        now = monotonic()
        return self.registry.expire(now) | self.adapters.expire(now - self.registry.hold_seconds)

    def follow_adapters(self) -> bool:
        """Returns whether a worker released any."""
        any_released = False
        for revision in self:
            if isinstance(revision.dispatcher, Dispatcher):
                any_released |= revision.dispatcher.follow_adapters(self.adapters.routes(revision.id))
        return any_released

    def refusal(self, worker: pb.AnnounceRequest) -> Refusal | None:
        """Why the worker cannot join now."""
        applicant = _applicant(worker)
        objection = self.registry.objection(applicant, monotonic())
        if objection is None:
            return None
        rival = objection.rival
        if rival is None:
            return Refusal("it has just started, and first waits for the workers of an earlier scheduler", False)
        if rival.name != applicant.claim.name:
            taken = min(rival.names & applicant.claim.names)
            reason = f"this fleet's model {rival.name} answers to the name {taken} already"
        elif (revision := self._by_id.get(rival.revision)) and revision.model:
            difference = _difference(revision.model, worker.model)
            reason = f"this fleet's model {rival.name} has {difference}; --replace takes over"
        else:
            reason = f"this fleet's model {rival.name} has another revision; --replace takes over"
        if not objection.is_final:
            reason += f"; its lost workers get {self.registry.hold_seconds:g} s to come back"
        return Refusal(reason, objection.is_final)

    def join(self, worker: pb.AnnounceRequest, listing: worker_pb2.CacheListing) -> tuple[Revision, AnyReplica]:
        """For a worker that has attached, and is not refused."""
        model = worker.model
        revision = self.get(model.revision, model.name, model.kind)
        revision.model = revision.model or model
        replica = revision.dispatcher.core.add_worker(worker.worker_id, Limits(**fields_of(worker.limits)))
        replica.cost.start_from({step.num_tokens: step.seconds for step in worker.timed_steps})
        revision.dispatcher.connect(replica, listing)
        self.registry.join(_applicant(worker), monotonic(), time_ns())
        declared = [Adapter(each.name, each.fingerprint, each.changed_at, revision.id) for each in listing.adapters]
        self.adapters.join(replica.id, [adapter for adapter in declared if adapter.name])
        return revision, replica

    def drain(self, revision: Revision, replica: AnyReplica) -> None:
        revision.dispatcher.core.drain(replica)
        self.registry.leave(replica.id, monotonic(), on_purpose=True)
        self.adapters.leave(replica.id, monotonic())

    def leave(self, revision: Revision, replica: AnyReplica) -> None:
        self.registry.leave(replica.id, monotonic(), on_purpose=False)
        self.adapters.leave(replica.id, monotonic())
        revision.dispatcher.disconnect(replica)
        self.forget_unused()

    def log_replacements(self) -> None:
        """Logs each name that has passed from one revision to another since the last call."""
        routed = {name: claim.revision for name, claim in self.registry.routes().items()}
        for name, revision in routed.items():
            if (before := self._routed.get(name, revision)) != revision:
                log.info("model_replaced", model=name, revision=revision, old_revision=before)
        self._routed = routed

    def forget_unused(self) -> bool:
        """Drops the revisions that have no workers and no requests. Returns whether there were any."""
        unused = [revision for revision in self if not (revision.replicas or revision.dispatcher.contexts)]
        for revision in unused:
            log.info("model_forgotten", model=revision.name, revision=revision.id)
            self._recorder.metrics.forget(revision.dispatcher.core)
            del self._by_id[revision.id]
        return bool(unused)


def revision_of(model: pb.Model) -> str:
    """Stands for all that a worker says of its model: weights, tokenizer, templates and names."""
    return hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()[:16]


def _applicant(worker: pb.AnnounceRequest) -> Applicant:
    is_returning = worker.HasField("claims")
    model = worker.model
    claim = Claim(model.revision, model.name, tuple(model.aliases), replaces=worker.replaces and not is_returning)
    return Applicant(worker.worker_id, claim, is_returning)


def _to_message(claim: Claim) -> worker_pb2.Claim:
    return worker_pb2.Claim(**{name: getattr(claim, name) for name in worker_pb2.Claim.DESCRIPTOR.fields_by_name})


def _from_message(claim: worker_pb2.Claim) -> Claim:
    return replace(Claim(**fields_of(claim)), aliases=tuple(claim.aliases))


def _difference(ours: pb.Model, theirs: pb.Model) -> str:
    if ours.vision != theirs.vision or ours.why_no_images != theirs.why_no_images:
        return "another way with images, or another --limit-mm-per-prompt or --language-model-only"
    if ours.fingerprint != theirs.fingerprint:
        return "another architecture, other weights, or another --dtype, --quantization or --kv-cache-dtype"
    if ours.aliases != theirs.aliases:
        return "other aliases"
    if ours.sampling_defaults != theirs.sampling_defaults:
        return "other sampling defaults, or another --generation-config"
    return "another tokenizer, chat template, parser or end-of-sequence ids"

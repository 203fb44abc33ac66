"""The workers, and the stream to each."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from time import monotonic
from typing import Any

import grpc
import structlog

from scheduler_svc.core.adapters import AdapterRegistry
from scheduler_svc.core.registry import Claim
from scheduler_svc.core.replicas.base import AnyReplica
from scheduler_svc.dispatch.base import PlanQueue
from scheduler_svc.revisions import Revision, Revisions
from scheduler_svc.settings import SchedulerSettings
from steeple.common.rpc import internal_channel, internal_metadata
from steeple.common.waiting import first_of
from steeple.v1 import inference_pb2 as public
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1.worker_pb2 import CacheListing, Claims, ExecuteRequest, ExecuteResponse
from steeple.v1.worker_pb2_grpc import WorkerServiceStub

log = structlog.get_logger()

CONNECT_SECONDS = 5
HUNG_FACTOR = 10


class Fleet:
    def __init__(self, settings: SchedulerSettings, revisions: Revisions, on_change: Callable[[], None]) -> None:
        self._settings = settings
        self._revisions = revisions
        self._on_change = on_change
        self._links: dict[str, asyncio.Task[None]] = {}
        # What each attached worker was last sent.
        self._claims_sent: dict[str, Claims] = {}

    def attach(self, worker: pb.AnnounceRequest, address: str) -> None:
        if worker.worker_id not in self._links:
            self._links[worker.worker_id] = asyncio.create_task(self._link(worker, address))

    def status(self) -> public.GetStatusResponse:
        status = public.GetStatusResponse(has_scheduler=True)
        by_name: defaultdict[str, list[Revision]] = defaultdict(list)
        for revision in self._revisions:
            by_name[revision.name].append(revision)
            status.workers.extend(_worker_status(replica, revision) for replica in revision.replicas)
        routes = self._revisions.registry.routes()
        for name in sorted(by_name):
            status.models.extend(_model_statuses(by_name[name], routes.get(name), self._revisions.adapters))
        return status

    def share_claims(self, claims: Claims) -> None:
        for revision in self._revisions:
            for replica, plans in revision.dispatcher.plan_queues.items():
                if self._claims_sent.get(replica.id) != claims:
                    self._claims_sent[replica.id] = claims
                    plans.put_nowait(ExecuteRequest(claims=claims))

    def drop_evicted_workers(self) -> None:
        """Each then announces itself again, and is told why it is turned away."""
        for worker_id in self._revisions.registry.evicted_workers:
            link = self._links[worker_id]
            if not link.cancelling():
                log.warning("worker_evicted", worker=worker_id)
                link.cancel()

    def drop_hung_workers(self) -> None:
        """Pings catch a frozen process. This catches a live one whose step never ends."""
        for revision in self._revisions:
            for replica in revision.replicas:
                if replica.in_flight:
                    patience = self._settings.step_timeout + HUNG_FACTOR * replica.expected_seconds
                    if monotonic() - replica.step_started > patience:
                        log.error("worker_hung", worker=replica.id, step=replica.in_flight[0].step)
                        self._links[replica.id].cancel()

    async def close(self) -> None:
        links = list(self._links.values())
        for link in links:
            link.cancel()
        await asyncio.gather(*links, return_exceptions=True)

    async def _link(self, worker: pb.AnnounceRequest, address: str) -> None:
        try:
            async with internal_channel(address, self._settings) as channel:
                call = WorkerServiceStub(channel).Execute(metadata=internal_metadata(self._settings))
                first = await asyncio.wait_for(anext(aiter(call), ExecuteResponse()), CONNECT_SECONDS)
                if not first.HasField("listing"):
                    raise ValueError("it did not list its cache")
                await self._run(worker, address, call, first.listing)
        except grpc.RpcError as error:
            log.warning("worker_lost", worker=worker.worker_id, address=address, cause=error.details())
        except (TimeoutError, ValueError, asyncio.InvalidStateError) as error:
            log.warning("worker_lost", worker=worker.worker_id, address=address, cause=repr(error))
        finally:
            del self._links[worker.worker_id]

    async def _run(self, worker: pb.AnnounceRequest, address: str, call: Any, listing: CacheListing) -> None:
        # A rival may have attached since this one announced itself. Its next try is then refused.
        if refusal := self._revisions.refusal(worker):
            raise ValueError(refusal.reason)
        revision, replica = self._revisions.join(worker, listing)
        plans = revision.dispatcher.plan_queues[replica]
        its_log = log.bind(worker=replica.id, model=revision.name, revision=revision.id)
        its_log.info("worker_joined", address=address, **asdict(replica.limits))
        try:
            self._on_change()
            await first_of(_send_plans(plans, call), self._receive_results(revision, replica, call))
        finally:
            its_log.info("worker_left", requests_to_move=replica.num_requests)
            self._claims_sent.pop(replica.id, None)
            self._revisions.leave(revision, replica)
            self._on_change()

    async def _receive_results(self, revision: Revision, replica: AnyReplica, call: Any) -> None:
        dispatcher = revision.dispatcher
        async for response in call:
            if response.draining:
                self._revisions.drain(revision, replica)
                self._on_change()
            else:
                dispatcher.complete(replica, response)
                dispatcher.dispatch()
                # A worker that joins may read a thousand adapters that gateways know to be ready already.
                if response.HasField("adapter") and revision.count_holders(response.adapter.fingerprint) <= 1:
                    self._on_change()


async def _send_plans(plans: PlanQueue, call: Any) -> None:
    while (plan := await plans.get()) is not None:
        await call.write(plan)


def _worker_status(replica: AnyReplica, revision: Revision) -> public.WorkerStatus:
    return public.WorkerStatus(
        id=replica.id,
        model=revision.name,
        revision=revision.id,
        device=replica.limits.device,
        role=replica.limits.role or "both",
        draining=replica.draining,
        num_running=replica.num_requests - replica.num_paused,
        num_paused=replica.num_paused,
        **replica.cache.usage._asdict(),
        **asdict(replica.totals),
    )


def _model_statuses(
    revisions: list[Revision], route: Claim | None, adapters: AdapterRegistry
) -> list[public.ModelStatus]:
    """A name's and its adapters'. Its route may lead to none of its `revisions`, while a lost worker is waited for."""
    capacity = pb.RevisionCapacity()
    status = public.ModelStatus(
        name=revisions[-1].name,
        kind=revisions[-1].kind,
        revision=route.revision if route else revisions[-1].id,
        aliases=route.aliases if route else (),
        num_waiting=sum(len(revision.dispatcher.core.waiting) for revision in revisions),
    )
    for revision in revisions:
        if revision.id == status.revision and revision.model:
            capacity = revision.capacity(adapters.routes(revision.id))
            status.kind = revision.kind
            status.ready = capacity.ready and route is not None
            status.max_model_len = capacity.max_model_len
            status.vocab_size = revision.model.vocab_size
            status.max_images = revision.model.vision.max_images
    return [status, *(_adapter_status(status, each) for each in capacity.adapters if each.adapter.name)]


def _adapter_status(base: public.ModelStatus, served: pb.AdapterCapacity) -> public.ModelStatus:
    status = public.ModelStatus()
    status.CopyFrom(base)
    status.ClearField("aliases")
    status.name = served.adapter.name
    status.ready &= served.ready
    status.is_adapter = True
    status.parent = base.name
    return status

"""Carries a decoder's messages between the streams and its core."""

from collections import defaultdict
from collections.abc import Mapping
from time import monotonic

from scheduler_svc.core.adapters import Adapter
from scheduler_svc.core.plan import CachedBlocks, RequestOutput, Result, TransferEnd
from scheduler_svc.core.quotas import Quotas
from scheduler_svc.core.replicas.decoder import Replica
from scheduler_svc.core.request import End, Request
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.dispatch.adapters import WorkerAdapters
from scheduler_svc.dispatch.base import ERRORS, FINISH_REASONS, BaseDispatcher, parse_errors, parse_failure
from scheduler_svc.dispatch.plan_serializer import PlanSerializer
from scheduler_svc.dispatch.session import GatewaySession, unpack_requests
from scheduler_svc.telemetry.recorder import Recorder
from steeple.common.blocks import Pool
from steeple.results import fields_of
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1 import worker_pb2


class Dispatcher(BaseDispatcher[Request, Replica]):
    core: Scheduler

    def __init__(self, core: Scheduler, quotas: Quotas, recorder: Recorder, model: str, revision: str) -> None:
        super().__init__(core, quotas, recorder, model, revision)
        self.adapters: dict[Replica, WorkerAdapters] = {}
        self._serializers: dict[Replica, PlanSerializer] = defaultdict(lambda: PlanSerializer(self.contexts))

    def connect(self, replica: Replica, listing: worker_pb2.CacheListing) -> None:
        super().connect(replica, listing)
        adopt_listing(replica, listing)
        self.adapters[replica] = WorkerAdapters(replica.id, listing.adapters, self.plan_queues[replica].put_nowait)
        self.core.set_adapters(replica, self.adapters[replica].held)

    def disconnect(self, replica: Replica) -> None:
        self._serializers.pop(replica, None)
        del self.adapters[replica]
        super().disconnect(replica)

    def follow_adapters(self, served: list[Adapter]) -> bool:
        """Has each worker read those that it lacks, and release those that no request has. Returns whether any went."""
        now = monotonic()
        in_use = {adapter.fingerprint for adapter in served}
        if any(worker.held - in_use for worker in self.adapters.values()):
            in_use.update(request.adapter for request in self.contexts)
        any_released = False
        for replica, worker in self.adapters.items():
            worker.load_missing(served, now)
            if worker.release_unused(in_use, now):
                self.core.set_adapters(replica, worker.held)
                any_released = True
        return any_released

    def submit(self, session: GatewaySession, call: pb.Call) -> None:
        contexts = unpack_requests(call, session, monotonic())
        for request in contexts:
            is_full = request.num_generated >= request.max_tokens
            if is_full or (request.images and not request.image_files):
                # It ended under a lost scheduler, which still owed it a record. That needs no files.
                request.end = End.LENGTH if is_full else End.STOP
                request.timeline.ended = request.timeline.last_token
        self._admit(contexts, [request for request in contexts if not request.end])

    def complete(self, replica: Replica, response: worker_pb2.ExecuteResponse) -> None:
        if response.HasField("store"):
            apply_store_news(self.core, replica, response.store, monotonic())
            return
        if response.HasField("adapter"):
            self.adapters[replica].receive(response.adapter, monotonic())
            self.core.set_adapters(replica, self.adapters[replica].held)
            return
        details = dict(response.details)
        result = parse_result(response)
        now = monotonic()
        if self._recorder.step_trace and replica.in_flight:
            plan = replica.in_flight[0]
            self._recorder.step_trace.add(replica.id, plan, replica.step_started, now, result.encode_seconds)
        self._deliver(self.core.complete(replica, result, now), details)

    def _deliver(self, outputs: list[RequestOutput], details: Mapping[int, worker_pb2.TokenDetail]) -> None:
        for request, token_ids, first in outputs:
            context = self.contexts[request]
            if request.call.tenant.tokens_per_minute:
                self._quotas.charge(request.call.tenant, len(token_ids), monotonic())
            update = None
            for position, token_id in enumerate(token_ids, first):
                update = context.session.update(context.key, details.get(position) if details else None)
                update.token_id = token_id
            if request.end is None:
                continue
            if update is None or request.end in ERRORS:
                update = context.session.update(context.key)
            if context.awaits_ending and request.end in FINISH_REASONS:
                update.finish_reason = FINISH_REASONS[request.end]
            else:
                self._close(request, update)

    def _send_plans(self) -> None:
        """Round-robin, a plan at a time, so that no worker grabs the whole queue."""
        for _ in range(self.core.config.plans_in_flight):
            for replica, queue in self.plan_queues.items():
                if plan := self.core.plan(replica, monotonic()):
                    queue.put_nowait(self._serializers[replica].serialize(plan))

    def hurry(self, num_new: int) -> None:
        for replica in self.core.workers_to_hurry(num_new):
            self.plan_queues[replica].put_nowait(worker_pb2.ExecuteRequest(hurry=True))


def adopt_listing(replica: Replica, listing: worker_pb2.CacheListing) -> None:
    replica.cache.adopt(CachedBlocks(Pool(each.pool), each.blocks, each.hashes) for each in listing.pools)
    replica.images.adopt({image.hash: image.num_tokens for image in listing.images})


def apply_store_news(core: Scheduler, replica: Replica, news: worker_pb2.StoreNews, now: float) -> None:
    replica.totals.store_writes += news.num_written
    replica.totals.dropped_store_writes += news.num_dropped
    replica.totals.store_errors += news.num_errors
    if news.HasField("end"):
        core.end_transfer(replica, TransferEnd(**fields_of(news.end)), now)


def parse_result(response: worker_pb2.ExecuteResponse) -> Result:
    return Result(
        response.step,
        list(response.token_ids),
        response.seconds,
        parse_errors(response),
        set(response.compiling),
        list(response.yields),
        response.num_steps if response.HasField("num_steps") else 1,
        list(response.drafted),
        list(response.accepted),
        list(response.unreplayed),
        {image.hash: parse_failure(image) if image.error else None for image in response.encoded},
        response.encode_seconds,
    )

"""The workers, and the stream to each."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from time import monotonic
from typing import Any

import grpc
import structlog

from scheduler_svc.base_dispatcher import BaseDispatcher, PlanQueue
from scheduler_svc.core.config import Limits
from scheduler_svc.core.encoding import EncoderReplica
from scheduler_svc.core.replica import Replica
from scheduler_svc.revisions import Revision, Revisions
from scheduler_svc.settings import SchedulerSettings
from steeple.common.rpc import internal_channel, internal_metadata
from steeple.common.waiting import first_of
from steeple.results import fields_of
from steeple.v1 import inference_pb2 as public
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1.worker_pb2_grpc import WorkerServiceStub

log = structlog.get_logger()

CONNECT_SECONDS = 5
HUNG_FACTOR = 10


class Fleet:
    def __init__(self, settings: SchedulerSettings, revisions: Revisions, on_change: Callable[[], None]) -> None:
        self._settings, self._revisions, self._on_change = settings, revisions, on_change
        self._links: dict[str, asyncio.Task[None]] = {}

    def attach(self, worker: pb.AnnounceRequest, precedence: int, address: str) -> None:
        if worker.worker_id not in self._links:
            self._links[worker.worker_id] = asyncio.create_task(self._link(worker, precedence, address))

    def status(self) -> public.GetStatusResponse:
        status, waiting = public.GetStatusResponse(has_scheduler=True), Counter[str]()
        for revision in self._revisions:
            waiting[revision.name] += len(revision.dispatcher.core.waiting)
            status.workers.extend(_worker_status(replica, revision) for replica in revision.replicas)
        for name, revision in sorted(self._revisions.current().items()):
            capacity, model = revision.capacity(), revision.model or pb.Model()
            status.models.add(
                name=name,
                kind=revision.kind,
                revision=revision.id,
                ready=capacity.ready,
                max_model_len=capacity.max_model_len,
                vocab_size=model.vocab_size,
                num_waiting=waiting[name],
                aliases=model.aliases,
            )
        return status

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

    async def _link(self, worker: pb.AnnounceRequest, precedence: int, address: str) -> None:
        try:
            async with internal_channel(address, self._settings) as channel:
                call = WorkerServiceStub(channel).Execute(metadata=internal_metadata(self._settings))
                # The worker sends its headers once the previous stream's last step is over.
                await asyncio.wait_for(call.initial_metadata(), CONNECT_SECONDS)
                if call.done():
                    await call.read()  # Raises the reason.
                await self._run(worker, precedence, address, call)
        except grpc.RpcError as error:
            log.warning("worker_lost", worker=worker.worker_id, address=address, cause=error.details())
        except (TimeoutError, ValueError, asyncio.InvalidStateError) as error:
            log.warning("worker_lost", worker=worker.worker_id, address=address, cause=repr(error))
        finally:
            del self._links[worker.worker_id]

    async def _run(self, worker: pb.AnnounceRequest, precedence: int, address: str, call: Any) -> None:
        # A rival may have attached since this one announced itself. Its next try is then refused.
        if reason := self._revisions.refusal(worker, precedence):
            raise ValueError(reason)
        revision = self._revisions.describe(worker.model, precedence)
        dispatcher = revision.dispatcher
        replica = dispatcher.core.add_worker(worker.worker_id, Limits(**fields_of(worker.limits)))
        replica.cost.start_from({step.num_tokens: step.seconds for step in worker.timed_steps})
        plans = dispatcher.connect(replica)
        its_log = log.bind(worker=replica.id, model=revision.name, revision=revision.id)
        its_log.info("worker_joined", address=address, **asdict(replica.limits))
        try:
            self._on_change()
            await first_of(_send_plans(plans, call), self._receive_results(dispatcher, replica, call))
        finally:
            its_log.info("worker_left", requests_to_move=replica.num_requests)
            dispatcher.disconnect(replica)
            self._revisions.forget_unused()
            self._on_change()

    async def _receive_results(
        self, dispatcher: BaseDispatcher[Any, Any], replica: Replica | EncoderReplica, call: Any
    ) -> None:
        async for response in call:
            if response.draining:
                replica.draining = True
                self._on_change()
            else:
                dispatcher.complete(replica, response)
                dispatcher.dispatch()


async def _send_plans(plans: PlanQueue, call: Any) -> None:
    while (plan := await plans.get()) is not None:
        await call.write(plan)


def _worker_status(replica: Replica | EncoderReplica, revision: Revision) -> public.WorkerStatus:
    return public.WorkerStatus(
        id=replica.id,
        model=revision.name,
        revision=revision.id,
        device=replica.limits.device,
        draining=replica.draining,
        num_running=replica.num_requests - replica.num_paused,
        num_paused=replica.num_paused,
        used_blocks=replica.pool.num_used,
        total_blocks=replica.pool.num_usable,
        **asdict(replica.totals),
    )

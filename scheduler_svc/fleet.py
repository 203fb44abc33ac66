"""The workers: who may join, and the stream to each."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from time import monotonic
from typing import Any

import grpc
import structlog

from scheduler_svc.core.config import Limits
from scheduler_svc.core.replica import Replica
from scheduler_svc.dispatcher import Dispatcher, PlanQueue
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
    def __init__(self, settings: SchedulerSettings, dispatcher: Dispatcher, on_change: Callable[[], None]) -> None:
        self.model: pb.Model | None = None
        self._settings, self._dispatcher, self._core, self._on_change = settings, dispatcher, dispatcher.core, on_change
        self._links: dict[str, asyncio.Task[None]] = {}
        self._max_model_len = 0

    def mismatch(self, model: pb.Model) -> str | None:
        """Why a worker with this model cannot join. The first to attach sets the model for the scheduler's life."""
        ours = self.model
        if ours is None or model == ours:
            return None
        if model.name != ours.name:
            return f"this fleet serves the model {ours.name}, not {model.name}"
        if model.fingerprint != ours.fingerprint:
            return (
                f"this fleet's model {ours.name} has another architecture, other weights, "
                "or another --dtype, --quantization or --kv-cache-dtype"
            )
        return f"this fleet's model {ours.name} has another tokenizer, chat template or end-of-sequence ids"

    def attach(self, worker: pb.AnnounceRequest, address: str) -> None:
        if worker.worker_id not in self._links:
            self._links[worker.worker_id] = asyncio.create_task(self._link(worker, address))

    def capacity(self) -> pb.Capacity:
        replicas = self._core.replicas.values()
        # With no worker left, the last limit stands, so that requests can be checked while they wait for one.
        self._max_model_len = max((replica.capacity for replica in replicas), default=self._max_model_len)
        return pb.Capacity(ready=any(not replica.draining for replica in replicas), max_model_len=self._max_model_len)

    def status(self) -> public.GetStatusResponse:
        capacity, model = self.capacity(), self.model or pb.Model()
        return public.GetStatusResponse(
            ready=capacity.ready,
            has_scheduler=True,
            model=model.name,
            max_model_len=capacity.max_model_len,
            vocab_size=model.vocab_size,
            num_waiting=len(self._core.waiting),
            workers=map(_worker_status, self._core.replicas.values()),
        )

    def drop_hung_workers(self) -> None:
        """Pings catch a frozen process. This catches a live one whose step never ends."""
        for replica in self._core.replicas.values():
            if replica.in_flight:
                plan = replica.in_flight[0]
                expected = replica.cost.predict(replica.work(plan)) + plan.burst_seconds
                if monotonic() - replica.step_started > self._settings.step_timeout + HUNG_FACTOR * expected:
                    log.error("worker_hung", worker=replica.id, step=plan.step)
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
                # The worker sends its headers once the previous stream's last step is over.
                await asyncio.wait_for(call.initial_metadata(), CONNECT_SECONDS)
                if call.done():
                    await call.read()  # Raises the reason.
                await self._run(worker, address, call)
        except grpc.RpcError as error:
            log.warning("worker_lost", worker=worker.worker_id, address=address, cause=error.details())
        except (TimeoutError, ValueError, asyncio.InvalidStateError) as error:
            log.warning("worker_lost", worker=worker.worker_id, address=address, cause=repr(error))
        finally:
            del self._links[worker.worker_id]

    async def _run(self, worker: pb.AnnounceRequest, address: str, call: Any) -> None:
        # Another model's worker may have attached since this one announced itself. Its next try is then refused.
        if reason := self.mismatch(worker.model):
            raise ValueError(reason)
        self.model = self.model or worker.model
        replica = self._core.add_worker(worker.worker_id, Limits(**fields_of(worker.limits)))
        replica.cost.start_from({step.num_tokens: step.seconds for step in worker.timed_steps})
        plans = self._dispatcher.connect(replica)
        log.info("worker_joined", worker=replica.id, address=address, **asdict(replica.limits))
        try:
            self._on_change()
            await first_of(_send_plans(plans, call), self._receive_results(replica, call))
        finally:
            log.info("worker_left", worker=replica.id, requests_to_move=replica.num_requests)
            self._dispatcher.disconnect(replica)
            self._on_change()

    async def _receive_results(self, replica: Replica, call: Any) -> None:
        async for response in call:
            if response.draining:
                replica.draining = True
                self._on_change()
            else:
                self._dispatcher.complete(replica, response)
                self._dispatcher.dispatch()


async def _send_plans(plans: PlanQueue, call: Any) -> None:
    while (plan := await plans.get()) is not None:
        await call.write(plan)


def _worker_status(replica: Replica) -> public.WorkerStatus:
    return public.WorkerStatus(
        id=replica.id,
        device=replica.limits.device,
        draining=replica.draining,
        num_running=replica.num_requests - replica.num_paused,
        num_paused=replica.num_paused,
        used_blocks=replica.pool.num_used,
        total_blocks=replica.pool.num_usable,
        **asdict(replica.totals),
    )

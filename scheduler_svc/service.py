"""The scheduler process: SchedulerService, and its life from start to drain."""

import asyncio
import gc
from collections.abc import AsyncIterator
from time import monotonic
from urllib.parse import unquote

import grpc
import structlog

from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.dispatcher import ORPHAN_SECONDS, Dispatcher
from scheduler_svc.fleet import Fleet
from scheduler_svc.recorder import Recorder
from scheduler_svc.session import Session as GatewaySession
from scheduler_svc.settings import SchedulerSettings
from steeple.common.ports import join_address
from steeple.common.rpc import Context, Server
from steeple.common.waiting import first_of, shutdown_event, wait_until
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1.scheduler_pb2_grpc import SchedulerServiceServicer, add_SchedulerServiceServicer_to_server

log = structlog.get_logger()

TICK_SECONDS = 0.5


class SchedulerService(SchedulerServiceServicer):
    def __init__(self, settings: SchedulerSettings) -> None:
        core = Scheduler(settings.core_config())
        self.recorder = Recorder(settings, core)
        self.dispatcher = Dispatcher(core, self.recorder)
        self.fleet = Fleet(settings, self.dispatcher, self._fleet_changed)
        self.sessions: set[GatewaySession] = set()
        self.draining = False
        self._model_told = False

    async def Session(self, requests: AsyncIterator[pb.SessionRequest], context: Context) -> None:
        if self.draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the scheduler is shutting down")
        session = GatewaySession()
        self.sessions.add(session)
        session.tell(
            pb.SessionResponse(model=self.fleet.model if self._model_told else None, capacity=self._capacity())
        )

        async def send() -> None:
            while True:
                await context.write(await session.next_message())

        async def receive() -> None:
            async for message in requests:
                # The gateway had not yet heard of the drain. It submits them again to the next scheduler.
                if message.HasField("call") and not self.draining:
                    self.dispatcher.submit(session, message.call)
                for ending in message.endings:
                    self.dispatcher.end(session, ending)
                self.dispatcher.dispatch()
                if message.HasField("call"):
                    self.dispatcher.hurry(sum(len(prompt.choices) for prompt in message.call.prompts))

        try:
            await first_of(send(), receive(), session.overflowed.wait())
        finally:
            self.sessions.remove(session)
            self.dispatcher.end_session(session)
            self.dispatcher.dispatch()

    async def Announce(self, request: pb.AnnounceRequest, context: Context) -> pb.AnnounceResponse:
        if self.draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the scheduler is shutting down")
        if reason := self.fleet.mismatch(request.model):
            log.warning("worker_refused", worker=request.worker_id, reason=reason)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
        # A peer reads "ipv4:10.0.0.1:4242" or "ipv6:%5B::1%5D:4242".
        caller = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        self.fleet.attach(request, join_address(request.host or caller, request.port))
        return pb.AnnounceResponse()

    async def GetFleet(self, request: pb.GetFleetRequest, context: Context) -> pb.GetFleetResponse:
        return pb.GetFleetResponse(status=self.fleet.status())

    async def watch_clock(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.fleet.drop_hung_workers()
            self.dispatcher.record_orphans(0 if self.draining else ORPHAN_SECONDS)
            self.dispatcher.deliver(self.dispatcher.core.expire(monotonic()))
            self.dispatcher.dispatch()

    async def drain(self, timeout: float) -> None:
        self.draining = True
        self._fleet_changed()
        tickets, replicas = self.dispatcher.tickets, self.dispatcher.core.replicas
        await wait_until(lambda: not tickets or not replicas, timeout)
        await self.fleet.close()
        await wait_until(lambda: not any(s.sending or s.has_news.is_set() for s in self.sessions), 2)
        # The rest continue under the next scheduler, which will write their records.
        self.dispatcher.record_orphans(0)

    def _capacity(self) -> pb.Capacity:
        capacity = self.fleet.capacity()
        capacity.ready &= not self.draining
        capacity.draining = self.draining
        return capacity

    def _fleet_changed(self) -> None:
        news = pb.SessionResponse(model=None if self._model_told else self.fleet.model, capacity=self._capacity())
        self._model_told = self.fleet.model is not None
        for session in self.sessions:
            session.tell(news)
        self.dispatcher.dispatch()


async def serve(settings: SchedulerSettings) -> None:
    stop = shutdown_event()
    service = SchedulerService(settings)
    server = Server(
        settings, settings.port, pb.DESCRIPTOR.services_by_name["SchedulerService"], settings.internal_token
    )
    add_SchedulerServiceServicer_to_server(service, server.grpc)
    await server.start()
    await server.set_ready(True)
    gc.freeze()
    log.info("listening", address=join_address(settings.host, server.port))

    async def until_drained() -> None:
        await stop.wait()
        await server.set_ready(False)
        await service.drain(settings.drain_timeout)

    await first_of(service.watch_clock(), until_drained())
    await server.grpc.stop(0)
    service.recorder.close()
    log.info("stopped")

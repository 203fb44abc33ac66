"""The scheduler process: SchedulerService, and its life from start to drain."""

import asyncio
import gc
from collections.abc import AsyncIterator
from urllib.parse import unquote

import grpc
import structlog

from scheduler_svc import control
from scheduler_svc.core.adapters import Adapter
from scheduler_svc.dispatch.base import ORPHAN_SECONDS
from scheduler_svc.dispatch.session import GatewaySession
from scheduler_svc.fleet import Fleet
from scheduler_svc.revisions import Revisions, revision_of
from scheduler_svc.settings import SchedulerSettings
from scheduler_svc.telemetry.recorder import Recorder
from steeple.common.ports import join_address
from steeple.common.rpc import Context, Server, errors_as_status
from steeple.common.waiting import first_of, shutdown_event, wait_until
from steeple.results import fields_of
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1.scheduler_pb2_grpc import SchedulerServiceServicer, add_SchedulerServiceServicer_to_server

log = structlog.get_logger()

TICK_SECONDS = 0.5
# A worker that must wait is kept this long before it is told why. Its next try sends its whole tokenizer again.
ANNOUNCE_SECONDS = 2.0


class SchedulerService(SchedulerServiceServicer):
    def __init__(self, settings: SchedulerSettings) -> None:
        self.recorder = Recorder(settings)
        self.revisions = Revisions(settings.core_config(), self.recorder)
        self.fleet = Fleet(settings, self.revisions, self._fleet_changed)
        self.sessions: set[GatewaySession] = set()
        self.draining = False

    async def Session(self, requests: AsyncIterator[pb.SessionRequest], context: Context) -> None:
        if self.draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the scheduler is shutting down")
        greeting = (await anext(requests, pb.SessionRequest())).greeting
        session = GatewaySession(greeting.model_timeout_seconds)
        self.sessions.add(session)
        self._update_hold_time()
        self.revisions.recall(greeting.claims)
        self._fleet_changed()

        async def send() -> None:
            while True:
                await context.write(await session.next_message())

        async def receive() -> None:
            async for message in requests:
                self._handle(session, message)

        try:
            await first_of(send(), receive(), session.overflowed.wait())
        finally:
            self.sessions.remove(session)
            self._update_hold_time()
            for revision in self.revisions:
                revision.dispatcher.end_session(session)
                revision.dispatcher.dispatch()

    async def Announce(self, request: pb.AnnounceRequest, context: Context) -> pb.AnnounceResponse:
        request.model.revision = revision_of(request.model)
        if request.HasField("claims"):
            self.revisions.recall(request.claims)
            self._fleet_changed()

        def is_decided() -> bool:
            refusal = self.revisions.refusal(request)
            return refusal is None or refusal.is_final

        await wait_until(is_decided, ANNOUNCE_SECONDS)
        if self.draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the scheduler is shutting down")
        if refusal := self.revisions.refusal(request):
            if not refusal.is_final:
                await context.abort(grpc.StatusCode.UNAVAILABLE, refusal.reason)
            log.warning("worker_refused", worker=request.worker_id, reason=refusal.reason)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal.reason)
        # A peer reads "ipv4:10.0.0.1:4242" or "ipv6:%5B::1%5D:4242".
        caller = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        self.fleet.attach(request, join_address(request.host or caller, request.port))
        return pb.AnnounceResponse()

    async def GetFleet(self, request: pb.GetFleetRequest, context: Context) -> pb.GetFleetResponse:
        return pb.GetFleetResponse(status=self.fleet.status())

    async def ListRequests(self, request: pb.ListRequestsRequest, context: Context) -> pb.ListRequestsResponse:
        return pb.ListRequestsResponse(activity=control.activity(self.revisions, **fields_of(request)))

    async def EndCall(self, request: pb.EndCallRequest, context: Context) -> pb.EndCallResponse:
        async with errors_as_status(context):
            num_ended = control.cancel(self.revisions, **fields_of(request.call))
        self._dispatch()
        return pb.EndCallResponse(num_ended=num_ended)

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        async with errors_as_status(context):
            adapter = await control.load_adapter(
                self.revisions, Adapter(**fields_of(request.adapter)), request.replaces
            )
        self._fleet_changed()
        return pb.LoadAdapterResponse(adapter=adapter._asdict())

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        adapter = control.unload_adapter(self.revisions, request.name)
        self._fleet_changed()
        return pb.UnloadAdapterResponse(adapter=adapter._asdict())

    async def watch_clock(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.fleet.drop_hung_workers()
            for revision in self.revisions:
                dispatcher = revision.dispatcher
                dispatcher.record_orphans(0 if self.draining else ORPHAN_SECONDS)
                dispatcher.expire()
                dispatcher.dispatch()
            any_released = self.revisions.follow_adapters()
            any_expired = self.revisions.expire()
            if self.revisions.forget_unused() or any_expired or any_released:
                self._fleet_changed()

    async def drain(self, timeout: float) -> None:
        self.draining = True
        self._fleet_changed()
        await wait_until(
            lambda: not any(each.dispatcher.contexts and each.replicas for each in self.revisions), timeout
        )
        await self.fleet.close()
        await wait_until(lambda: not any(s.sending or s.has_news.is_set() for s in self.sessions), 2)
        # The rest continue under the next scheduler, which will write their records.
        for revision in self.revisions:
            revision.dispatcher.record_orphans(0)

    def _handle(self, session: GatewaySession, message: pb.SessionRequest) -> None:
        call = message.call
        dispatcher = None
        # The gateway had not yet heard of the drain. It submits them again to the next scheduler.
        if message.HasField("call") and not self.draining:
            dispatcher = self.revisions.get(call.revision, call.model, call.kind).dispatcher
            dispatcher.submit(session, call)
        for revision in self.revisions:
            for ending in message.endings:
                revision.dispatcher.end(session, ending)
            if message.endings or revision.dispatcher is dispatcher:
                revision.dispatcher.dispatch()
        if dispatcher:
            dispatcher.hurry(sum(len(prompt.choices) for prompt in call.prompts))

    def _update_hold_time(self) -> None:
        """A name waits for a lost worker as long as any gateway's requests do."""
        if self.sessions:
            self.revisions.registry.hold_seconds = max(session.model_timeout for session in self.sessions)

    def _fleet_changed(self) -> None:
        self.revisions.follow_adapters()
        capacity = self.revisions.capacity()
        if self.draining:
            capacity.draining = True
            capacity.ready = False
        models = [revision.model for revision in self.revisions if revision.model]
        for session in self.sessions:
            session.tell(capacity, models)
        self.revisions.log_replacements()
        self.fleet.share_claims(capacity.claims)
        self.fleet.drop_evicted_workers()
        self._dispatch()

    def _dispatch(self) -> None:
        for revision in self.revisions:
            revision.dispatcher.dispatch()


async def serve(settings: SchedulerSettings) -> None:
    stop = shutdown_event()
    service = SchedulerService(settings)
    server = Server(
        settings, settings.port, pb.DESCRIPTOR.services_by_name["SchedulerService"], settings.internal_token
    )
    add_SchedulerServiceServicer_to_server(service, server.grpc)
    await server.start()
    await server.set_readiness(None)
    gc.freeze()
    log.info("listening", address=join_address(settings.host, server.port))

    async def until_drained() -> None:
        await stop.wait()
        await server.set_readiness("draining")
        await service.drain(settings.drain_timeout)

    await first_of(service.watch_clock(), until_drained())
    await server.grpc.stop(0)
    service.recorder.close()
    log.info("stopped")

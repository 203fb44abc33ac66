"""WorkerService, and staying attached to a scheduler. Plans run on the main thread; gRPC runs beside it."""

import asyncio
import signal
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue

import grpc
import structlog

from steeple.common.logs import exit_at_once
from steeple.common.ports import join_address
from steeple.common.probes import Probes
from steeple.common.rpc import Context, Server, internal_channel, internal_metadata
from steeple.common.settings import StartupError
from steeple.common.waiting import first_of, wait_until
from steeple.v1 import worker_pb2 as pb
from steeple.v1.scheduler_pb2 import AnnounceRequest
from steeple.v1.scheduler_pb2_grpc import SchedulerServiceStub
from steeple.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from worker_svc.host.core_lock import CoreLock
from worker_svc.kv.kept_cache import KeptCache
from worker_svc.settings import WorkerSettings
from worker_svc.step.pending import Pending

log = structlog.get_logger()

Outcome = pb.ExecuteResponse | Pending[pb.ExecuteResponse]
RunPlan = Callable[[pb.ExecuteRequest], Outcome]
# While a device runs a step, this thread watches both for its end and for the next plan.
POLL_SECONDS = 0.0002
RETRY_SECONDS = 0.25
CALL_BACK_SECONDS = 6
# A step that is still running this long after its stream ended never will end.
HUNG_SECONDS = 60.0


class WorkerService(WorkerServiceServicer):
    def __init__(
        self, settings: WorkerSettings, hello: AnnounceRequest, new_runner: Callable[[], RunPlan], cache: KeptCache
    ) -> None:
        """`new_runner` is called for each stream, and gives a function that runs that stream's plans."""
        self._settings = settings
        self._hello = hello
        self._new_runner = new_runner
        self._cache = cache
        self._core_lock = CoreLock(settings, hello.limits.device)
        self._loop = asyncio.new_event_loop()
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        # Oldest first, each with its stream's queue. Only the main thread touches it.
        self._launched: deque[tuple[Outcome, asyncio.Queue[pb.ExecuteResponse]]] = deque()
        # Bursts of plans up to this one end early. The gRPC thread sets it.
        self._hurried_step = 0
        self._stop = asyncio.Event()
        self._detached = asyncio.Event()
        self._detached.set()
        self._stream_ended = asyncio.Event()
        self._results: asyncio.Queue[pb.ExecuteResponse] | None = None

    def serve(self, probes: Probes | None = None) -> None:
        """Returns once SIGTERM has drained it. A step that raises ends the process, and its requests move on."""
        outcome: Future[None] = Future()

        def network() -> None:
            try:
                outcome.set_result(self._loop.run_until_complete(self._serve(probes)))
            except Exception as error:
                outcome.set_exception(error)
            self._tasks.put(None)

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._loop.call_soon_threadsafe(self._stop.set))
        threading.Thread(target=network, name="grpc", daemon=True).start()
        while True:
            self._deliver(wait=False)
            try:
                # Python runs signal handlers on this thread only, even when another thread caught the signal.
                task = self._tasks.get(timeout=POLL_SECONDS if self._launched else 0.2)
            except Empty:
                continue
            if task is None:
                self._cache.flush()
                return outcome.result()
            task()

    def may_go_on(self, step: int) -> bool:
        """For the runner to ask between that plan's steps, or pieces of images. Earlier plans' results go out."""
        self._deliver(wait=False)
        return step > self._hurried_step and self._results is not None

    def _deliver(self, wait: bool) -> None:
        """Hands results to their stream, in the order of the plans."""
        while self._launched:
            outcome, results = self._launched[0]
            if not isinstance(outcome, pb.ExecuteResponse):
                if not (wait or outcome.done()):
                    return
                outcome = outcome.result()
            self._launched.popleft()
            self._loop.call_soon_threadsafe(results.put_nowait, outcome)

    def _detach(self) -> None:
        self._deliver(wait=True)
        self._loop.call_soon_threadsafe(self._detached.set)

    async def Execute(self, plans: AsyncIterator[pb.ExecuteRequest], context: Context) -> None:
        if self._results is not None or self._stop.is_set():
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this worker is attached already, or leaving")
        results = self._results = asyncio.Queue()
        listing: asyncio.Future[pb.CacheListing] = self._loop.create_future()
        launch = self._new_runner()
        self._detached.clear()
        self._stream_ended.clear()

        def notify(notice: pb.ExecuteResponse) -> None:
            if self._results is results:
                self._loop.call_soon_threadsafe(results.put_nowait, notice)

        def list_cache() -> None:
            self._deliver(wait=True)
            kept = self._cache.attach(lambda news: notify(pb.ExecuteResponse(store=news)))
            kept.adapters.extend(self._cache.adapters.attach(lambda news: notify(pb.ExecuteResponse(adapter=news))))
            self._loop.call_soon_threadsafe(listing.set_result, kept)

        def run(plan: pb.ExecuteRequest) -> None:
            if self._results is results:  # Otherwise its stream has ended.
                with self._core_lock.held():
                    self._launched.append((launch(plan), results))

        async def receive() -> None:
            last_step = self._hurried_step = 0
            async for plan in plans:
                if plan.HasField("claims"):
                    self._hello.claims.CopyFrom(plan.claims)
                if has_adapters := bool(plan.adapter_loads or plan.adapter_releases):
                    self._tasks.put(partial(self._cache.adapters.apply, plan))
                if has_adapters or plan.HasField("claims"):  # A notice, which gets no result.
                    continue
                has_prompt = plan.preparations or plan.loads or len(plan.slots) > plan.num_decodes
                if plan.hurry or has_prompt or plan.handoffs:  # A request is waiting.
                    self._hurried_step = last_step
                if not plan.hurry:
                    last_step = plan.step
                    self._tasks.put(partial(run, plan))

        async def send() -> None:
            await context.write(pb.ExecuteResponse(listing=await asyncio.shield(listing)))
            while True:
                await context.write(await results.get())

        try:
            self._tasks.put(list_cache)  # Behind any step of the stream before, which may still change the cache.
            await first_of(receive(), send())
        finally:
            self._results = None
            self._stream_ended.set()
            # Behind the running step, so that a worker whose step hangs does not offer itself again.
            self._tasks.put(self._detach)

    async def _serve(self, probes: Probes | None) -> None:
        settings = self._settings
        service = pb.DESCRIPTOR.services_by_name["WorkerService"]
        server = Server(settings, settings.port, service, settings.internal_token, probes=probes)
        add_WorkerServiceServicer_to_server(self, server.grpc)
        await server.start()
        self._hello.port = server.port
        log.info("listening", address=join_address(settings.host, server.port), worker=self._hello.worker_id)
        try:
            await first_of(self._stay_attached(server), self._stop.wait())
            await server.set_readiness("draining")
            if self._results is not None:
                log.info("draining")
                self._results.put_nowait(pb.ExecuteResponse(draining=True))
                await wait_until(lambda: self._results is None, settings.drain_timeout)
        finally:
            await server.grpc.stop(0)
        log.info("stopped")

    async def _stay_attached(self, server: Server) -> None:
        last_problem = None
        while True:
            problem = await self._announce()
            if not problem and not await wait_until(lambda: not self._detached.is_set(), CALL_BACK_SECONDS):
                problem = "it cannot call this worker back; check --host, --advertise-host and the TLS names"
            if problem and problem != last_problem:
                log.info("waiting_for_scheduler", scheduler=self._settings.scheduler, cause=problem)
            last_problem = problem
            if not problem:
                log.info("attached", scheduler=self._settings.scheduler)
                await server.set_readiness(None)
                await self._stream_ended.wait()
                await server.set_readiness("waiting for the scheduler")
                if not await wait_until(self._detached.is_set, HUNG_SECONDS):
                    log.error("step_never_ended")
                    exit_at_once(1)  # The main thread cannot be interrupted, and whoever started it will restart it.
                log.warning("detached", scheduler=self._settings.scheduler)
            await asyncio.sleep(RETRY_SECONDS)

    async def _announce(self) -> str | None:
        """What went wrong, if it may go right later."""
        settings = self._settings
        async with internal_channel(settings.scheduler, settings) as channel:
            try:
                stub = SchedulerServiceStub(channel)
                await stub.Announce(self._hello, timeout=30, metadata=internal_metadata(settings))
            except grpc.RpcError as error:
                if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED):
                    raise StartupError(f"the scheduler turned this worker away: {error.details()}") from None
                return error.details() or error.code().name
        return None

"""The gateway's one stream to the scheduler. When it breaks, every open call is submitted again on the next."""

import asyncio
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

import grpc
import structlog
from google.protobuf.message import Message

from gateway.access.caller import ANYONE
from gateway.link.catalogue import Catalogue, ModelQuery
from gateway.link.open_call import OpenCall, ReplacedError
from gateway.link.status import remembered_status
from gateway.prompt.images.inputs import ChatImage
from gateway.settings import GatewaySettings
from steeple.common.rpc import internal_channel, internal_metadata
from steeple.common.settings import StartupError
from steeple.common.waiting import first_of
from steeple.errors import OverloadedError, UnavailableError, refusal_in
from steeple.v1 import inference_pb2 as public
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1.scheduler_pb2_grpc import SchedulerServiceStub

log = structlog.get_logger()

RETRY_SECONDS = 0.1
# With no scheduler to bound the queue, the gateway does.
MAX_HELD_CHOICES = 10_000
MAX_HELD_TOKENS = 1 << 24


@dataclass
class PendingCall:
    """The link's own state for an open call."""

    query: ModelQuery
    opened: float
    # The requests and tokens that it adds to the gateway's queue while there is no scheduler.
    size: tuple[int, int]
    # The keys of all its submissions, finished or not.
    keys: list[int]
    # Since when its revision has had no worker, while another revision of its name has.
    stranded: float | None = None
    # No scheduler has had it yet.
    is_held: bool = True


class Outgoing(NamedTuple):
    """A call's images are copied into its message only as that is sent, so that the outbox holds no copy of them."""

    message: pb.SessionRequest
    images: Collection[ChatImage] = ()

    def completed(self) -> pb.SessionRequest:
        for image in self.images:
            self.message.call.images.add(hash=image.hash, data=image.file.data)
        return self.message


class SchedulerLink:
    def __init__(self, settings: GatewaySettings) -> None:
        self.catalogue = Catalogue(settings)
        self.capacity = pb.Capacity()
        self.changed = asyncio.Event()
        self._settings = settings
        self._calls: dict[OpenCall, PendingCall] = {}
        self._by_key: dict[int, OpenCall] = {}
        self._keys = count(secrets.randbits(62))
        self._stub: Any = None
        self._outbox: asyncio.Queue[Outgoing] | None = None
        self._lost_at = monotonic()
        # Choices that were answered without their record, for the next scheduler to write it.
        self._unrecorded: list[pb.SessionRequest] = []

    @property
    def _can_submit(self) -> bool:
        return self._outbox is not None and not self.capacity.draining

    async def status(self) -> public.GetStatusResponse:
        if self._stub is None:
            return remembered_status(self.catalogue.open_to(ANYONE))
        reply: pb.GetFleetResponse = await self.ask("GetFleet", pb.GetFleetRequest())
        return reply.status

    async def ask(self, method: str, request: Message, timeout: float | None = 10) -> Any:
        """Calls one of the scheduler's unary methods."""
        if self._stub is None:
            raise UnavailableError("the gateway cannot reach its scheduler")
        try:
            return await getattr(self._stub, method)(
                request, timeout=timeout, metadata=internal_metadata(self._settings)
            )
        except grpc.RpcError as error:
            if refusal := refusal_in(error):
                raise refusal from None
        except grpc.aio.UsageError:  # Its channel has just been closed.
            pass
        raise UnavailableError("the scheduler does not answer")

    def open(self, call: OpenCall, query: ModelQuery, has_moved: bool) -> None:
        """`has_moved` if it starts again, because its revision was replaced."""
        call.take_keys(self._keys)
        call.call.key = min(call.keys)
        if has_moved:
            # The old revision had its first submission. Any later one is a resumption, which no queue refuses.
            list(call.submissions())
        pending = PendingCall(query, monotonic(), call.size, list(call.keys), is_held=not has_moved)
        if not self._can_submit:
            held = [each.size for other, each in self._calls.items() if other.call.model == call.call.model]
            num_choices, num_tokens = map(sum, zip(pending.size, *held, strict=True))
            if num_choices > MAX_HELD_CHOICES or num_tokens > MAX_HELD_TOKENS:
                raise OverloadedError(f"{len(held)} requests are waiting for a scheduler already")
        self._calls[call] = pending
        self._by_key.update(dict.fromkeys(call.keys, call))
        self._submit(call)

    def close(self, call: OpenCall) -> None:
        """Aborts whatever is still running. Doing so again changes nothing."""
        if (pending := self._calls.pop(call, None)) is None:
            return
        for key in pending.keys:
            del self._by_key[key]
        abort = public.FINISH_REASON_ABORT
        withdrawn = isinstance(call.error, ReplacedError)
        self._send_endings([pb.Ending(key=key, reason=abort, withdrawn=withdrawn) for key in call.keys])
        if call.keys and not self._can_submit:  # There may be no scheduler to write its record.
            log.info("request_abandoned", request_id=call.request_id)

    def fail_all(self, message: str, opened_before: float = float("inf")) -> None:
        for call in [call for call, pending in self._calls.items() if pending.opened < opened_before]:
            self._fail(call, UnavailableError(message))

    async def run(self) -> None:
        await first_of(self._stay_connected(), self._give_up_in_time())

    async def _stay_connected(self) -> None:
        settings = self._settings
        last_problem = None
        while True:
            try:
                # A new channel each time, so that the name is resolved again.
                async with internal_channel(settings.scheduler, settings, settings.tls_internal) as channel:
                    await self._session(SchedulerServiceStub(channel))
                problem = "it ended the stream"
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise StartupError(f"the scheduler turned this gateway away: {error.details()}") from None
                problem = error.details() or error.code().name
            except asyncio.InvalidStateError:  # A write to a call that has just ended.
                problem = "the stream broke"
            if problem != last_problem:
                log.info("waiting_for_scheduler", scheduler=settings.scheduler, cause=problem)
            last_problem = problem
            await asyncio.sleep(RETRY_SECONDS)

    async def _give_up_in_time(self) -> None:
        timeout = self._settings.scheduler_timeout
        while True:
            await asyncio.sleep(1 if self._outbox else RETRY_SECONDS)
            if self._outbox is not None:
                self.catalogue.forget_vanished()
                self._rescue_stranded_calls()
            elif (cutoff := monotonic() - timeout) > self._lost_at:
                self.fail_all(f"no scheduler with a worker could be reached for {timeout:g} s", cutoff)

    async def _session(self, stub: Any) -> None:
        call = stub.Session(metadata=internal_metadata(self._settings))
        outbox: asyncio.Queue[Outgoing] = asyncio.Queue()
        fleet_news: asyncio.Queue[pb.SessionResponse] = asyncio.Queue()

        async def send() -> None:
            greeting = pb.Greeting(claims=self.catalogue.claims, model_timeout_seconds=self._settings.model_timeout)
            await call.write(pb.SessionRequest(greeting=greeting))
            while True:
                await call.write((await outbox.get()).completed())

        async def receive() -> None:
            async for message in call:
                if self._stub is None:
                    self._attach(stub, outbox)
                if message.HasField("model") or message.HasField("capacity"):
                    fleet_news.put_nowait(message)
                for update in message.updates:
                    self._apply(update)

        async def follow_fleet() -> None:
            """Runs apart from `receive`, so that no stream waits while another model's tokenizer loads."""
            while True:
                message = await fleet_news.get()
                if message.HasField("model"):
                    await self.catalogue.describe(message.model)
                if message.HasField("capacity"):
                    self.catalogue.update(message.capacity)
                    self._set_capacity(message.capacity)
                    self._rescue_stranded_calls()

        try:
            await first_of(send(), receive(), follow_fleet())
        finally:
            if self._outbox is not None:
                self._lost_at = monotonic()
            self._stub = self._outbox = None
            self.catalogue.forget_workers()
            self._set_capacity(pb.Capacity())
            for each in self._calls:
                self._unrecorded += each.lose_scheduler()

    def _attach(self, stub: Any, outbox: asyncio.Queue[Outgoing]) -> None:
        """Each call names its revision, so it is safe to submit before we know what this scheduler serves."""
        log.info("attached", scheduler=self._settings.scheduler, open_calls=len(self._calls))
        self._stub = stub
        self._outbox = outbox
        self.catalogue.expect_workers()
        while self._unrecorded:
            outbox.put_nowait(Outgoing(self._unrecorded.pop()))
        for call in self._calls:
            self._submit(call)

    def _set_capacity(self, capacity: pb.Capacity) -> None:
        self.capacity = capacity
        self.changed.set()

    def _rescue_stranded_calls(self) -> None:
        """Restarts the calls of a replaced revision or adapter on the new one. One that has begun waits, then fails."""
        catalogue = self.catalogue
        for call, pending in list(self._calls.items()):
            revision = call.call.revision
            if not call.committed:
                # Draining workers take no more requests, so it does not wait for them to leave.
                is_ready = catalogue.is_ready(revision, call.call.adapter.fingerprint)
                if not is_ready and catalogue.can_serve(pending.query):
                    self._fail(call, ReplacedError())
            elif catalogue.has_workers(revision) or not catalogue.can_serve(ModelQuery(call.call.model)):
                pending.stranded = None
            elif pending.stranded is None:
                pending.stranded = monotonic()
            elif monotonic() - pending.stranded >= self._settings.model_timeout:
                self._fail(call, UnavailableError("the model was replaced, and no worker of the old weights is left"))

    def _fail(self, call: OpenCall, error: UnavailableError) -> None:
        if call.keys:
            call.fail(error)
            self.close(call)

    def _submit(self, call: OpenCall) -> None:
        if self._outbox is not None and self._can_submit and call.keys:
            pending = self._calls[call]
            if pending.is_held:
                pending.is_held = False
                call.call.waited_seconds += monotonic() - pending.opened
            for part in call.submissions():
                self._outbox.put_nowait(Outgoing(pb.SessionRequest(call=part), call.images.values()))

    def _send_endings(self, endings: list[pb.Ending]) -> None:
        if self._outbox is not None and endings:
            self._outbox.put_nowait(Outgoing(pb.SessionRequest(endings=endings)))

    def _apply(self, update: pb.Update) -> None:
        call = self._by_key.get(update.key)
        if call is None or update.key not in call.keys:
            return
        if ending := call.receive(update):
            self._send_endings([ending])
        if call.error:
            self.close(call)

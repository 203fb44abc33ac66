"""The gateway's one stream to the scheduler. When it breaks, every open call is submitted again on the next."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from time import monotonic
from typing import Any

import grpc
import structlog

from gateway.catalogue import Catalogue, ServedModel, Wish
from gateway.choice import Choice
from gateway.encoding import Encoding
from gateway.generation import Generation
from gateway.open_call import OpenCall, ReplacedError
from gateway.settings import GatewaySettings
from gateway.status import remembered_status
from gateway.vocabulary import Vocabulary
from steeple.common.logs import trace_id_of
from steeple.common.rpc import internal_channel, internal_metadata
from steeple.common.settings import StartupError
from steeple.common.waiting import first_of
from steeple.errors import InvalidRequestError, OverloadedError, UnavailableError, error_for
from steeple.v1 import inference_pb2 as public
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1.scheduler_pb2_grpc import SchedulerServiceStub

log = structlog.get_logger()

RETRY_SECONDS = 0.1
# With no scheduler to bound the queue, the gateway does.
MAX_HELD_CHOICES = 10_000
MAX_HELD_TOKENS = 1 << 24


@dataclass
class _Stay:
    """What the link notes of an open call."""

    wish: Wish
    opened: float
    # The requests and tokens that it counts for while it is held.
    size: tuple[int, int]
    # Since when its revision has had no worker, while another revision of its name has.
    stranded: float | None = None


class SchedulerLink:
    def __init__(self, settings: GatewaySettings) -> None:
        self.catalogue = Catalogue(settings)
        self.capacity = pb.Capacity()
        self.changed = asyncio.Event()
        self._settings = settings
        self._calls: dict[OpenCall, _Stay] = {}
        # What is unfinished of them, by key.
        self._open: dict[int, tuple[Generation, Choice]] = {}
        self._encodings: dict[int, Encoding] = {}
        self._keys = count(secrets.randbits(62))
        self._stub: Any = None
        self._outbox: asyncio.Queue[pb.SessionRequest] | None = None
        self._lost_at = monotonic()
        # Choices that were answered without their record, for the next scheduler to write it.
        self._unrecorded: list[pb.SessionRequest] = []

    @property
    def models(self) -> list[ServedModel]:
        return self.catalogue.models

    @property
    def model_name(self) -> str:
        """Of a fleet with one model."""
        return self.models[0].name if self.models else ""

    @property
    def _can_submit(self) -> bool:
        return self._outbox is not None and not self.capacity.draining

    async def model(self, name: str = "") -> ServedModel:
        """Of any kind. Waits until a worker has described it."""
        return await self.catalogue.choose(Wish(name))

    async def vocabulary(self) -> Vocabulary:
        """Of a fleet with one model."""
        return (await self.model()).vocabulary

    async def status(self) -> public.GetStatusResponse:
        if self._stub is None:
            return remembered_status(self.models)
        try:
            reply: pb.GetFleetResponse = await self._stub.GetFleet(
                pb.GetFleetRequest(), timeout=10, metadata=internal_metadata(self._settings)
            )
        except (grpc.RpcError, grpc.aio.UsageError):
            raise UnavailableError("the scheduler does not answer") from None
        return reply.status

    def open(self, call: OpenCall, wish: Wish) -> None:
        stay = _Stay(wish, monotonic(), call.size)
        if not self._can_submit:
            held = [each.size for other, each in self._calls.items() if other.call.model == call.call.model]
            num_choices, num_tokens = map(sum, zip(stay.size, *held, strict=True))
            if num_choices > MAX_HELD_CHOICES or num_tokens > MAX_HELD_TOKENS:
                raise OverloadedError(f"{len(held)} requests are waiting for a scheduler already")
        self._calls[call] = stay
        if isinstance(call, Generation):
            for choice in call.choices:
                choice.key = next(self._keys)
                self._open[choice.key] = call, choice
        elif isinstance(call, Encoding):
            call.key = next(self._keys)
            self._encodings[call.key] = call
        self._submit(call)

    def close(self, call: OpenCall) -> None:
        """Aborts whatever is still running. Doing so again changes nothing."""
        self._calls.pop(call, None)
        keys, withdrawn = self._unfinished(call), isinstance(call.error, ReplacedError)
        for key in keys:
            del (self._open if key in self._open else self._encodings)[key]
        self._send_endings([pb.Ending(key=key, reason=public.FINISH_REASON_ABORT, withdrawn=withdrawn) for key in keys])
        if keys and not self._can_submit:  # There may be no scheduler to write its record.
            log.info("request_abandoned", request_id=call.request_id)

    def fail_all(self, message: str, opened_before: float = float("inf")) -> None:
        for call in [call for call, stay in self._calls.items() if stay.opened < opened_before]:
            self._fail(call, UnavailableError(message))

    async def run(self) -> None:
        await first_of(self._stay_connected(), self._give_up_in_time())

    async def _stay_connected(self) -> None:
        settings, last_problem = self._settings, None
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
            elif (patience := monotonic() - timeout) > self._lost_at:
                self.fail_all(f"no scheduler with a worker could be reached for {timeout:g} s", patience)

    async def _session(self, stub: Any) -> None:
        call = stub.Session(metadata=internal_metadata(self._settings))
        outbox: asyncio.Queue[pb.SessionRequest] = asyncio.Queue()
        fleet_news: asyncio.Queue[pb.SessionResponse] = asyncio.Queue()

        async def send() -> None:
            while True:
                await call.write(await outbox.get())

        async def receive() -> None:
            async for message in call:
                if self._stub is None:
                    self._attach(stub, outbox)
                if message.HasField("model") or message.HasField("capacity"):
                    fleet_news.put_nowait(message)
                for update in message.updates:
                    self._apply(update)

        async def follow_fleet() -> None:
            """Beside `receive`, so that no stream waits while another model's tokenizer loads."""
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
            self._answer_ended_choices()

    def _attach(self, stub: Any, outbox: asyncio.Queue[pb.SessionRequest]) -> None:
        """Each call names its revision, so it is safe to submit before we know what this scheduler serves."""
        log.info("attached", scheduler=self._settings.scheduler, open_choices=len(self._open))
        self._stub, self._outbox = stub, outbox
        self.catalogue.expect_workers()
        while self._unrecorded:
            outbox.put_nowait(self._unrecorded.pop())
        for call in self._calls:
            self._submit(call)

    def _set_capacity(self, capacity: pb.Capacity) -> None:
        limit = capacity.max_model_len or self.capacity.max_model_len
        self.capacity = pb.Capacity(ready=capacity.ready, draining=capacity.draining, max_model_len=limit)
        self.changed.set()

    def _rescue_stranded_calls(self) -> None:
        """Those whose revision has no worker, while the one that their request would get today has."""
        for call, stay in list(self._calls.items()):
            successor = None
            if not self.catalogue.is_ready(call.call.revision):
                with suppress(InvalidRequestError):
                    successor = self.catalogue.find(Wish(call.call.model) if call.committed else stay.wish)
            if successor is None or not successor.ready:
                stay.stranded = None
            elif not call.committed:
                self._fail(call, ReplacedError())
            elif self.catalogue.has_workers(call.call.revision):  # They are leaving, but finish it first.
                stay.stranded = None
            elif stay.stranded is None:
                stay.stranded = monotonic()
            elif monotonic() - stay.stranded >= self._settings.model_timeout:
                self._fail(call, UnavailableError("the model was replaced, and no worker of the old weights is left"))

    def _fail(self, call: OpenCall, error: UnavailableError) -> None:
        if self._unfinished(call):
            call.fail(error)
            self.close(call)

    def _unfinished(self, call: OpenCall) -> list[int]:
        if isinstance(call, Encoding):
            return [call.key] if call.key in self._encodings else []
        assert isinstance(call, Generation)
        return [choice.key for choice in call.choices if choice.key in self._open]

    def _submit(self, call: OpenCall) -> None:
        if self._outbox is None or not self._can_submit:
            return
        if isinstance(call, Generation):
            for part in call.submit(choice for choice in call.choices if choice.key in self._open):
                self._outbox.put_nowait(pb.SessionRequest(call=part))
        elif isinstance(call, Encoding) and call.key in self._encodings:
            self._outbox.put_nowait(pb.SessionRequest(call=call.submit()))

    def _send_endings(self, endings: list[pb.Ending]) -> None:
        if self._outbox is not None and endings:
            self._outbox.put_nowait(pb.SessionRequest(endings=endings))

    def _answer_ended_choices(self) -> None:
        """Their text is complete, and they waited only for their timings from the scheduler that was just lost."""
        for generation in [call for call in self._calls if isinstance(call, Generation)]:
            endings = {c.key: c.ending for c in generation.choices if c.ending is not None and c.key in self._open}
            ended = [choice for choice in generation.choices if choice.key in endings]
            for choice in ended:
                self._answer_without_record(generation, choice)
            for call in generation.submit(ended):
                its_endings = [endings[choice.key] for prompt in call.prompts for choice in prompt.choices]
                self._unrecorded.append(pb.SessionRequest(call=call, endings=its_endings))

    def _answer_without_record(self, generation: Generation, choice: Choice) -> None:
        timings = choice.own_timings(generation.request_id, trace_id_of(generation.call.traceparent))
        generation.apply(choice, pb.Update(key=choice.key, timings=timings))
        del self._open[choice.key]

    def _apply(self, update: pb.Update) -> None:
        if update.key not in self._open:
            self._apply_to_encoding(update)
            return
        generation, choice = self._open[update.key]
        had_ending = choice.ending is not None
        if update.error_code and had_ending:
            # It ran on past its stop string, and what went wrong there is no part of the answer.
            self._answer_without_record(generation, choice)
        elif update.error_code:
            generation.fail(error_for(update.error_code, update.error))
            del self._open[update.key]
        else:
            generation.apply(choice, update)
            if update.HasField("timings"):
                del self._open[update.key]
            elif choice.ending is not None and not had_ending:
                self._send_endings([choice.ending])
        if generation.error:
            self.close(generation)

    def _apply_to_encoding(self, update: pb.Update) -> None:
        if encoding := self._encodings.get(update.key):
            if update.error_code:
                encoding.fail(error_for(update.error_code, update.error))
            else:
                encoding.apply(update)
            if update.finish_reason:
                del self._encodings[update.key]

"""The gateway's one stream to the scheduler. When it breaks, every open choice is submitted again on the next."""

import asyncio
import secrets
from itertools import count
from time import monotonic
from typing import Any

import grpc
import structlog

from gateway.choice import Choice
from gateway.generation import Generation
from gateway.settings import GatewaySettings
from gateway.vocabulary import Vocabulary
from steeple.common.logs import trace_id_of
from steeple.common.rpc import internal_channel, internal_metadata
from steeple.common.settings import StartupError
from steeple.common.waiting import first_of
from steeple.errors import OverloadedError, UnavailableError, error_for
from steeple.v1 import inference_pb2 as public
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1.scheduler_pb2_grpc import SchedulerServiceStub

log = structlog.get_logger()

RETRY_SECONDS = 0.1
# With no scheduler to bound the queue, the gateway does.
MAX_HELD_CHOICES = 10_000
MAX_HELD_TOKENS = 1 << 24


class SchedulerLink:
    def __init__(self, settings: GatewaySettings) -> None:
        self.capacity = pb.Capacity()
        self.changed = asyncio.Event()
        self._settings = settings
        self._open: dict[int, tuple[Generation, Choice]] = {}
        self._keys = count(secrets.randbits(62))
        self._vocabulary: Vocabulary | None = None
        self._has_model = asyncio.Event()
        self._awaiting_model = 0
        self._stub: Any = None
        self._outbox: asyncio.Queue[pb.SessionRequest] | None = None
        self._lost_at = monotonic()
        self._opened_at: dict[Generation, float] = {}
        # Choices that were answered without their record, for the next scheduler to write it.
        self._unrecorded: list[pb.SessionRequest] = []

    @property
    def model_name(self) -> str:
        return self._vocabulary.model.name if self._vocabulary else ""

    @property
    def _can_submit(self) -> bool:
        return self._outbox is not None and not self.capacity.draining

    async def vocabulary(self) -> Vocabulary:
        """Waits until a worker has described the model."""
        if not self._has_model.is_set():
            if self._awaiting_model >= MAX_HELD_CHOICES:
                raise OverloadedError(f"{self._awaiting_model} requests are waiting for the first worker already")
            self._awaiting_model += 1
            try:
                await asyncio.wait_for(self._has_model.wait(), self._settings.scheduler_timeout)
            except TimeoutError:
                raise UnavailableError("no worker has joined yet, or the scheduler cannot be reached") from None
            finally:
                self._awaiting_model -= 1
        assert self._vocabulary is not None
        return self._vocabulary

    async def status(self) -> public.GetStatusResponse:
        if self._stub is None:
            return public.GetStatusResponse(model=self.model_name)
        try:
            reply = await self._stub.GetFleet(
                pb.GetFleetRequest(), timeout=10, metadata=internal_metadata(self._settings)
            )
        except (grpc.RpcError, grpc.aio.UsageError):
            raise UnavailableError("the scheduler does not answer") from None
        status: public.GetStatusResponse = reply.status
        status.ready = status.ready and self.capacity.ready
        return status

    def open(self, generation: Generation) -> None:
        if not self._can_submit:
            held = [*(choice for _, choice in self._open.values()), *generation.choices]
            if len(held) > MAX_HELD_CHOICES or sum(choice.order.prompt_len for choice in held) > MAX_HELD_TOKENS:
                raise OverloadedError(f"{len(self._open)} requests are waiting for a scheduler already")
        self._opened_at[generation] = monotonic()
        for choice in generation.choices:
            choice.key = next(self._keys)
            self._open[choice.key] = generation, choice
        self._submit(generation)

    def close(self, generation: Generation) -> None:
        """Aborts whatever is still running. Doing so again changes nothing."""
        self._opened_at.pop(generation, None)
        keys = [choice.key for choice in generation.choices if self._open.pop(choice.key, None)]
        self._send_endings([pb.Ending(key=key, reason=public.FINISH_REASON_ABORT) for key in keys])
        if keys and not self._can_submit:  # There may be no scheduler to write its record.
            log.info("request_abandoned", request_id=generation.request_id)

    def fail_all(self, message: str, opened_before: float = float("inf")) -> None:
        for generation in [g for g, opened in self._opened_at.items() if opened < opened_before]:
            if any(choice.key in self._open for choice in generation.choices):
                generation.fail(UnavailableError(message))
                self.close(generation)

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
            if self._outbox is None and (patience := monotonic() - timeout) > self._lost_at:
                self.fail_all(f"no scheduler with a worker could be reached for {timeout:g} s", patience)

    async def _session(self, stub: Any) -> None:
        call = stub.Session(metadata=internal_metadata(self._settings))
        outbox: asyncio.Queue[pb.SessionRequest] = asyncio.Queue()

        async def send() -> None:
            while True:
                await call.write(await outbox.get())

        async def receive() -> None:
            async for message in call:
                self._stub = stub
                if message.HasField("model"):
                    await self._adopt(message.model)
                if message.HasField("capacity"):
                    self._set_capacity(message.capacity)
                if message.HasField("model"):
                    # Only now: tokens mean nothing to a scheduler that turns out to serve another model.
                    log.info("attached", scheduler=self._settings.scheduler, open_choices=len(self._open))
                    self._has_model.set()
                    self._outbox = outbox
                    while self._unrecorded and self._can_submit:
                        outbox.put_nowait(self._unrecorded.pop())
                    for generation in self._opened_at:
                        self._submit(generation)
                for update in message.updates:
                    self._apply(update)

        try:
            await first_of(send(), receive())
        finally:
            if self._outbox is not None:
                self._lost_at = monotonic()
            self._stub = self._outbox = None
            self._set_capacity(pb.Capacity())
            self._answer_ended_choices()

    async def _adopt(self, model: pb.Model) -> None:
        if self._vocabulary is None or self._vocabulary.model != model:
            self._has_model.clear()
            self.fail_all("the fleet now serves another model")
            if self._vocabulary:
                self._vocabulary.grammar_checker.close()
            self._vocabulary = await asyncio.to_thread(Vocabulary, model)

    def _set_capacity(self, capacity: pb.Capacity) -> None:
        # The last limit stands while there is no worker, so that requests can be checked while they wait for one.
        limit = capacity.max_model_len or self.capacity.max_model_len
        self.capacity = pb.Capacity(ready=capacity.ready, draining=capacity.draining, max_model_len=limit)
        self.changed.set()

    def _submit(self, generation: Generation) -> None:
        if self._outbox is not None and self._can_submit:
            for call in generation.submit(choice for choice in generation.choices if choice.key in self._open):
                self._outbox.put_nowait(pb.SessionRequest(call=call))

    def _send_endings(self, endings: list[pb.Ending]) -> None:
        if self._outbox is not None and endings:
            self._outbox.put_nowait(pb.SessionRequest(endings=endings))

    def _answer_ended_choices(self) -> None:
        """Their text is complete, and they waited only for their timings from the scheduler that was just lost."""
        for generation in list(self._opened_at):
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

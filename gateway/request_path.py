"""The one path that a request takes, whichever front it came through."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic

import structlog
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode

from gateway.choice import Choice
from gateway.generation import Generation
from gateway.grammar import grammar_source
from gateway.metrics import OPEN_CALLS, note_error
from gateway.order import Order
from gateway.scheduler_link import SchedulerLink
from gateway.settings import GatewaySettings
from gateway.threads import Threads
from gateway.validation import request_id_of, validate
from gateway.vocabulary import Vocabulary
from steeple.common.logs import trace_id_of
from steeple.common.tracing import open_tracer, parent_of, traceparent_of
from steeple.errors import InvalidRequestError, OverloadedError, SteepleError, UnavailableError
from steeple.v1 import inference_pb2 as pb
from steeple.v1.scheduler_pb2 import Call

log = structlog.get_logger()

# For tokenizing and detokenizing, unless the context is longer.
MAX_TOKENS_TO_CONVERT = 1 << 20
# W3C asks that a malformed traceparent be ignored.
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class RequestPath:
    def __init__(self, settings: GatewaySettings, link: SchedulerLink) -> None:
        self.link = link
        self.threads = Threads(link.changed.set)
        # Their own, so that a finished answer never waits behind new requests.
        self.reply_threads = Threads(link.changed.set)
        self.draining = False
        self.num_calls = 0
        self._settings = settings
        self._tracer = open_tracer("gateway")
        OPEN_CALLS.set_function(lambda: self.num_calls)

    @property
    def ready(self) -> bool:
        return self.link.capacity.ready and not self.draining and not self.threads.stalled

    @asynccontextmanager
    async def generate(
        self,
        requests: Sequence[pb.GenerateRequest],
        timeout: float | None = None,
        traceparent: str = "",
        arrived: float | None = None,
        check: Callable[[list[Order]], None] | None = None,
    ) -> AsyncIterator[Generation]:
        """Starts every choice of every request, numbered in that order. Leaving aborts what has not finished.

        The first request's options hold for them all. `check` may refuse the call once it is validated.
        """
        arrived = monotonic() if arrived is None else arrived
        traceparent = traceparent if _TRACEPARENT.fullmatch(traceparent) else ""
        span: Span = INVALID_SPAN
        if self._tracer:
            span = self._tracer.start_span("generate", parent_of(traceparent), SpanKind.SERVER)
            traceparent = traceparent_of(span)
        call_log = log.bind(trace_id=trace_id_of(traceparent))
        generation = None
        self.num_calls += 1
        try:
            request_id = request_id_of(requests[0].request_id)
            call_log = call_log.bind(request_id=request_id)
            if self.draining:
                raise UnavailableError("this gateway is shutting down")
            vocabulary = await self.link.vocabulary()
            size = sum(request.ByteSize() for request in requests)
            choices = await self.threads.run(size, self._prepare, requests, vocabulary, arrived)
            if check:
                check([choice.order for choice in choices])
            first = choices[0].order
            if grammar := first.sampling.grammar:
                await vocabulary.grammar_checker.check(grammar, str(grammar_source(requests[0])))
            call = Call(
                request_id=request_id,
                sampling=first.sampling,
                priority=requests[0].priority,
                cache_salt=requests[0].cache_salt,
                awaits_ending=bool(first.stop_strings or first.tool_names),
                traceparent=traceparent,
                open_ended=not requests[0].params.HasField("max_tokens"),
            )
            deadline = None if timeout is None else arrived + timeout
            generation = Generation(call, choices, vocabulary, deadline, self._settings.max_buffered_tokens)
            self.link.open(generation)
            call_log.info("request_received", num_prompt_tokens=first.prompt_len, choices=len(choices))
            yield generation
        except SteepleError as error:
            started = generation is not None and not isinstance(error, InvalidRequestError | OverloadedError)
            note_error(call_log, "request_failed" if started else "request_refused", error)
            span.set_status(StatusCode.ERROR, error.code.name)
            raise
        finally:
            self.num_calls -= 1
            span.end()
            if generation is not None:
                self.link.close(generation)

    async def tokenize(self, request: pb.TokenizeRequest) -> list[int]:
        vocabulary, limit = await self.link.vocabulary(), self._max_tokens_to_convert
        if request.HasField("chat"):
            encode = partial(vocabulary.encode_chat, request.chat, limit, request.add_special_tokens)
        else:
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            encode = partial(vocabulary.encode, request.text, special, limit)
        token_ids = await self.threads.run(request.ByteSize(), encode)
        if len(token_ids) > limit:
            raise InvalidRequestError(f"the prompt has {len(token_ids)} tokens; the limit is {limit}")
        return token_ids

    async def detokenize(self, request: pb.DetokenizeRequest) -> str:
        vocabulary, limit = await self.link.vocabulary(), self._max_tokens_to_convert
        if len(request.token_ids) > limit:
            raise InvalidRequestError(f"tokens has {len(request.token_ids)} entries; the limit is {limit}")
        return await self.threads.run(request.ByteSize(), vocabulary.decode, request.token_ids)

    @property
    def _max_tokens_to_convert(self) -> int:
        return max(MAX_TOKENS_TO_CONVERT, self.link.capacity.max_model_len)

    def _prepare(self, requests: Sequence[pb.GenerateRequest], vocabulary: Vocabulary, arrived: float) -> list[Choice]:
        orders = validate(requests[0], vocabulary, self.link.capacity.max_model_len, requests[1:])
        return [Choice(index, requests[0], order, vocabulary, arrived) for index, order in enumerate(orders)]

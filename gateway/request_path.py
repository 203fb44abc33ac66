"""The one path that a request takes, whether it came through gRPC or HTTP. In vLLM, this is AsyncLLM."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import TypeVar

import structlog
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode

from gateway.access.caller import Caller
from gateway.limits.call_context import CallContext
from gateway.limits.memory import MemoryBudget
from gateway.limits.threads import Threads
from gateway.link.catalogue import ModelQuery, ServedModel
from gateway.link.choice import Choice
from gateway.link.encoding import Encoded, Encoding
from gateway.link.generation import Generation
from gateway.link.open_call import OpenCall, ReplacedError
from gateway.link.scheduler_link import SchedulerLink
from gateway.link.status import narrowed
from gateway.metrics import OPEN_CALLS, note_error
from gateway.prompt.choice_request import ChoiceRequest
from gateway.prompt.encoder_inputs import embed_inputs, pair_inputs
from gateway.prompt.input_limit import EncoderRequest
from gateway.prompt.validation import render, request_id_of, validate
from gateway.settings import GatewaySettings
from gateway.urls.images import ImageUrls
from steeple.common.logs import trace_id_of
from steeple.common.tracing import open_tracer, parent_of, traceparent_of
from steeple.errors import InvalidRequestError, OverloadedError, SteepleError, UnavailableError, check_limit
from steeple.v1 import inference_pb2 as pb
from steeple.v1.scheduler_pb2 import Call, EndCallRequest, ListRequestsRequest, Model

log = structlog.get_logger()

CallT = TypeVar("CallT", bound=OpenCall)
# For tokenizing and detokenizing, unless the context is longer.
MAX_TOKENS_TO_CONVERT = 1 << 20
# Longer than any id with a choice's suffix.
MAX_ID_TO_CANCEL = 1000
# Even an empty input costs the gateway about as much work as this many bytes of text.
BYTES_PER_INPUT = 64
# About the memory of a choice's parsers, and of what they know of a tool's parameter.
BYTES_PER_CHOICE = 2048
BYTES_PER_PARAMETER = 256
# W3C asks that a malformed traceparent be ignored.
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class RequestPath:
    def __init__(self, settings: GatewaySettings, link: SchedulerLink) -> None:
        self.link = link
        self.threads = Threads(link.changed.set)
        # Replies have a thread pool of their own, so that a finished one never waits behind new requests.
        self.reply_threads = Threads(link.changed.set)
        # Encoders' inputs have one too, so that a long prompt never waits behind an indexing job.
        self._encoder_threads = Threads(link.changed.set)
        self.memory = MemoryBudget(settings.max_buffered_bytes)
        self.draining = False
        self.num_calls = 0
        self._settings = settings
        self._urls = ImageUrls(settings, self.threads)
        self._tracer = open_tracer("gateway")
        OPEN_CALLS.set_function(lambda: self.num_calls)

    @property
    def why_not_ready(self) -> str | None:
        if self.draining:
            return "draining"
        if self.threads.stalled:
            return "the threads that check requests are stuck"
        if loading := self.link.catalogue.loading:
            # Anyone may ask, and the models' names are not for every tenant.
            return "loading its models" if self._settings.keys else f"loading {', '.join(loading)}"
        return None if self.link.capacity.ready else "waiting for a scheduler with a worker"

    @asynccontextmanager
    async def generate(
        self,
        requests: Sequence[pb.GenerateRequest],
        context: CallContext,
        check: Callable[[list[ChoiceRequest]], None] | None = None,
        fit_max_tokens: bool = False,
    ) -> AsyncIterator[Generation]:
        """Starts every choice of every request, numbered in that order, and waits for the first token.

        Leaving aborts what has not finished. The first request's options hold for them all. `check` may refuse the
        call once it is validated.
        """
        first = requests[0]
        size = context.memory.used  # So far, it holds little else than the requests.

        async def prepare(model: ServedModel, call: Call) -> Generation:
            nonlocal size
            size = await self._urls.resolve(first.chat, size, model.vocabulary, context.memory)
            choices = await self.threads.run(size, _choices, requests, model, context.arrived, fit_max_tokens)
            if check:
                check([choice.request for choice in choices])
            shared = choices[0].request  # Its options are those of them all.
            context.memory.add(_bytes_held(choices))
            if shared.grammar_spec:
                shared.sampling.grammar = await model.vocabulary.grammar_compiler.compile(shared.grammar_spec)
            context.memory.add(2 * shared.sampling.ByteSize())  # The choices have one copy, and the call another.
            call.sampling.CopyFrom(shared.sampling)
            call.cache_salt = first.cache_salt
            call.prompt_only = shared.prompt_only
            call.awaits_ending = bool(shared.stop_strings or shared.tools)
            call.open_ended = not first.params.HasField("max_tokens") or shared.max_tokens < first.params.max_tokens
            return Generation(call, choices, model.vocabulary, context, self._settings.max_buffered_tokens)

        query = ModelQuery(first.model, [pb.MODEL_KIND_GENERATE], context.caller)
        async with self._call("generate", query, prepare, first, context) as generation:
            yield generation

    async def encode(
        self,
        request: EncoderRequest,
        context: CallContext,
        reply_bytes_per_value: int,
        max_document_len: int | None = None,
        check: Callable[[Model], None] | None = None,
    ) -> Encoded:
        """Runs an embedder or a reranker. Cancelling aborts the work. `check` may refuse the model that is chosen."""
        is_embedding = isinstance(request, pb.EmbedRequest)
        num_inputs = len(request.inputs if isinstance(request, pb.EmbedRequest) else request.documents)

        def tokenize(model: ServedModel, call: Call) -> Encoding:
            if isinstance(request, pb.EmbedRequest):
                inputs = embed_inputs(request, model.vocabulary, model.max_model_len)
            else:
                inputs = pair_inputs(request, model.vocabulary, model.max_model_len, max_document_len)
            return Encoding(call, inputs, model.vocabulary.model, context)

        async def prepare(model: ServedModel, call: Call) -> Encoding:
            if check:
                check(model.vocabulary.model)
            size = request.ByteSize() + BYTES_PER_INPUT * num_inputs
            encoding = await self._encoder_threads.run(size, tokenize, model, call)
            # The reply's memory is reserved now, so that no call is refused after the workers have computed it.
            num_values = num_inputs * model.vocabulary.model.encoder.dimensions
            context.memory.add(encoding.bytes_held + num_values * reply_bytes_per_value)
            return encoding

        kind = pb.MODEL_KIND_EMBED if is_embedding else pb.MODEL_KIND_RERANK
        query = ModelQuery(request.model, [kind], context.caller)
        async with self._call("encode", query, prepare, request, context) as encoding:
            return encoding.result()

    async def model(self, name: str, caller: Caller) -> ServedModel:
        """The model of that name, of any kind. Waits until a worker has described it."""
        return await self.link.catalogue.choose(ModelQuery(name, caller=caller))

    async def tokenize(self, request: pb.TokenizeRequest, context: CallContext) -> list[int]:
        model = await self.model(request.model, context.caller)
        vocabulary = model.vocabulary
        limit = max(MAX_TOKENS_TO_CONVERT, model.max_model_len)
        if request.HasField("chat"):
            encode = partial(vocabulary.encode_chat, request.chat, limit, request.add_special_tokens)
        else:
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            encode = partial(vocabulary.encode, request.text, special, limit)
        size = await self._urls.resolve(request.chat, context.memory.used, vocabulary, context.memory)
        token_ids = await self.threads.run(size, encode)
        check_limit("the prompt", len(token_ids), "tokens", limit)
        return token_ids

    async def count_tokens(self, request: pb.GenerateRequest, context: CallContext) -> int:
        """The tokens of the request's prompt, which for a chat may depend on its options."""
        model = await self.model(request.model, context.caller)
        vocabulary = model.vocabulary
        limit = max(MAX_TOKENS_TO_CONVERT, model.max_model_len)
        size = await self._urls.resolve(request.chat, context.memory.used, vocabulary, context.memory)
        rendering = await self.threads.run(size, render, request, vocabulary)
        special = request.add_special_tokens
        prompt = await self.threads.run(size + len(rendering.text), vocabulary.encode_prompt, rendering, special, limit)
        check_limit("the prompt", len(prompt.ids), "tokens", limit)
        return len(prompt.ids)

    async def detokenize(self, request: pb.DetokenizeRequest, context: CallContext) -> str:
        model = await self.model(request.model, context.caller)
        check_limit("tokens", len(request.token_ids), "entries", max(MAX_TOKENS_TO_CONVERT, model.max_model_len))
        return await self.threads.run(request.ByteSize(), model.vocabulary.decode, request.token_ids)

    async def status(self, model: str, caller: Caller) -> pb.GetStatusResponse:
        return narrowed(await self.link.status(), model, caller, can_serve=self.why_not_ready is None)

    async def activity(self, caller: Caller) -> pb.GetActivityResponse:
        reply = await self.link.ask("ListRequests", ListRequestsRequest(tenant=caller.visible_tenant))
        activity: pb.GetActivityResponse = reply.activity
        return activity

    async def cancel(self, request: pb.CancelRequest, caller: Caller) -> int:
        """Returns how many choices it ended."""
        if not request.request_id:
            raise InvalidRequestError("request_id must be given", param="request_id")
        check_limit("request_id", len(request.request_id), "characters", MAX_ID_TO_CANCEL, param="request_id")
        if request.HasField("tenant") and request.tenant != caller.tenant.name:
            caller.require_admin("cancelling another tenant's request")
        if not caller.is_admin:
            request.tenant = caller.tenant.name
        reply = await self.link.ask("EndCall", EndCallRequest(call=request))
        log.info("request_cancelled", request_id=request.request_id, by_tenant=caller.tenant.name or None)
        return int(reply.num_ended)

    @asynccontextmanager
    async def _call(
        self,
        span_name: str,
        query: ModelQuery,
        prepare: Callable[[ServedModel, Call], Awaitable[CallT]],
        request: pb.GenerateRequest | EncoderRequest,
        context: CallContext,
    ) -> AsyncIterator[CallT]:
        """Chooses the model, and keeps the call that `prepare` makes for it open, counted, logged and traced."""
        traceparent = context.traceparent if _TRACEPARENT.fullmatch(context.traceparent) else ""
        span: Span = INVALID_SPAN
        if self._tracer:
            span = self._tracer.start_span(span_name, parent_of(traceparent), SpanKind.SERVER)
            traceparent = traceparent_of(span)
        call_log = log.bind(trace_id=trace_id_of(traceparent), tenant=context.caller.tenant.name or None)
        call = None
        self.num_calls += 1
        try:
            request_id = request_id_of(request.request_id)
            call_log = call_log.bind(request_id=request_id)
            if self.draining:
                raise UnavailableError("this gateway is shutting down")
            priority = context.caller.priority_for(request.priority)
            # Time spent waiting for a worker, here or in a replaced revision's queue, is not the gateway's.
            waited = 0.0
            waiting_since = monotonic()
            # If a rollout replaces the revision before the first token, the call starts again on the new one.
            while call is None or not call.committed:
                has_moved = call is not None
                model = await self.link.catalogue.choose(query)
                waited += monotonic() - waiting_since
                header = Call(revision=model.revision, model=model.name, kind=model.kind, waited_seconds=waited)
                header.MergeFrom(Call(request_id=request_id, priority=priority, traceparent=traceparent))
                header.MergeFrom(Call(tenant=context.caller.tenant, adapter=model.adapter))
                call = await prepare(model, header)
                waiting_since = monotonic()
                self.link.open(call, query, has_moved)
                num_choices, num_tokens = call.size
                event = "request_moved" if has_moved else "request_received"
                sizes = {"num_prompt_tokens": num_tokens // num_choices, "choices": num_choices}
                call_log.info(event, model=model.public_name, **sizes)
                with suppress(ReplacedError):
                    await call.commit()
            context.memory.mark_running()
            yield call
        except SteepleError as error:
            started = call is not None and not isinstance(error, InvalidRequestError | OverloadedError)
            note_error(call_log, "request_failed" if started else "request_refused", error)
            span.set_status(StatusCode.ERROR, error.code.name)
            raise
        finally:
            self.num_calls -= 1
            span.end()
            if call is not None:
                self.link.close(call)


def _bytes_held(choices: list[Choice]) -> int:
    """About what they take: each prompt once, and each choice's parsers."""
    num_tokens = sum(choice.request.prompt_len for choice in choices if choice.request.index_in_prompt == 0)
    num_parameters = sum(1 + len(parameters) for parameters in choices[0].request.tools.values())
    return 4 * num_tokens + BYTES_PER_CHOICE * len(choices) + BYTES_PER_PARAMETER * num_parameters


def _choices(requests: Sequence[pb.GenerateRequest], model: ServedModel, arrived: float, fit: bool) -> list[Choice]:
    validated = validate(requests[0], model.vocabulary, model.max_model_len, requests[1:], fit)
    return [Choice(index, request, model.vocabulary, arrived) for index, request in enumerate(validated)]

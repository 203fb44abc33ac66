"""From a dialect's body to its reply: a generation, which lasts only while its client stays."""

from abc import ABC, abstractmethod
from functools import partial

from starlette.responses import Response

from gateway.http.common.body import Json
from gateway.http.common.exchange import Exchange
from gateway.http.common.generation_body import GenerationBody
from gateway.limits.threads import Threads
from gateway.link.generation import Generation
from gateway.prompt.choice_request import ChoiceRequest
from steeple.errors import SteepleError
from steeple.v1 import inference_pb2 as pb

BYTES_PER_WRITE = 16 << 10
# The limit on an unstreamed reply, which the gateway holds until it is complete.
MAX_WHOLE_BYTES = 128 << 20
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Reply(ABC):
    """Writes GenerateResponses in a dialect, whole or as server-sent events."""

    ID_HEADERS: tuple[str, ...] = ("x-request-id",)

    def __init__(self, body: GenerationBody, requests: list[pb.GenerateRequest], generation: Generation) -> None:
        self._body = body
        self._requests = requests
        self._generation = generation
        self._vocabulary = generation.vocabulary

    @staticmethod  # noqa: B027
    def check_whole_size(body: GenerationBody, params: pb.SamplingParams, choices: list[ChoiceRequest]) -> None:
        """May refuse an unstreamed reply before it is generated."""

    @abstractmethod
    async def whole(self, threads: Threads) -> bytes: ...

    def echo_size(self, response: pb.GenerateResponse) -> int:
        """About how large this response's events are if they repeat the prompt, and otherwise 0."""
        return 0

    @abstractmethod
    def events(self, response: pb.GenerateResponse) -> bytes: ...

    @abstractmethod
    def last_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: SteepleError) -> bytes:
        """The events that report an error in a stream whose headers have been sent."""


async def generate(kind: type[Reply], exchange: Exchange[GenerationBody]) -> Response | None:
    """Handles a generation route. Returns the whole reply, or None once it has streamed it."""
    body, requests = await exchange.read(_convert)
    requests[0].request_id = exchange.request_id or ""
    exchange.context.memory.resize(body.bytes_held() + sum(request.ByteSize() for request in requests))
    return await exchange.while_connected(_respond(kind, exchange, body, requests))


async def count_tokens(more_fields: Json, exchange: Exchange[GenerationBody]) -> Response:
    body, (request,) = await exchange.read(_convert)
    with body.naming_images():
        count = await exchange.while_connected(exchange.path.count_tokens(request, exchange.context))
    return await exchange.reply(0, more_fields | {"input_tokens": count})


def _convert(body: GenerationBody) -> tuple[GenerationBody, list[pb.GenerateRequest]]:
    with body.naming_images():
        requests = body.requests()
    return body.for_reply(), requests


async def _respond(
    kind: type[Reply], exchange: Exchange[GenerationBody], body: GenerationBody, requests: list[pb.GenerateRequest]
) -> Response | None:
    path = exchange.path
    check = None if body.stream else partial(kind.check_whole_size, body, requests[0].params)
    try:
        with body.naming_images():
            async with path.generate(requests, exchange.context, check, body.FIT_MAX_TOKENS) as generation:
                reply = kind(body, requests, generation)
                headers = dict.fromkeys(reply.ID_HEADERS, generation.request_id)
                if not body.stream:
                    return Response(await reply.whole(path.reply_threads), 200, headers, "application/json")
                await _stream(exchange, reply, generation, _STREAM_HEADERS | headers)
    except SteepleError as error:  # RequestPath has logged it.
        if not exchange.has_started_reply:
            return body.error_response(error)
        await exchange.write(reply.error_events(error), is_last=True)
    return None


async def _stream(
    exchange: Exchange[GenerationBody], reply: Reply, generation: Generation, headers: dict[str, str]
) -> None:
    async def write(events: bytes | bytearray, is_last: bool = False) -> None:
        generation.memory.add(len(events))
        # Headers wait for the first token, so that any failure before it has its own status.
        if not exchange.has_started_reply:
            await exchange.start_reply(200, [(name.encode(), value.encode()) for name, value in headers.items()])
        await exchange.write(events, is_last)
        generation.memory.remove(len(events))

    events = bytearray()
    async for response in generation:
        if size := reply.echo_size(response):
            events += await exchange.path.reply_threads.run(size, reply.events, response)
        else:
            events += reply.events(response)
        # Tokens that came together leave in one write, which costs more than making their events.
        if not generation.has_unread or len(events) >= BYTES_PER_WRITE:
            await write(events)
            events.clear()
    await write(reply.last_events(), is_last=True)

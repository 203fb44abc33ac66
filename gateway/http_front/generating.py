"""From a dialect's body to its reply: a generation, which lasts only while its client stays."""

from abc import ABC, abstractmethod
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.generation import Generation
from gateway.http_front.exchange import Exchange, disconnection
from gateway.http_front.generating_body import GeneratingBody
from gateway.order import Order
from gateway.request_path import RequestPath
from gateway.threads import Threads
from gateway.vocabulary import Vocabulary
from steeple.common.waiting import first_of
from steeple.errors import SteepleError
from steeple.v1 import inference_pb2 as pb

BYTES_PER_WRITE = 16 << 10
# Of a reply that is held until it is complete.
MAX_WHOLE_BYTES = 128 << 20


class Reply(ABC):
    """Writes GenerateResponses in a dialect, whole or as server-sent events."""

    ID_HEADERS: tuple[str, ...] = ("x-request-id",)

    def __init__(
        self, body: GeneratingBody, requests: list[pb.GenerateRequest], generation: Generation, vocabulary: Vocabulary
    ) -> None:
        self._body, self._requests, self._generation, self._vocabulary = body, requests, generation, vocabulary

    @staticmethod  # noqa: B027
    def check_whole_size(body: GeneratingBody, params: pb.SamplingParams, orders: list[Order]) -> None:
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
        """They end a stream that has begun."""


async def generate(kind: type[Reply], exchange: Exchange[GeneratingBody]) -> Response:
    def convert(body: GeneratingBody) -> tuple[GeneratingBody, list[pb.GenerateRequest]]:
        requests = body.requests()
        requests[0].request_id = exchange.request_id or ""
        return body.for_reply(), requests

    body, requests = await exchange.read(convert)
    return GenerationResponse(kind, exchange.path, body, requests, exchange.traceparent, exchange.arrived)


class GenerationResponse(Response):
    def __init__(
        self,
        kind: type[Reply],
        path: RequestPath,
        body: GeneratingBody,
        requests: list[pb.GenerateRequest],
        traceparent: str,
        arrived: float,
    ) -> None:
        super().__init__()
        self._kind, self._path, self._request_body, self._requests = kind, path, body, requests
        self._traceparent, self._arrived = traceparent, arrived
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await first_of(self._respond(scope, receive, send), disconnection(receive))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, body = self._path, self._request_body
        check = None if body.stream else partial(self._kind.check_whole_size, body, self._requests[0].params)
        call = path.generate(self._requests, None, self._traceparent, self._arrived, check, body.FIT_MAX_TOKENS)
        try:
            async with call as generation:
                reply = self._kind(body, self._requests, generation, generation.vocabulary)
                if body.stream:
                    await self._stream(reply, generation, send)
                    return
                content = await reply.whole(path.reply_threads)
                response = Response(
                    content, 200, dict.fromkeys(reply.ID_HEADERS, generation.request_id), "application/json"
                )
        except SteepleError as error:
            if self._streaming:
                await send({"type": "http.response.body", "body": reply.error_events(error)})
                return
            response = body.error_response(error)
        await response(scope, receive, send)

    async def _stream(self, reply: Reply, generation: Generation, send: Send) -> None:
        events = bytearray()
        async for response in generation:
            # Headers wait for the first token, so that any failure before it has its own status.
            if not self._streaming:
                self._streaming = True
                headers = [
                    (b"content-type", b"text/event-stream; charset=utf-8"),
                    (b"cache-control", b"no-cache"),
                    (b"x-accel-buffering", b"no"),
                    *((name.encode(), generation.request_id.encode()) for name in reply.ID_HEADERS),
                ]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if size := reply.echo_size(response):
                events += await self._path.reply_threads.run(size, reply.events, response)
            else:
                events += reply.events(response)
            # Tokens that came together leave in one write, which costs more than making their events.
            if not generation.has_unread or len(events) >= BYTES_PER_WRITE:
                await send({"type": "http.response.body", "body": bytes(events), "more_body": True})
                events.clear()
        await send({"type": "http.response.body", "body": reply.last_events()})

"""What a dialect supplies, a body and a reply, and the generation between them, which lasts while its client stays."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.generation import Generation
from gateway.http_front.body import Body
from gateway.http_front.exchange import Exchange, check_model, disconnection
from gateway.order import Order
from gateway.request_path import RequestPath
from gateway.threads import Threads
from gateway.vocabulary import Vocabulary
from steeple.common.waiting import first_of
from steeple.errors import SteepleError
from steeple.v1 import inference_pb2 as pb

BYTES_PER_WRITE = 16 << 10


class GeneratingBody(Body):
    model: str | None = None
    stream: bool | None = None
    request_id: str | None = None

    def requests(self) -> list[pb.GenerateRequest]:
        """One for each prompt. The first has the options of them all."""
        raise NotImplementedError

    def for_reply(self) -> Self:
        """A copy with only what shapes the reply, which is small enough to keep while the model runs."""
        return self.model_construct(model=self.model, stream=self.stream)


class Reply(ABC):
    """Writes GenerateResponses in a dialect, whole or as server-sent events."""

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
        requests[0].model, requests[0].request_id = body.model or "", exchange.request_id or ""
        return body.for_reply(), requests

    body, requests = await exchange.read(convert)
    await check_model(exchange.path, body.model)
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
        try:
            async with path.generate(self._requests, None, self._traceparent, self._arrived, check) as generation:
                reply = self._kind(body, self._requests, generation, await path.link.vocabulary())
                if body.stream:
                    await self._stream(reply, generation, send)
                    return
                content = await reply.whole(path.reply_threads)
                response = Response(content, 200, {"X-Request-Id": generation.request_id}, "application/json")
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
                    (b"x-request-id", generation.request_id.encode()),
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

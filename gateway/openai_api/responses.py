"""HTTP responses: OpenAI's error bodies, and a generation that lasts only while its client stays."""

import json
from collections.abc import Awaitable
from functools import partial
from math import ceil
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.generation import Generation
from gateway.openai_api.bodies import ChatBody, GenerationBody
from gateway.openai_api.chat_reply import ChatReply
from gateway.openai_api.completion_reply import CompletionReply
from gateway.openai_api.replies import Json, Reply, check_whole_size, to_json
from gateway.request_path import RequestPath
from steeple import errors
from steeple.common.waiting import first_of
from steeple.v1.inference_pb2 import GenerateRequest, GenerateResponse

T = TypeVar("T")
BYTES_PER_WRITE = 16 << 10


ModelNotFoundError = errors.ModelNotFoundError


class BodyTooLargeError(errors.InvalidRequestError):
    pass


# The HTTP status, and OpenAI's type and code.
_ERRORS = {
    errors.InvalidRequestError: (400, "invalid_request_error", None),
    errors.ContextOverflowError: (400, "invalid_request_error", "context_length_exceeded"),
    errors.AuthenticationError: (401, "invalid_request_error", "invalid_api_key"),
    ModelNotFoundError: (404, "invalid_request_error", "model_not_found"),
    BodyTooLargeError: (413, "invalid_request_error", "request_too_large"),
    errors.OverloadedError: (429, "rate_limit_error", "rate_limit_exceeded"),
    errors.UnavailableError: (503, "server_error", "service_unavailable"),
    errors.DeadlineExceededError: (504, "server_error", "timeout"),
}


def error_body(message: str, kind: str = "invalid_request_error", code: str | None = None) -> Json:
    return {"error": {"message": message[:1000], "type": kind, "param": None, "code": code}}


def error_response(error: errors.SteepleError) -> Response:
    status, kind, code = _ERRORS.get(type(error), (500, "server_error", None))
    headers = {"Retry-After": str(ceil(error.retry_after))} if isinstance(error, errors.OverloadedError) else {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(json.dumps(error_body(str(error), kind, code)), status, headers, "application/json")


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The request's body must have been read."""
    results = []

    async def run() -> None:
        results.append(await work)

    await first_of(run(), _disconnection(receive))
    if not results:
        raise ClientDisconnect
    return results[0]


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    def __init__(
        self, path: RequestPath, body: GenerationBody, requests: list[GenerateRequest], traceparent: str, arrived: float
    ) -> None:
        super().__init__()
        self._path, self._request_body, self._requests = path, body, requests
        self._traceparent, self._arrived = traceparent, arrived
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await first_of(self._respond(scope, receive, send), _disconnection(receive))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, body = self._path, self._request_body
        check = None if body.stream else partial(check_whole_size, body, self._requests[0].params)
        try:
            async with path.generate(self._requests, None, self._traceparent, self._arrived, check) as generation:
                kind = ChatReply if isinstance(body, ChatBody) else CompletionReply
                reply = kind(body, self._requests, generation, await path.link.vocabulary())
                if body.stream:
                    await self._stream(reply, generation, send)
                    return
                content = await reply.whole(path.reply_threads)
                response = Response(content, 200, {"X-Request-Id": generation.request_id}, "application/json")
        except errors.SteepleError as error:
            response = error_response(error)
            if self._streaming:
                await send({"type": "http.response.body", "body": b"data: %s\n\ndata: [DONE]\n\n" % response.body})
                return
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
                events += await self._path.reply_threads.run(size, _chunk_event, reply, response)
            else:
                events += _chunk_event(reply, response)
            # Tokens that came together leave in one write, which costs more than making their events.
            if not generation.has_unread or len(events) >= BYTES_PER_WRITE:
                await send({"type": "http.response.body", "body": bytes(events), "more_body": True})
                events.clear()
        usage = reply.usage_chunk()
        await send({"type": "http.response.body", "body": (_event(usage) if usage else b"") + b"data: [DONE]\n\n"})


def _chunk_event(reply: Reply, response: GenerateResponse) -> bytes:
    return _event(reply.chunk(response))


def _event(content: Json) -> bytes:
    return b"data: %s\n\n" % to_json(content)

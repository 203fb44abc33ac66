"""One POST request, as a route's handler sees it."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Send

from gateway.access.caller import Caller
from gateway.http.common.body import Body, Json, to_json
from gateway.http.common.errors import BodyTooLargeError
from gateway.limits.call_context import CallContext
from gateway.limits.memory import Reservation
from gateway.prompt.validation import REQUEST_ID
from gateway.request_path import RequestPath
from steeple.common.waiting import first_of

SLICE_BYTES = 64 << 10
T = TypeVar("T")
B = TypeVar("B", bound=Body)


class Exchange(Generic[B]):
    def __init__(
        self, path: RequestPath, request: Request, kind: type[B], caller: Caller, memory: Reservation, send: Send
    ) -> None:
        self.path = path
        self.headers = request.headers
        self.context = CallContext(memory, caller, request.headers.get("traceparent", ""))
        # A request_id in the body overrides this. A proxy may have set the header, so a bad one is just ignored.
        self.request_id = usable_id(request.headers.get("x-request-id"))
        self.has_started_reply = False
        self._request = request
        self._kind = kind
        self._send = send

    async def read(self, convert: Callable[[B], T]) -> T:
        """A parsed body can take twenty times its bytes, so it lives only while `convert` runs, on a thread.

        The body's bytes stay reserved, for what is kept of it.
        """
        limit = self._kind.MAX_BYTES
        too_large = f"the body exceeds the limit of {limit} bytes"
        if int(self.headers.get("content-length", 0)) > limit:
            raise BodyTooLargeError(too_large)
        data = bytearray()
        async for part in self._request.stream():
            data += part
            if len(data) > limit:
                raise BodyTooLargeError(too_large)
            self.context.memory.add(len(part))
        self.path.memory.note_arrival(len(data))
        return await self.while_connected(self.path.threads.run(len(data), self._parse, data, convert))

    def _parse(self, data: bytes, convert: Callable[[B], T]) -> T:
        body = self._kind.parse(data)
        self.request_id = getattr(body, "request_id", None) or self.request_id
        return convert(body)

    async def while_connected(self, work: Awaitable[T]) -> T:
        """Cancels the work if the client leaves. The body must have been read."""
        results = []

        async def run() -> None:
            results.append(await work)

        await first_of(run(), _disconnection(self._request.receive))
        if not results:
            raise ClientDisconnect
        return results[0]

    async def reply(self, size: int, content: Json) -> Response:
        """`size` is about the bytes of the content."""
        return Response(await self.path.reply_threads.run(size, to_json, content), media_type="application/json")

    async def start_reply(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_started_reply = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes | bytearray, is_last: bool = False) -> None:
        """Writes in slices, and waits for the client to read each. So unread data stays within the memory budget."""
        for start in range(0, max(len(data), 1), SLICE_BYTES):
            end = start + SLICE_BYTES
            more = end < len(data) or not is_last
            await self._send({"type": "http.response.body", "body": bytes(data[start:end]), "more_body": more})


def usable_id(given: str | None) -> str | None:
    return given if given and REQUEST_ID.fullmatch(given) else None


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""One POST request, as a route's handler sees it."""

import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from gateway.http_front.body import Body, Json, to_json
from gateway.http_front.errors import BodyTooLargeError
from gateway.request_path import RequestPath
from gateway.validation import REQUEST_ID
from steeple.common.waiting import first_of

MAX_BODY_BYTES = 8 << 20
T = TypeVar("T")
B = TypeVar("B", bound=Body)


class Exchange(Generic[B]):
    def __init__(self, path: RequestPath, request: Request, kind: type[B]) -> None:
        self.path, self.arrived = path, time.monotonic()
        self.traceparent = request.headers.get("traceparent", "")
        # Until a body brings its own. A proxy may have set the header, so an unusable one is not the caller's fault.
        self.request_id = usable_id(request.headers.get("x-request-id"))
        self._request, self._kind = request, kind

    async def read(self, convert: Callable[[B], T]) -> T:
        """A parsed body can take twenty times its bytes, so it lives only while `convert` runs, on a thread."""
        too_large = f"the body exceeds the limit of {MAX_BODY_BYTES} bytes"
        if int(self._request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise BodyTooLargeError(too_large)
        data = bytearray()
        async for part in self._request.stream():
            data += part
            if len(data) > MAX_BODY_BYTES:
                raise BodyTooLargeError(too_large)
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

        await first_of(run(), disconnection(self._request.receive))
        if not results:
            raise ClientDisconnect
        return results[0]

    async def reply(self, size: int, content: Json) -> Response:
        """`size` is about the bytes of the content."""
        return Response(await self.path.reply_threads.run(size, to_json, content), media_type="application/json")


def usable_id(given: str | None) -> str | None:
    return given if given and REQUEST_ID.fullmatch(given) else None


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

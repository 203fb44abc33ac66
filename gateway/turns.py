"""A line for costly jobs, so that only one at a time takes a core and its memory."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar

from steeple.errors import OverloadedError

T = TypeVar("T")

MAX_WAITING_BYTES = 256 << 20
# A job stands in line as if it had come a second later for every so many bytes. Small ones thus pass large ones, but
# not for ever.
BYTES_PER_SECOND_OF_DELAY = 1000


@dataclass(order=True)
class _Job:
    place: float
    size: int
    start: Callable[[], Awaitable[Any]] = field(compare=False)
    result: asyncio.Future[Any] = field(compare=False)


class Turns:
    def __init__(self, what: str) -> None:
        """`what` names the jobs in an error."""
        self._what = what
        self._line: list[_Job] = []
        self._waiting_bytes = 0
        self._runner: asyncio.Task[None] | None = None

    async def run(self, size: int, start: Callable[[], Awaitable[T]]) -> T:
        """A caller that leaves gives up its place, but does not break off a job that has begun."""
        if self._waiting_bytes + size > MAX_WAITING_BYTES:
            raise OverloadedError(f"too many {self._what} are waiting; the limit is {MAX_WAITING_BYTES} bytes in all")
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._line, _Job(monotonic() + size / BYTES_PER_SECOND_OF_DELAY, size, start, result))
        self._waiting_bytes += size
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._work_off())
        return await result

    async def _work_off(self) -> None:
        while self._line:
            job = heapq.heappop(self._line)
            self._waiting_bytes -= job.size
            if job.result.cancelled():
                continue
            try:
                value = await job.start()
            except Exception as error:
                if not job.result.cancelled():
                    job.result.set_exception(error)
            else:
                if not job.result.cancelled():
                    job.result.set_result(value)

"""Ways to wait: for a signal, for a condition, or for the first or all of some tasks."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def run_service(main: Coroutine[Any, Any, None]) -> None:
    """As `asyncio.run`, which would cancel gRPC's tasks while they still wind down. gRPC logs each as an error."""

    async def to_the_end() -> None:
        await main
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=1)

    asyncio.run(to_the_end())


def shutdown_event() -> asyncio.Event:
    """Set on SIGTERM or SIGINT."""
    event = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event


async def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    """Polls, so it is only for what is rare, such as start-up and shutdown."""
    deadline = asyncio.get_running_loop().time() + timeout
    while not condition() and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.02)
    return bool(condition())


async def all_or_none(requests: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest."""
    tasks = [asyncio.create_task(request) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs them until one ends, cancels the others, and raises what the first raised."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    # gRPC cancels the reader of a call that has ended, which is no reason to cancel our caller.
    for error in [task.exception() for task in done if not task.cancelled()]:
        if error:
            raise error

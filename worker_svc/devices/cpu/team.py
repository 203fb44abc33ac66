"""The threads that run a program: how they share a kernel's tasks, and wait for its end."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import carray, prange, types
from numba.extending import intrinsic

from worker_svc.devices.cpu.compiling import helper, kernel, lean_helper
from worker_svc.devices.cpu.emitting import CACHE_LINE, call_address, relax
from worker_svc.step.batch import Ints

# Each counter has a cache line to itself.
COUNTER_WORDS = CACHE_LINE // 8
# Beside the count of the threads that are inside a step, this word says that one of them raised an exception.
FAILED = 1
# Added to that count by each thread that leaves. The first to leave has seen every task claimed.
LEFT = 1 << 32
# A waiting thread spins for about 0.2 ms, and then sleeps, in case the thread that it waits for needs its core.
SPINS = 10_000
SLEEP_MICROSECONDS = 20

_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))


class Team(NamedTuple):
    # For each thread's share of the tasks, how many are taken.
    taken: Ints
    thread: int


@helper
def claim(team: Team, num_tasks: int) -> Iterator[int]:
    """Tasks that no other thread gets. A kernel must write nothing but the results of the tasks that it claims.

    A thread goes through its own share in order, which suits prefetching, and then helps the others.
    """
    threads = len(team.taken)
    for offset in range(threads):
        owner = (team.thread + offset) % threads
        first = num_tasks * owner // threads
        size = num_tasks * (owner + 1) // threads - first
        # Reading is cheaper than adding, which takes the cache line from the other cores.
        while _read(team.taken[owner]) < size:
            index = _add(team.taken[owner], 1)
            if index < size:
                yield first + index


def entry_of(function: Callable[..., None], arguments: Any) -> tuple[Callable[..., int], Any]:
    """A C function that calls a kernel with a tuple of that type from memory, and its signature."""

    def entry(words: Any, taken: Any, threads: int, thread: int) -> int:
        function(Team(carray(taken, (threads, COUNTER_WORDS)), thread), *words[0])
        return 1  # After an exception, numba prints it and returns 0.

    return entry, types.int64(types.CPointer(arguments), types.CPointer(types.int64), types.int64, types.int64)


@kernel(parallel=True)
def run_steps(steps: Ints, words: Ints, threads: int) -> bool:
    """Returns whether every kernel succeeded."""
    counters = _new_counters(len(steps), threads)
    for thread in prange(threads):
        _run_thread(steps, words, counters, np.int64(thread))
    return not _has_failed(counters)


@helper  # Inside `run_steps`, numba would give each of these a fork and join of its own.
def _new_counters(num_steps: int, threads: int) -> Ints:
    """Each step has one for each thread's share, and a last one that counts the threads that are inside it."""
    return np.zeros((num_steps, threads + 1, COUNTER_WORDS), np.int64)


@helper
def _has_failed(counters: Ints) -> bool:
    return bool(counters[:, -1, FAILED].any())


@lean_helper
def _run_thread(steps: Ints, words: Ints, counters: Ints, thread: int) -> None:
    threads = counters.shape[1] - 1
    for index in range(len(steps)):
        entry, first_word = steps[index]
        inside = counters[index, threads]
        arguments = (address_of(words, first_word), address_of(counters, index), threads, thread)
        # A latecomer must not enter: later kernels may have overwritten the data from which it would count the tasks.
        is_late = _add(inside, 1) >= LEFT
        if not is_late and not call_address(entry, arguments):
            inside[FAILED] = 1
        _add(inside, LEFT - 1)

        num_waits = 0
        # Every task is claimed by now, so the kernel has ended once no thread is inside it.
        while _read(inside) % LEFT:
            _wait(num_waits)
            num_waits += 1
        if inside[FAILED]:
            return


@lean_helper
def barrier(counters: Ints, own: int) -> None:
    """Counts one more in its own counter, and waits until all have counted as far."""
    goal = _add(counters[own], 1) + 1
    num_waits = 0
    for other in range(len(counters)):
        while _read(counters[other]) < goal:
            _wait(num_waits)
            num_waits += 1


@lean_helper
def _wait(num_waits: int) -> None:
    if num_waits < SPINS:
        _relax()
    else:
        _sleep(SLEEP_MICROSECONDS)


@helper
def address_of(array: Any, row: int) -> int:
    return int(np.int64(array.ctypes.data) + row * array.strides[0])


@helper
def scratch(rows: int, columns: int) -> Any:
    """Floats that start on a cache line."""
    floats = np.empty(rows * columns + CACHE_LINE // 4, np.float32)
    first = -address_of(floats, 0) % CACHE_LINE // 4
    return floats[first : first + rows * columns].reshape(rows, columns)


@intrinsic
def _add(typing: Any, counter: Any, amount: Any) -> Any:
    """Adds to an array's first integer, atomically, and returns what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(
            "add", context.make_array(counter)(context, builder, values[0]).data, values[1], "seq_cst"
        )

    return types.int64(counter, types.int64), emit


@intrinsic
def _read(typing: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(context.make_array(counter)(context, builder, values[0]).data, "seq_cst", 8)

    return types.int64(counter), emit


@intrinsic
def _relax(typing: Any) -> Any:
    return types.void(), lambda context, builder, signature, values: relax(builder)

"""Runs one workload once, and works out its figures."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from statistics import fmean, median
from time import perf_counter

from steeple_cli.bench.targets import BenchError, Target
from steeple_cli.bench.workloads import Call, Workload, draw_calls


@dataclass(frozen=True)
class Trace:
    """One request, in seconds since the run began."""

    group: int
    sent: float
    chunks: list[float]
    num_tokens: int
    prompt_len: int = 0


async def run_workload(
    target: Target, workload: Workload, vocab_size: int, seed: str, on_request: Callable[[], object] = lambda: None
) -> list[Trace]:
    prefix, calls = draw_calls(workload, vocab_size, Random(seed))
    # Untimed: it wakes the server, and fills its cache with the prefix.
    await target.complete(prefix or calls[0].prompt[-1:], 1)
    gate, began = asyncio.Semaphore(workload.concurrency or len(calls)), perf_counter()

    async def one(call: Call) -> Trace:
        await asyncio.sleep(call.arrival)
        async with gate:
            sent = perf_counter()
            times, count = await target.complete(call.prompt, call.output_len, **workload.sampling)
        if count != call.output_len or not times:
            raise BenchError(f"it generated {count} of {call.output_len} tokens; it must honour ignore_eos")
        on_request()
        return Trace(call.group, sent - began, [time - began for time in times], count, len(call.prompt))

    tasks = [asyncio.create_task(one(call)) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def figures(traces: list[Trace]) -> dict[str, float | None]:
    streams = [trace for trace in traces if trace.group == 0 and len(trace.chunks) > 1]
    newcomers = [trace for trace in traces if trace.group == traces[-1].group]
    gaps = [later - earlier for trace in streams for earlier, later in pairwise(trace.chunks)]
    speeds = [(trace.num_tokens - 1) / (trace.chunks[-1] - trace.chunks[0]) for trace in streams]
    seconds = max(trace.chunks[-1] for trace in traces)
    return {
        "seconds": seconds,
        "output_tokens_per_second": sum(trace.num_tokens for trace in traces) / seconds,
        "prompt_tokens_per_second": sum(trace.prompt_len for trace in traces) / seconds,
        "decode_tokens_per_second": median(speeds) if speeds else None,
        "ttft_seconds": fmean(trace.chunks[0] - trace.sent for trace in newcomers),
        "itl_seconds": median(gaps) if gaps else None,
        "longest_pause_seconds": max(gaps, default=None),
    }

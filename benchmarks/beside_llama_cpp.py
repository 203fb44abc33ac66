"""`beside_llama_cpp LLAMA_SERVER FILE...` serves each GGUF file with Steeple and with llama.cpp, and measures both."""

import asyncio
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter

import numba
import numpy as np

from benchmarks.common import SMALL_BATCH, new_stack, spread, start_llama_cpp
from steeple_cli.bench.load import figures, run_workload
from steeple_cli.bench.targets import open_target
from steeple_cli.bench.workloads import STANDARD, Workload
from worker_svc.devices.cpu.memory import pages

RUNS = 3
WORKLOADS = STANDARD["solo"], STANDARD["prefill"], SMALL_BATCH


@numba.njit(parallel=True)
def _read(words: np.ndarray) -> int:
    return words.sum()


def read_bandwidth() -> float:
    """Bytes a second, on every core, from huge pages."""
    words, times = pages((1 << 27,), np.int64), []
    words[:] = 1
    for _ in range(6):
        started = perf_counter()
        _read(words)
        times.append(perf_counter() - started)
    return words.nbytes / min(times)


async def measure(url: str, workload: Workload, seed: str) -> float:
    async with open_target(url) as target:
        return figures(await run_workload(target, workload, 32000, seed))[workload.figures[0]]


def compare(llama_server: str, file: Path) -> None:
    with new_stack() as stack:
        started = perf_counter()
        urls = {"Steeple": stack.start(file, speculate=False).gateway.url}
        print(f"{file.name}: Steeple was ready in {perf_counter() - started:.1f} s")
        urls["llama.cpp"] = start_llama_cpp(stack, llama_server, file, "-np", 8, "-c", 8192)
        print(f"  limit: {read_bandwidth() / file.stat().st_size:.1f} tokens/s")
        for workload in WORKLOADS:
            speeds = defaultdict(list)
            for run in range(RUNS):
                for name in reversed(urls) if run % 2 else urls:
                    speeds[name].append(asyncio.run(measure(urls[name], workload, f"{workload.name}/{run}")))
            found = ", ".join(f"{name} {spread(speeds[name])}" for name in urls)
            ratio = median(speeds["Steeple"]) / median(speeds["llama.cpp"])
            print(f"  {workload.name}, tokens/s: {found}: {ratio:.2f} times", flush=True)


if __name__ == "__main__":
    for path in sys.argv[2:]:
        compare(sys.argv[1], Path(path))

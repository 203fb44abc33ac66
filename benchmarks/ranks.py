"""Tensor parallelism on the CPU: `ranks MODEL [SIZE...]`. Each rank's memory, the speed, and the loss of a rank."""

import argparse
import random
import signal
import time
from itertools import pairwise

import psutil

from benchmarks.common import GREEDY, new_stack, random_prompt, spread
from benchmarks.footprint import MB, peak
from steeple import Client
from tests.support.checkpoints import opened

RUNS = 3
rng = random.Random(0)


def speeds(client: Client) -> str:
    runs = [client.generate(random_prompt(rng, 256), max_tokens=33, **GREEDY).timings for _ in range(RUNS)]
    prefills = [256 / run.prefill_time_seconds for run in runs]
    decodes = [32 / run.decode_time_seconds for run in runs]
    return f"prefill {spread(prefills)} and decode {spread(decodes)} tokens/s"


def measure(model: str, size: int) -> None:
    shard = sum(file.status.st_size for file in opened(model).weight_files) / MB / size
    with new_stack() as stack:
        (worker,) = stack.start(model, tensor_parallel_size=size, speculate=False, start_cache_size=0).workers
        with stack.client(timeout=None) as client:
            print(f"{size} ranks: {speeds(client)}")
        beyond = [round(peak(rank.pid) - shard) for rank in worker.ranks()]
        print(f"{size} ranks: each has {shard:.0f} MB of the files, and peaks {beyond} MB above that", flush=True)


def lose_a_rank(model: str, number: signal.Signals) -> None:
    with new_stack() as stack:
        stack.start(model, workers=2, tensor_parallel_size=2, speculate=False)
        tokens = random_prompt(rng, 16)
        with stack.client(timeout=None) as client:
            undisturbed = client.generate(tokens, max_tokens=48, **GREEDY)
            found: list[int] = []
            times = []
            for chunk in client.stream(tokens, max_tokens=48, **GREEDY):
                found += chunk.token_ids
                times.append(time.perf_counter())
                if len(times) == 3:
                    (owner,) = [each for each in stack.workers if len(each.events("request_admitted")) == 2]
                    ranks = owner.ranks()
                    ranks[1].send_signal(number)
        pause = max(later - earlier for earlier, later in pairwise(times))
        owner.process.wait(1)
        left = [rank for rank in psutil.wait_procs(ranks, timeout=1)[1] if rank.status() != psutil.STATUS_ZOMBIE]
        is_same = found == undisturbed.token_ids
        print(f"{number.name}: a pause of {pause:.2f} s; same tokens: {is_same}; processes left: {len(left)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sizes", nargs="*", type=int, default=[1, 2, 4])
    given = parser.parse_args()
    for size in given.sizes:
        measure(given.model, size)
    for number in signal.SIGKILL, signal.SIGSTOP:
        lose_a_rank(given.model, number)


if __name__ == "__main__":
    main()

"""What LoRA adapters cost, through `steeple serve`: `adapters [MODEL] [--adapter-dtype T] [flags for serve]`.

It compares batches that mix four adapters and the base with batches of the base alone, and then finds the longest
pause of running streams while one more adapter is loaded and first used.
"""

import argparse
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, pairwise
from random import Random
from threading import Event
from time import perf_counter, sleep
from urllib.request import Request, urlopen

import torch

from benchmarks.common import GREEDY, SMOL, new_stack, spread
from steeple import Client
from tests.support.adapters import write_adapter
from tests.support.stack import STEEPLE, as_flags, eventually, free_port

BASE = "base"
ADAPTERS = ("a", "b", "c", "d")
LATE = "late"
MAX_MODEL_LEN = 2048
# Their weights are so small that the model still says sensible things.
WEIGHT_SIZE = 0.005


def throughput(client: Client, models: list[str], input_len: int, output_len: int, rng: Random) -> float:
    """Output tokens a second, of a request for each of `models`. No prompt is cached."""
    prompts = [rng.choices(range(100, 250), k=input_len) for _ in models]

    def count_tokens(prompt: list[int], model: str) -> int:
        return len(client.generate(prompt, model=model, max_tokens=output_len, **GREEDY).token_ids)

    with ThreadPoolExecutor(len(models)) as pool:
        started = perf_counter()
        return sum(pool.map(count_tokens, prompts, models)) / (perf_counter() - started)


def compare(client: Client, size: int, given: argparse.Namespace) -> None:
    batches = {BASE: [BASE] * size, "mixed": list(islice(cycle((BASE, *ADAPTERS)), size))}
    speeds: dict[str, list[float]] = {name: [] for name in batches}
    rng = Random(size)
    for run in range(given.runs):
        for name in reversed(batches) if run % 2 else batches:
            speeds[name].append(throughput(client, batches[name], given.input_len, given.output_len, rng))
    shares = [100 * mixed / base for base, mixed in zip(*speeds.values(), strict=True)]
    found = ", ".join(f"{name} {spread(own)}" for name, own in speeds.items())
    print(f"{size} requests, tokens/s: {found}; mixed as % of base {spread(shares)}", flush=True)


def load(url: str, key: str) -> float:
    body = json.dumps({"lora_name": LATE, "lora_path": LATE}).encode()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    started = perf_counter()
    with urlopen(Request(f"{url}/v1/load_lora_adapter", body, headers), timeout=300):
        return perf_counter() - started


def pauses(client: Client, url: str, key: str) -> None:
    done = Event()
    times: dict[str, list[float]] = {model: [] for model in (BASE, *ADAPTERS)}

    def follow(model: str) -> None:
        with client.stream([100], model=model, max_tokens=MAX_MODEL_LEN - 1, **GREEDY) as stream:
            for _ in stream:
                times[model].append(perf_counter())
                if done.is_set():
                    return
        raise RuntimeError("a stream ended before the load did; this model is too fast for the measurement")

    with ThreadPoolExecutor(len(times)) as pool:
        streams = [pool.submit(follow, model) for model in times]
        try:
            eventually(lambda: all(times.values()))
            quiet = perf_counter()
            sleep(1)
            began = perf_counter()
            seconds = load(url, key)
            client.generate([100], model=LATE, max_tokens=2, **GREEDY)
        finally:
            done.set()
    for stream in streams:
        stream.result()
    gaps = [(later, later - earlier) for own in times.values() for earlier, later in pairwise(own) if earlier > quiet]
    before = max((gap for end, gap in gaps if end < began), default=0)
    during = max(gap for end, gap in gaps if end >= began)
    print(f"a load took {seconds:.2f} s; the longest pause was {during:.3f} s, and {before:.3f} s in the second before")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--adapter-dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[5, 10, 20])
    parser.add_argument("--input-len", type=int, default=64)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    given, flags = parser.parse_known_args()
    key = secrets.token_hex(16)
    with new_stack() as stack:
        root = stack.folder / "adapters"
        for seed, name in enumerate((*ADAPTERS, LATE)):
            write_adapter(root / name, given.model, given.rank, getattr(torch, given.adapter_dtype), seed, WEIGHT_SIZE)
        ports = {"port": free_port(), "grpc_port": free_port(), "metrics_port": free_port()}
        options = {
            "served_model_name": BASE,
            "lora_modules": [f"{name}={root / name}" for name in ADAPTERS],
            "lora_dir": root,
            "api_key": key,
            "max_model_len": MAX_MODEL_LEN,
            "speculate": False,  # Random prompts make a model repeat itself, by a different amount for each adapter.
        }
        command = [*STEEPLE, "serve", given.model, *as_flags(ports | options), *flags]
        server = stack.run("serve", command, ports["metrics_port"]).wait_ready()
        with Client(f"127.0.0.1:{ports['grpc_port']}", api_key=key, timeout=600) as client:
            throughput(client, [BASE, *ADAPTERS], 4, 4, Random())
            for size in given.batch_sizes:
                compare(client, size, given)
            pauses(client, f"http://127.0.0.1:{ports['port']}", key)
        server.process.terminate()
        server.process.wait()


if __name__ == "__main__":
    main()

"""The runs of `steeple bench-gpu`. Each prints its figures, and returns them."""

from collections import Counter
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import click

from steeple_cli.bench.floors import Floors
from steeple_cli.bench.load import Trace, figures, run_workload
from steeple_cli.bench.targets import BenchError, Target
from steeple_cli.bench.workloads import Group, Workload

PLAIN = {"temperature": 1, "seed": 0}
SAMPLINGS: dict[str, dict[str, Any]] = {
    "temperature": PLAIN,
    "filters and penalties": PLAIN | {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.5},
}
NUM_PREFILLS = 9


async def decode(target: Target, group: Group, floors: Floors) -> dict[str, Any]:
    context, seconds = await _decode_step(target, group, "greedy", {})
    floor = floors.decode_seconds(group.count, context)
    found = f"{seconds * 1e3:.2f} ms a token, floor {floor * 1e3:.2f} ms, {seconds / floor:.2f} x the floor"
    sampled = {}
    for name, sampling in SAMPLINGS.items():
        _, sampled[name] = await _decode_step(target, group, name, sampling)
        found += f"; {sampled[name] / seconds - 1:+.1%} with {name}"
    click.echo(f"decode, batch {group.count}, context {context:.0f}: {found}")
    greedy = {"batch_size": group.count, "context": context, "seconds": seconds, "floor_seconds": floor}
    return greedy | {"sampled_seconds": sampled}


async def throughput(target: Target, group: Group, concurrency: int, floors: Floors) -> dict[str, Any]:
    traces = await run_workload(
        target, Workload("throughput", (group,), (), concurrency), target.vocab_size, "throughput"
    )
    speed = figures(traces)["output_tokens_per_second"] or 0
    best = group.count * group.output_len / floors.run_seconds(group, concurrency)
    load = f"{group.count} x ({group.input_len} in, {group.output_len} out), {concurrency} at a time"
    click.echo(f"throughput, {load}: {speed:.0f} tokens/s, floor {best:.0f}, {speed / best:.0%} of the floor")
    return {"tokens_per_second": speed, "floor_tokens_per_second": best}


async def prefill(target: Target, length: int) -> dict[str, Any]:
    """The median time to first token of new prompts, one at a time."""
    workload = Workload("prefill", (Group(NUM_PREFILLS, length, 1),), (), concurrency=1)
    traces = await run_workload(target, workload, target.vocab_size, f"prefill/{length}")
    seconds = median(trace.chunks[0] - trace.sent for trace in traces)
    click.echo(f"prefill of {length} tokens: TTFT {seconds * 1e3:.1f} ms")
    return {"length": length, "seconds": seconds}


async def long_prompt(target: Target, length: int, num_streams: int) -> dict[str, Any]:
    """Its time to first token alone, and beside running streams."""
    prompt = Group(1, length, 1, arrivals=(0.1,))
    streams = Group(num_streams, 32, 128 + length // 128)
    (trace,) = await run_workload(target, Workload("alone", (prompt,), ()), target.vocab_size, "alone")
    alone = trace.chunks[0] - trace.sent
    *others, trace = await run_workload(target, Workload("beside", (streams, prompt), ()), target.vocab_size, "beside")
    if min(other.chunks[-1] for other in others) < trace.chunks[0]:
        click.echo("The streams ended before the long prompt did, so its second figure is too low.", err=True)
    beside = trace.chunks[0] - trace.sent
    max_itl = figures(others)["longest_pause_seconds"] or 0
    click.echo(
        f"prompt of {length} tokens: TTFT {alone:.2f} s alone, {beside:.2f} s beside {num_streams} streams "
        f"({beside / alone:.2f} x), whose max ITL was {max_itl * 1e3:.0f} ms"
    )
    return {"length": length, "alone_seconds": alone, "beside_seconds": beside, "longest_pause_seconds": max_itl}


async def _decode_step(target: Target, group: Group, name: str, sampling: dict[str, Any]) -> tuple[float, float]:
    """The mean context and the mean seconds of a step."""
    workload = Workload("decode", (group,), (), sampling=sampling)
    traces = await run_workload(target, workload, target.vocab_size, f"decode/{group.count}/{name}")
    if not (gaps := full_batch_gaps(traces)):
        raise BenchError(f"{group.count} requests never decoded together; raise --output-len or lower --batch-size")
    return group.input_len + fmean(generated for generated, _ in gaps), fmean(gap for _, gap in gaps)


def full_batch_gaps(traces: list[Trace]) -> list[tuple[int, float]]:
    """Each inter-token latency while every request was decoding, and how many tokens its request had by then.

    The tokens of one chunk share the wait for it, so they count together or not at all.
    """
    start = max(trace.chunks[0] for trace in traces)
    end = min(trace.chunks[-1] for trace in traces)
    gaps = []
    for trace in traces:
        sizes = Counter(trace.chunks)
        generated = 0
        for earlier, later in pairwise(sizes):
            generated += sizes[earlier]
            if start <= earlier and later <= end:
                gaps += [(generated + index, (later - earlier) / sizes[later]) for index in range(sizes[later])]
    return gaps

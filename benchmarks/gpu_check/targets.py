"""Judges the figures of `steeple bench-gpu`. Each target is a limit on the ratio of two times."""

from collections.abc import Iterator, Mapping, Sequence
from math import nan
from typing import Any, NamedTuple

Figures = Mapping[str, Any]

FLOOR_BATCH_SIZES = (1, 32)
MAX_SAMPLING_COST = 1.1
MAX_LONG_PROMPT_SLOWDOWN = 1.5
# 4-bit weights' time, as a share of bfloat16's.
MAX_INT4_TIME_AT_BATCH_1 = 0.5
MAX_INT4_TIME = 1.1
# "Any batch": decodes up to the default --max-num-seqs, and prefills up to the default --max-num-batched-tokens.
ALL_BATCH_SIZES = (1, 4, 16, 32, 64, 128, 256)
PREFILL_LENS = (512, 2048)


class Verdict(NamedTuple):
    name: str
    ratio: float  # NaN if it was not measured, which meets no target.
    limit: float

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.limit


def near_floor(figures: Figures, limit: float, batch_sizes: Sequence[int] = FLOOR_BATCH_SIZES) -> Iterator[Verdict]:
    for size in batch_sizes:
        ratio = _decode_seconds(figures, size) / _decode_seconds(figures, size, "floor_seconds")
        yield Verdict(f"batch {size} over its floor", ratio, limit)


def bfloat16_speed(figures: Figures) -> Iterator[Verdict]:
    yield from near_floor(figures, 1.2)
    yield from near_floor(figures, 1.4, [128])
    for step in figures["decode"]:
        ratio = max(step["sampled_seconds"].values()) / step["seconds"]
        yield Verdict(f"batch {step['batch_size']} sampled over greedy", ratio, MAX_SAMPLING_COST)
    ratio = figures["long_prompt"]["beside_seconds"] / figures["long_prompt"]["alone_seconds"]
    yield Verdict("a long prompt beside streams over alone", ratio, MAX_LONG_PROMPT_SLOWDOWN)


def fp8_speed(figures: Figures) -> Iterator[Verdict]:
    return near_floor(figures, 1.35)


def experts_speed(figures: Figures) -> Iterator[Verdict]:
    return near_floor(figures, 1.6)


def int4_speed(bfloat16: Figures, int4: Figures) -> Iterator[Verdict]:
    for size in ALL_BATCH_SIZES:
        ratio = _decode_seconds(int4, size) / _decode_seconds(bfloat16, size)
        yield Verdict(f"batch {size} over bfloat16", ratio, MAX_INT4_TIME_AT_BATCH_1 if size == 1 else MAX_INT4_TIME)
    for length in PREFILL_LENS:
        ratio = _prefill_seconds(int4, length) / _prefill_seconds(bfloat16, length)
        yield Verdict(f"a prefill of {length} over bfloat16", ratio, MAX_INT4_TIME)


def _decode_seconds(figures: Figures, batch_size: int, key: str = "seconds") -> float:
    return next((step[key] for step in figures["decode"] if step["batch_size"] == batch_size), nan)


def _prefill_seconds(figures: Figures, length: int) -> float:
    return next((step["seconds"] for step in figures["prefill"] if step["length"] == length), nan)

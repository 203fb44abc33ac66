"""A tensor that has not been read yet."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from worker_svc.weights.matrix import Weight

ALL = slice(None)


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    format: str  # As its users call it: BF16, Q4_K, GPTQ.
    read: Callable[[Any], Weight]  # Takes a slice of the rows.
    bits: int | None = None  # Of its integer values. None if it is read as floats.


def row_range(whole: Stored, first: int, end: int) -> Stored:
    def read(rows: slice) -> Weight:
        own = range(first, end)[rows]
        return whole.read(slice(own.start, own.stop))

    return replace(whole, shape=(end - first, *whole.shape[1:]), read=read)

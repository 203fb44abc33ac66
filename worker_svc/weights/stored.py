"""A tensor that has not been read yet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from worker_svc.weights.matrix import Weight

ALL = slice(None)


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    format: str  # As its users call it: BF16, Q4_K, GPTQ.
    read: Callable[[Any], Weight]  # Takes a slice of the rows.
    bits: int | None = None  # Of its integer values. None if it is read as floats.

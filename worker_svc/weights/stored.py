"""A tensor that has not been read yet."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.weights.matrix import (
    INPUT_MULTIPLE,
    Quantized,
    Weight,
    as_floats,
    is_whole_runs,
    take_columns,
    take_rows,
)

ALL = slice(None)


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    format: str  # As its users call it: BF16, Q4_K, GPTQ.
    # Takes a slice of the rows. With more than two dimensions, as experts have, it reads as one tall matrix.
    read: Callable[[Any], Weight]
    bits: int | None = None  # Of its integer values. None for floats, and FP8 counts as those.


def take_range(whole: Stored, rows: range, row_shape: tuple[int, ...]) -> Stored:
    def read(wanted: slice) -> Weight:
        own = rows[wanted]
        return whole.read(slice(own.start, own.stop, own.step))

    return replace(whole, shape=(len(rows), *row_shape), read=read)


def select_rows(whole: Stored, rows: Tensor) -> Stored:
    def read(wanted: slice) -> Weight:
        own = rows[wanted]
        first = int(own.min())
        return take_rows(whole.read(slice(first, int(own.max()) + 1)), own - first)

    return replace(whole, shape=(len(rows), *whole.shape[1:]), read=read)


def select_columns(whole: Stored, columns: Tensor, name: str) -> Stored:
    cuts_a_group = not is_whole_runs(columns, INPUT_MULTIPLE)

    def read(wanted: slice) -> Weight:
        weight = whole.read(wanted)
        if isinstance(weight, Quantized) and (cuts_a_group or weight.order is not None):
            cause = "a quantization group would be cut" if cuts_a_group else "it has act-order (desc_act)"
            raise StartupError(f"--tensor-parallel-size cannot split {name}, since {cause}")
        return take_columns(weight, columns)

    return replace(whole, shape=(whole.shape[0], len(columns)), read=read)


def reshaped(small: Stored, shape: tuple[int, ...]) -> Stored:
    """If that only flattens it, or adds or drops dimensions of 1. Otherwise it is left as it is."""
    before, after = ([size for size in sizes if size != 1] for sizes in (small.shape, shape))
    if small.shape == shape or after not in (before, [prod(before)]):
        return small
    tall = (-1, shape[-1]) if len(shape) > 1 else (-1,)
    return Stored(shape, small.format, lambda rows: as_floats(small.read(ALL)).reshape(tall)[rows])

"""What the devices share in packing a matrix: its runs of one format, and scales in 16 bits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worker_svc.weights.matrix import Quantized, Weight

# Scales are stored in the top of float16's range, where the least is lost below.
TOP_EXPONENT = 14


@dataclass(frozen=True)
class Format:
    bits: int
    zero: int
    group_size: int
    has_offsets: bool
    # Of its ScaleCodes, or 0.
    code_bits: int
    code_zero: int
    levels: tuple[int, ...] | None
    is_fp8: bool
    order_id: int
    order: Tensor | None = field(compare=False)


class HalfScales(NamedTuple):
    """A group's scale and offset are these times its row's factor, which is a power of two."""

    factors: Tensor  # float32 [outputs]
    scales: Tensor  # float16 [outputs, groups]
    offsets: Tensor | None


def format_of(weight: Weight) -> Format | torch.dtype:
    if not isinstance(weight, Quantized):
        return weight.dtype
    has_offsets = weight.offsets is not None
    codes = (weight.scale_codes.bits, weight.scale_codes.zero) if weight.scale_codes else (0, 0)
    order = weight.order
    return Format(
        weight.bits, weight.zero, weight.group_size, has_offsets, *codes, weight.levels, weight.is_fp8, id(order), order
    )


def segments(weights: Iterable[Weight]) -> Iterator[tuple[Format | torch.dtype, Iterator[Any]]]:
    """Consecutive slabs of one format become one matmul. Most matrices are a single segment."""
    return groupby(weights, format_of)


def half_scales(weight: Quantized, group_size: int) -> HalfScales:
    """For groups of that size, which must divide the weight's own. Scales that came from float16 stay exact."""
    parts = [weight.scales] if weight.offsets is None else [weight.scales, weight.offsets]
    largest = torch.stack([part.abs().amax(1) for part in parts]).amax(0)
    factors = torch.exp2((torch.frexp(largest).exponent - TOP_EXPONENT).clamp(min=-120).float())
    halves = [(part / factors[:, None]).half() for part in parts]
    if group_size != weight.group_size:
        halves = [half.repeat_interleave(weight.group_size // group_size, dim=1) for half in halves]
    return HalfScales(factors, halves[0], None if weight.offsets is None else halves[1])

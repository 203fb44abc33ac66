"""How a quantized weight lies on the GPU: values of up to 4 bits take 4, and all others 8.

A row is read in steps of two spans of inputs, and is padded to whole steps. With 4 bits, a byte holds one weight of
each span. FP8 keeps its scales in float32, as its checkpoints do.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steeple.common.blocks import round_up
from worker_svc.devices.segments import half_scales
from worker_svc.weights.matrix import MXFP4_LEVELS, MXFP4_ZERO, Quantized

SPAN = 128


class PackedFormat(NamedTuple):
    bits: int
    zero: int | None  # None for MXFP4 and FP8, whose values are floats.
    group_size: int | None  # None for FP8 with one scale for each row, which is then the row's factor.
    has_offsets: bool

    @property
    def is_integer(self) -> bool:
        return self.zero is not None

    @property
    def is_fp8(self) -> bool:
        return self.bits == 8 and self.zero is None

    @property
    def constants(self) -> dict[str, int | None]:
        return {"BITS": self.bits, "ZERO": self.zero, "GROUP": self.group_size}

    @property
    def step_bytes(self) -> int:
        """What a row has in each step."""
        num_groups = 2 * SPAN // self.group_size if self.group_size else 0
        group_bytes = torch.float32.itemsize if self.is_fp8 else torch.float16.itemsize * (1 + self.has_offsets)
        return 2 * SPAN * self.bits // 8 + num_groups * group_bytes

    def row_bytes(self, inputs: int) -> int:
        return padded_inputs(inputs) // (2 * SPAN) * self.step_bytes + torch.float32.itemsize


FP8_BY_ROW = PackedFormat(8, None, None, False)


class Packed(NamedTuple):
    """Each has a row for every output. The last three are those of `HalfScales`."""

    values: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None
    factors: Tensor | None = None


def packed_format(weight: Quantized) -> PackedFormat:
    """The kernels decode MXFP4 and FP8. Any other levels are looked up once, and then take 8 bits."""
    rest = gcd(weight.group_size, SPAN), weight.offsets is not None
    if weight.is_fp8:
        return FP8_BY_ROW if weight.group_size == weight.shape[1] else PackedFormat(8, None, *rest)
    if (weight.levels, weight.zero) == (MXFP4_LEVELS, MXFP4_ZERO):
        return PackedFormat(4, None, *rest)
    return PackedFormat(4 if weight.bits <= 4 and not weight.levels else 8, weight.zero, *rest)


def pack(weight: Quantized, device: torch.device) -> Packed:
    kind = packed_format(weight)
    padding = padded_inputs(weight.shape[1]) - weight.shape[1]
    values = F.pad(weight.values.to(device), (0, padding))
    if kind.bits == 4:
        low, high = values.unflatten(1, (-1, 2, SPAN)).unbind(2)
        values = (low | high << 4).flatten(1)
    elif weight.levels:
        values = values.new_tensor(weight.levels)[values.int()]
    if kind.group_size is None:
        return Packed(values, factors=weight.scales.flatten().to(device))
    factors, *by_group = (_exact_scales if kind.is_fp8 else half_scales)(weight, kind.group_size)
    scales, offsets = (g if g is None else F.pad(g.to(device), (0, padding // kind.group_size)) for g in by_group)
    return Packed(values, scales, offsets, factors.to(device))


def unpack_nibbles(values: Tensor) -> Tensor:
    """Packed values of 4 bits, one to a byte and in the order of the inputs."""
    steps = values.unflatten(1, (-1, SPAN))
    return torch.stack([steps & 15, steps >> 4], dim=2).flatten(1)


def concatenate(parts: Sequence[Packed]) -> Packed:
    values, *rest = zip(*parts, strict=True)
    return Packed(torch.cat(values), *(None if arrays[0] is None else torch.cat(arrays) for arrays in rest))


def padded_inputs(inputs: int) -> int:
    return round_up(inputs, 2 * SPAN)


def _exact_scales(weight: Quantized, group_size: int) -> tuple[Tensor, Tensor, None]:
    """As `half_scales` gives them, but in float32 and so with factors of 1."""
    scales = weight.scales.repeat_interleave(weight.group_size // group_size, dim=1)
    return torch.ones(len(scales)), scales, None

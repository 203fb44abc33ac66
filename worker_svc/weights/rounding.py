"""`--quantization int8` and `int4`: rounds floats to integers while they load, in groups of 32 with one scale each."""

import torch
from torch import Tensor

from worker_svc.weights.matrix import Quantized, as_floats
from worker_svc.weights.stored import Stored

GROUP = 32
BITS = {"int8": 8, "int4": 4}
# The logits suffer most from rounding, so the head keeps more.
HEAD_BITS = {"int8": 8, "int4": 6}
# How many steps from zero a group's largest value is tried at, at 6 bits.
REACHES = (32, 31, 30)
# Groups that are rounded together, few enough to stay in the processor's cache.
CHUNK_GROUPS = 8192


def can_be_rounded(shape: tuple[int, ...]) -> bool:
    """Vectors stay floats, and so does a matrix whose rows cannot be cut into groups."""
    return len(shape) == 2 and shape[1] % GROUP == 0


def choose_bits(scheme: str, shapes: dict[str, tuple[int, ...]], head: str | None) -> dict[str, int]:
    """By name, for those that can be rounded."""
    matrices = [name for name, shape in shapes.items() if can_be_rounded(shape)]
    return {name: HEAD_BITS[scheme] if name == head else BITS[scheme] for name in matrices}


def rounded_tensor(tensor: Stored, bits: int) -> Stored:
    return Stored(tensor.shape, f"int{bits}", lambda rows: round_matrix(as_floats(tensor.read(rows)), bits), bits)


def round_matrix(weight: Tensor, bits: int) -> Quantized:
    groups = weight.reshape(-1, GROUP)
    values = torch.empty(groups.shape, dtype=torch.uint8)
    scales = torch.empty(len(groups))
    zero = 2 ** (bits - 1)
    for first in range(0, len(groups), CHUNK_GROUPS):
        chunk = slice(first, first + CHUNK_GROUPS)
        steps, scales[chunk] = _ROUNDERS[bits](groups[chunk].float())
        values[chunk] = steps.add_(zero).int()  # torch goes from floats to bytes faster by way of int32.
    return Quantized(values.view(weight.shape), bits, zero, scales.view(len(weight), -1))


def _round_as_q8_0(x: Tensor) -> tuple[Tensor, Tensor]:
    """The steps and scales of a Q8_0 file. At 8 bits, a search lowers the squared error but not the KL divergence."""
    scales = x.abs().amax(1) / 127
    steps = x * torch.where(scales == 0, 0, scales.reciprocal())[:, None]
    # Halves go away from zero: twice the fraction truncates to 1 or -1 just for them and what lies beyond.
    return steps.trunc().add_(steps.frac_().mul_(2).trunc_()), scales.half().float()


def _round_as_q4_0(x: Tensor) -> tuple[Tensor, Tensor]:
    """Those of a Q4_0 file. It keeps each group's largest weight exact, which matters more than the squared error."""
    scales = _peaks(x) / -8
    steps = x * torch.where(scales == 0, 0, scales.reciprocal())[:, None]
    return steps.add_(8.5).trunc_().clamp_(max=15).sub_(8), scales.half().float()


def _peaks(x: Tensor) -> Tensor:
    """Each row's value of largest size. It goes below zero whatever its sign, where there is one more step."""
    return x.gather(1, x.abs().argmax(1, keepdim=True))[:, 0]


def _round_to_6_bits(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of a few ways to round each row, that of least squared error."""
    half = 32
    peak = _peaks(x)
    # Counted in whole units of this size, every sum below is exact in any order. So every processor rounds alike.
    units = 2**24 // (GROUP * half)
    unit = peak / -units
    x = (x / torch.where(unit == 0, 1, unit)[:, None]).round_()
    steps, products = torch.empty(2, *x.shape)

    def round_at(reach: Tensor | float) -> Tensor:
        return torch.mul(x, reach / units, out=steps).round_().clamp_(-half, half - 1)

    best_reach, best_scale, best_fit = torch.zeros(3, len(x))
    for reach in REACHES:
        product = torch.mul(x, round_at(reach), out=products).sum(1)
        scale = product / steps.square_().sum(1).clamp_(min=1)
        fit = scale * product  # The squared error is the row's own sum of squares, less this.
        better = fit > best_fit
        best_reach = torch.where(better, reach, best_reach)
        best_scale = torch.where(better, scale, best_scale)
        best_fit = torch.maximum(fit, best_fit)
    return round_at(best_reach[:, None]), best_scale * unit


_ROUNDERS = {4: _round_as_q4_0, 6: _round_to_6_bits, 8: _round_as_q8_0}

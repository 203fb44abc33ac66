"""FP8 (E4M3) weights, from a checkpoint or from `--quantization fp8`. Only cuda keeps them packed."""

from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from worker_svc.weights.matrix import FP8, INPUT_MULTIPLE, Quantized, Weight, as_floats
from worker_svc.weights.stored import Stored

FORMAT = "FP8"
LARGEST = 448.0
# A row of zeros gets this scale, to have something to be divided by.
MIN_SCALE = 1e-30


def fp8_matrix(values: Tensor, scales: Tensor) -> Quantized:
    """From FP8 [outputs, inputs] and float32 [outputs, groups]."""
    return Quantized(values.view(torch.uint8), 8, 0, scales, is_fp8=True)


def round_to_fp8(weight: Tensor) -> Quantized:
    """With a scale for each row, as torch's scaled matmul takes them."""
    weight = weight.float()
    scales = (weight.abs().amax(1, keepdim=True) / LARGEST).clamp_(min=MIN_SCALE)
    return fp8_matrix((weight / scales).to(FP8), scales)


def rounded_to_fp8(tensor: Stored) -> Stored:
    return Stored(tensor.shape, FORMAT, lambda rows: round_to_fp8(as_floats(tensor.read(rows))))


def widen_fp8(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """For a device that has no kernels for FP8, and reads it as floats."""

    def widened(tensor: Stored) -> Stored:
        return replace(tensor, read=lambda rows: as_floats(tensor.read(rows)))

    return {name: widened(tensor) if tensor.format == FORMAT else tensor for name, tensor in tensors.items()}


def group_peaks(weight: Quantized) -> Tensor:
    """The largest size in each group, or NaN if it has one. Without their signs, the codes sort as their values do."""
    codes = (weight.values & 0x7F).unflatten(1, (-1, weight.group_size))
    peaks: Tensor = codes.amax(2).view(FP8)
    return peaks.float() * weight.scales


def transpose(weight: Weight) -> Weight:
    """FP8 stays packed if its scales are by tensor or by block, since such rows make groups. All else is widened."""
    if isinstance(weight, Quantized) and weight.is_fp8 and weight.order is None:
        boundaries = weight.scales.diff(dim=0).any(1).nonzero().flatten() + 1
        height = gcd(weight.shape[0], *boundaries.tolist())
        if height % INPUT_MULTIPLE == 0:
            scales = weight.scales[::height].T.repeat_interleave(weight.group_size, dim=0)
            return fp8_matrix(weight.values.T.contiguous(), scales)
    return as_floats(weight).T

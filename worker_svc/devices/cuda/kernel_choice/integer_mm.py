"""torch's kernels for integer weights. Each has a layout of its own, and so keeps a second copy of a matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from steeple.common.blocks import round_up
from worker_svc.devices.cuda.matrices import OUTPUT_MULTIPLE, Matmul, MatrixKind, PackedMatrix
from worker_svc.devices.cuda.quantized.packing import padded_inputs, unpack_nibbles

# Their scales have the activations' type. In float16, small ones would lose their bits.
DTYPE = torch.bfloat16
INT4_GROUP_SIZES = (32, 64, 128)
# How many tiles of 16 inputs lie side by side. With the most, each thread loads 16 bytes at once.
INT4_INNER_TILES = 8


def suits_int4(kind: MatrixKind, dtype: torch.dtype) -> bool:
    bits, zero, group_size, _ = kind.format
    return dtype == DTYPE and bits == 4 and zero is not None and group_size in INT4_GROUP_SIZES


def int4_bytes(kind: MatrixKind) -> int:
    assert kind.format.group_size
    inputs = padded_inputs(kind.inputs)
    row_bytes = inputs // 2 + inputs // kind.format.group_size * 2 * DTYPE.itemsize
    return round_up(kind.outputs, OUTPUT_MULTIPLE) * row_bytes


def bind_int4(matrix: PackedMatrix) -> Matmul:
    """`_weight_int4pack_mm`, also called tinygemm. Its weights are (value - 8) * scale + offset."""
    values, scales, offsets, factors = matrix.arrays
    outputs = matrix.kind.outputs
    _, zero, group_size, _ = matrix.kind.format
    assert scales is not None and factors is not None and zero is not None and group_size
    more_rows = 0, 0, 0, -outputs % OUTPUT_MULTIPLE
    nibbles = unpack_nibbles(F.pad(values, more_rows))
    weights = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], INT4_INNER_TILES)
    middles = (8 - zero) * scales.float() + (0 if offsets is None else offsets)
    parts = [F.pad(part * factors[:, None], more_rows).T for part in (scales, middles)]
    scales_and_offsets = torch.stack(parts, dim=2).to(DTYPE).contiguous()  # [groups, outputs, 2]
    padding = nibbles.shape[1] - matrix.kind.inputs

    def matmul(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, padding)) if padding else x
        return torch._weight_int4pack_mm(padded, weights, group_size, scales_and_offsets)[:, :outputs]

    return matmul


def suits_int8(kind: MatrixKind, dtype: torch.dtype) -> bool:
    bits, zero, _, has_offsets = kind.format
    return dtype == DTYPE and (bits, zero) == (8, 128) and kind.has_row_scales and not has_offsets


def int8_bytes(kind: MatrixKind) -> int:
    return kind.outputs * (kind.inputs + DTYPE.itemsize)


def bind_int8(matrix: PackedMatrix) -> Matmul:
    """`_weight_int8pack_mm`, which takes signed values and one scale for each row."""
    values, scales, _, factors = matrix.arrays
    assert scales is not None and factors is not None
    weights = (values[:, : matrix.kind.inputs] ^ 128).view(torch.int8)
    row_scales = (scales[:, 0] * factors).to(DTYPE)
    # On a GPU, some versions of torch give float32.
    return lambda x: torch._weight_int8pack_mm(x, weights, row_scales).to(x.dtype)

"""FP8 times FP8 on the tensor cores, by torch's scaled matmul. Each token's inputs are rounded with one scale."""

from functools import cache

import structlog
import torch
import triton
import triton.language as tl
from torch import Tensor

from worker_svc.devices.cuda.matrices import OUTPUT_MULTIPLE, Matmul, MatrixKind, PackedMatrix
from worker_svc.devices.cuda.quantized import e4m3
from worker_svc.devices.cuda.quantized.packing import FP8_BY_ROW
from worker_svc.weights.matrix import FP8

log = structlog.get_logger()

# Except on Hopper, torch uses CUTLASS, which without a bias writes bfloat16 even into a tensor of float16.
OUT_DTYPE = torch.bfloat16


def suits(kind: MatrixKind) -> bool:
    """torch also needs a multiple of 16 inputs, which packing sees to."""
    return kind.format == FP8_BY_ROW and kind.outputs % OUTPUT_MULTIPLE == 0


def bind(matrix: PackedMatrix) -> Matmul:
    """cuBLAS has no kernel for some shapes, such as few tokens with many inputs. Those batches keep 16 bits."""
    unsupported: set[int] = set()

    def matmul(x: Tensor) -> Tensor:
        if len(x) not in unsupported:
            try:
                return multiply(matrix, x)
            except RuntimeError as error:
                if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                    raise
                unsupported.add(len(x))
                _warn_once(matrix.kind)
        return matrix.multiply_by_default(x)

    return matmul


@cache
def _warn_once(kind: MatrixKind) -> None:
    cause = "cuBLAS has no FP8 matmul for some batch sizes"
    log.warning("fp8_weights_only", cause=cause, matrix=[kind.outputs, kind.inputs])


def multiply(matrix: PackedMatrix, x: Tensor) -> Tensor:
    values, _, _, row_scales = matrix.arrays
    assert row_scales is not None
    rounded, token_scales = round_activations(x, values.shape[1])
    # torch wants the weights in column-major order, and scales of [tokens, 1] and [1, outputs].
    weights = values.view(FP8).T
    out = torch._scaled_mm(rounded, weights, token_scales, row_scales[None], out_dtype=OUT_DTYPE, use_fast_accum=True)
    return out.to(x.dtype)


def round_activations(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """FP8 [tokens, width], with zeros after x's own inputs, and float32 [tokens, 1]."""
    codes = x.new_empty(len(x), width, dtype=torch.uint8)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    padded = triton.next_power_of_2(width)
    warps = min(16, max(1, padded // 512))
    round_rows[(len(x),)](x, codes, scales, INPUTS=x.shape[1], WIDTH=width, PADDED_WIDTH=padded, num_warps=warps)
    return codes.view(FP8), scales


@triton.jit
def round_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)
    row = tl.load(x + token * INPUTS + columns, columns < INPUTS, 0.0)
    rounded, scale = e4m3.round_row(row.to(tl.float32))
    tl.store(codes + token * WIDTH + columns, rounded, columns < WIDTH)
    tl.store(scales + token, scale)

"""`--load-format dummy`: seeded weights, the same on every worker of a fleet."""

import zlib
from collections.abc import Callable
from functools import cache, partial

import torch

from steeple.common.settings import StartupError
from worker_svc.weights import fp8, mxfp4
from worker_svc.weights.matrix import Weight, as_floats, take_rows
from worker_svc.weights.rounding import round_matrix
from worker_svc.weights.stored import Stored

# Matrices of one width take their rows from one pool, since drawing and rounding billions of numbers takes minutes.
POOL_ROWS = 1021


def random_tensor(name: str, shape: tuple[int, ...], bits: int | None) -> Stored:
    return Stored(shape, "random", partial(_read, name, shape, partial(_pool, bits=bits)), bits)


def random_fp8(name: str, shape: tuple[int, ...]) -> Stored:
    return Stored(shape, fp8.FORMAT, partial(_read, name, shape, _fp8_pool))


def random_mxfp4(name: str, shape: tuple[int, ...]) -> Stored:
    if shape[1] % mxfp4.GROUP:
        raise StartupError(f"{name} would have {shape[1]} inputs, and MXFP4 needs a multiple of {mxfp4.GROUP}")
    return Stored(shape, mxfp4.FORMAT, partial(_read, name, shape, _mxfp4_pool), mxfp4.BITS)


def _read(name: str, shape: tuple[int, ...], pool: Callable[[int], Weight], rows: slice) -> Weight:
    if len(shape) == 1:
        return (torch.zeros(shape) if name.endswith("bias") else torch.ones(shape))[rows]
    places = torch.arange(*rows.indices(shape[0])) + zlib.crc32(name.encode())
    return take_rows(pool(shape[-1]), places % POOL_ROWS)


@cache
def _pool(inputs: int, bits: int | None) -> Weight:
    rows = torch.empty(POOL_ROWS, inputs).uniform_(-0.035, 0.035, generator=torch.Generator().manual_seed(0)).bfloat16()
    return round_matrix(rows, bits) if bits else rows


@cache
def _fp8_pool(inputs: int) -> Weight:
    return fp8.round_to_fp8(as_floats(_pool(inputs, bits=None)))


@cache
def _mxfp4_pool(inputs: int) -> Weight:
    """Its weights are about as large as the other pools'."""
    values = torch.randint(16, (POOL_ROWS, inputs), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    exponents = torch.full((POOL_ROWS, inputs // mxfp4.GROUP), mxfp4.EXPONENT_BIAS - 7, dtype=torch.uint8)
    return mxfp4.mxfp4_matrix(values, exponents)

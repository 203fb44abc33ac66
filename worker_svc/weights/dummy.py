"""`--load-format dummy`: seeded weights, the same on every worker of a fleet."""

import zlib
from functools import cache, partial

import torch

from worker_svc.weights.matrix import Weight, take_rows
from worker_svc.weights.rounding import round_matrix
from worker_svc.weights.stored import Stored

# Matrices of one width take their rows from one pool, since drawing and rounding billions of numbers takes minutes.
POOL_ROWS = 1021


def random_tensor(name: str, shape: tuple[int, ...], bits: int | None) -> Stored:
    return Stored(shape, "random", partial(_read, name, shape, bits), bits)


def _read(name: str, shape: tuple[int, ...], bits: int | None, rows: slice) -> Weight:
    if len(shape) == 1:
        return (torch.zeros(shape) if name.endswith("bias") else torch.ones(shape))[rows]
    places = torch.arange(*rows.indices(shape[0])) + zlib.crc32(name.encode())
    return take_rows(_pool(shape[1], bits), places % POOL_ROWS)


@cache
def _pool(inputs: int, bits: int | None) -> Weight:
    rows = torch.empty(POOL_ROWS, inputs).uniform_(-0.035, 0.035, generator=torch.Generator().manual_seed(0)).bfloat16()
    return round_matrix(rows, bits) if bits else rows

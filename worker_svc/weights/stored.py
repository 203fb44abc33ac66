"""A tensor that has not been read yet."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from worker_svc.weights.matrix import Weight

ALL = slice(None)
# A prime, so that no two rows of a random matrix start at the same place in the pool.
POOL_SIZE = 1_000_003


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    format: str  # As its users call it: BF16, Q4_K, GPTQ.
    read: Callable[[Any], Weight]  # Takes a slice of the rows.
    bits: int | None = None  # Of its integer values. None if it is read as floats.


def random_tensor(name: str, shape: tuple[int, ...]) -> Stored:
    """The same on every worker of a fleet."""
    return Stored(shape, "random", partial(_random_rows, name, shape))


def _random_rows(name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
    if len(shape) == 1:
        return (torch.zeros(shape) if name.endswith("bias") else torch.ones(shape))[rows]
    first, end, _ = rows.indices(shape[0])
    size = end - first, shape[1]
    # Repeating a pool is many times faster than drawing billions of numbers.
    pool = _pool().roll(-(zlib.crc32(name.encode()) + first * shape[1]))
    return pool.repeat(prod(size) // POOL_SIZE + 1)[: prod(size)].view(size)


@cache
def _pool() -> Tensor:
    return torch.empty(POOL_SIZE).uniform_(-0.035, 0.035, generator=torch.Generator().manual_seed(0)).bfloat16()

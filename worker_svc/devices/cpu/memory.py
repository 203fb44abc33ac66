"""Memory for weights and the KV cache, straight from the system."""

import ctypes
import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from steeple.common.blocks import round_up

ARENA_BYTES = 256 << 20
ALIGNMENT = 64


def pages(shape: tuple[int, ...], dtype: Any) -> Any:
    """Zeroed and aligned memory that counts only once it is touched, in huge pages where the system has them."""
    memory = mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def return_free_memory() -> None:
    """glibc would keep what the weights took before they were packed, so that they would count twice."""
    ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Weights lie side by side, since most matrices are too small to get huge pages of their own."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def join(self, parts: list[Any]) -> Any:
        """Concatenates the arrays here."""
        size = sum(part.nbytes for part in parts)
        if size > len(self._free):
            self._free = pages((max(size, ARENA_BYTES),), np.uint8)
        memory, self._free = self._free[:size], self._free[round_up(size, ALIGNMENT) :]
        return np.concatenate(parts, out=memory.view(parts[0].dtype).reshape(-1, *parts[0].shape[1:]))

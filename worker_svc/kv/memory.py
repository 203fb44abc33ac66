"""Copies a block between a device's cache and plain bytes, on a thread beside the steps."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steeple.common.blocks import Pool
from worker_svc.devices import CacheView

Bytes = NDArray[np.uint8]


class Memory(Protocol):
    def size(self, pool: Pool) -> int:
        """Of one block, in bytes."""

    def read(self, pool: Pool, block: int, out: Bytes) -> None: ...

    def write(self, pool: Pool, block: int, data: Bytes) -> None: ...


class BlockMemory:
    """All that a worker has of a block, one part after another: the model's, any draft model's, and other ranks'."""

    def __init__(self, views: Sequence[CacheView], snapshot_offset: int, other_ranks: Sequence[Memory] = ()) -> None:
        self.description = [(view.kernels, _layout(view)) for view in views]
        # A step does not end on rank 0 before every rank has written to its cache.
        self.wait_for_steps = views[0].wait_for_steps
        self._parts = [*(DeviceMemory(view, snapshot_offset) for view in views), *other_ranks]

    def size(self, pool: Pool) -> int:
        return sum(part.size(pool) for part in self._parts)

    def read(self, pool: Pool, block: int, out: Bytes) -> None:
        for part, own in self._divide(pool, out):
            part.read(pool, block, own)

    def write(self, pool: Pool, block: int, data: Bytes) -> None:
        for part, own in self._divide(pool, data):
            part.write(pool, block, own)

    def _divide(self, pool: Pool, whole: Bytes) -> Iterator[tuple[Memory, Bytes]]:
        start = 0
        for part in self._parts:
            if size := part.size(pool):
                yield part, whole[start : start + size]
                start += size


class DeviceMemory:
    """A block's bytes are its rows of all its pool's arrays, one after another.

    On a GPU, copies go through pinned memory on a stream of their own, so that steps run meanwhile.
    On the host they go through numpy, since torch would start a second team of spinning threads.
    """

    def __init__(self, view: CacheView, snapshot_offset: int) -> None:
        """Snapshot n is state n + `snapshot_offset`."""
        self._arrays = {pool: list(map(_as_rows, view.arrays[pool])) for pool in Pool}
        self._sizes = {pool: sum(array.shape[1] for array in arrays) for pool, arrays in self._arrays.items()}
        self._snapshot_offset = snapshot_offset
        self._copying = view.copying

    def size(self, pool: Pool) -> int:
        return self._sizes[pool]

    def read(self, pool: Pool, block: int, out: Bytes) -> None:
        if not self._copying:
            for row, part in self._rows(pool, block, out):
                part[:] = row.numpy()
            return
        with self._copying(len(out)) as staging:
            for row, part in self._rows(pool, block, staging):
                part.copy_(row, non_blocking=True)
        out[:] = staging.numpy()

    def write(self, pool: Pool, block: int, data: Bytes) -> None:
        if not self._copying:
            for row, part in self._rows(pool, block, data):
                row.numpy()[:] = part
            return
        with self._copying(len(data)) as staging:
            staging.numpy()[:] = data
            for row, part in self._rows(pool, block, staging):
                row.copy_(part, non_blocking=True)

    def _rows(self, pool: Pool, block: int, whole: Bytes | Tensor) -> Iterator[tuple[Tensor, Any]]:
        index = block + self._snapshot_offset if pool is Pool.SNAPSHOT else block
        start = 0
        for array in self._arrays[pool]:
            yield array[index], whole[start : start + array.shape[1]]
            start += array.shape[1]


def _as_rows(array: Tensor) -> Tensor:
    """[blocks, bytes], in the same memory."""
    return array.view(len(array), array[0].numel()).view(torch.uint8)


def _layout(view: CacheView) -> list[list[tuple[str, tuple[int, ...]]]]:
    return [[(str(array.dtype), tuple(array.shape[1:])) for array in view.arrays[pool]] for pool in Pool]

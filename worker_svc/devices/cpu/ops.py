"""The decoder's operations on numba kernels. Activations are numpy arrays, which cost far less to pass than tensors."""

import ctypes
import mmap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE, round_up
from worker_svc.batch import Batch, Ints
from worker_svc.decoder import Shape
from worker_svc.devices.cpu import kernels
from worker_svc.devices.cpu.product import BFLOAT16, FLOAT16, LANES, PANEL, Floats

# Query rows (tokens x the heads of a group) in one tile of a prefill's attention.
TILE_QUERIES = 48
ARENA_BYTES = 256 << 20
PACK_ROWS = 64 * PANEL
_STORAGE = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: np.float32}


@dataclass(frozen=True, slots=True)
class Matrix:
    panels: Any  # [outputs / PANEL, inputs, PANEL]
    dtype: torch.dtype
    outputs: int
    bias: Floats | None


@dataclass(frozen=True, slots=True)
class Layout:
    batch: Batch
    positions: Ints
    places: Ints
    tiles: Ints


def _pages(shape: tuple[int, ...], dtype: Any) -> Any:
    """Zeroed and aligned memory that counts only once it is touched, in huge pages where the system has them."""
    memory = mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def _return_free_memory() -> None:
    """glibc would keep what the weights took before they were packed, so that they would count twice."""
    ctypes.CDLL(None).malloc_trim(0)


def _panel_columns(dtype: torch.dtype) -> Tensor:
    """Which output each place in a panel holds."""
    columns = torch.arange(PANEL)
    return columns.view(2, LANES).T.flatten() if dtype == torch.bfloat16 else columns


class TunedOps:
    def __init__(self, shape: Shape, threads: int) -> None:
        self._shape = shape
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        self._rotation = shape.rotation.flatten(1).numpy()
        self._arena = np.empty(0, np.uint8)
        self.keys: list[Floats] = []
        self.values: list[Floats] = []

    def matrix(self, weights: Iterable[Tensor], bias: Tensor | None) -> Matrix:
        _return_free_memory()
        weight = torch.cat(list(weights))
        outputs, inputs = weight.shape
        memory = self._take_memory(round_up(outputs, PANEL) * inputs * weight.itemsize)
        panels = memory.view(_STORAGE[weight.dtype]).reshape(-1, inputs, PANEL)
        target, columns = torch.from_numpy(panels).view(weight.dtype), _panel_columns(weight.dtype)
        for start in range(0, outputs, PACK_ROWS):
            part = weight[start : start + PACK_ROWS]
            part = torch.nn.functional.pad(part, (0, 0, 0, -len(part) % PANEL)).view(-1, PANEL, inputs)
            target[start // PANEL :][: len(part)] = part[:, columns].transpose(1, 2)
        return Matrix(panels, weight.dtype, outputs, None if bias is None else self.vector(bias))

    def vector(self, weight: Tensor) -> Floats:
        return weight.detach().float().numpy()

    def allocate_cache(self, num_blocks: int) -> None:
        shape = self._shape
        _return_free_memory()
        blocks = shape.num_layers, num_blocks, shape.num_kv_heads
        # Both are the right-hand side of a product, so keys are stored transposed.
        self.keys = list(_pages((*blocks, shape.head_dim, BLOCK_SIZE), np.float32))
        self.values = list(_pages((*blocks, BLOCK_SIZE, round_up(shape.head_dim, PANEL)), np.float32))

    def layout(self, batch: Batch) -> Layout:
        positions, places = batch.addresses()
        starts, num_decodes = batch.query_start.tolist(), batch.split().num_decodes
        # A decode is a tile of one token, for which the product picks its few-row kernels.
        spans = [(row, starts[row], starts[row + 1]) for row in range(num_decodes)]
        height = max(1, TILE_QUERIES * self._shape.num_kv_heads // self._shape.num_heads)
        for row in range(num_decodes, len(starts) - 1):
            end = starts[row + 1]
            spans += [(row, first, min(first + height, end)) for first in range(starts[row], end, height)]
        # Sorted by length, so that dealing them out in turn loads the threads evenly.
        tiles = sorted(((*span, positions[span[1]]) for span in spans), key=lambda tile: (tile[2] - tile[1], tile[3]))
        return Layout(batch, positions, places, np.array(tiles))

    def embed(self, table: Matrix, layout: Layout) -> Floats:
        panel, column = np.divmod(layout.batch.token_ids, PANEL)
        if table.dtype == torch.bfloat16:
            words = table.panels[panel, :, column % LANES * 2 + column // LANES].astype(np.uint32) << 16
            return np.ascontiguousarray(words.view(np.float32))
        rows = table.panels[panel, :, column]
        return np.ascontiguousarray(rows.view(np.float16) if table.dtype == torch.float16 else rows, np.float32)

    def linear(self, x: Floats, matrix: Matrix) -> Floats:
        width = len(matrix.panels) * PANEL
        out = np.empty((len(x), width), np.float32)
        kernels.linear(x, matrix.panels, out, self._threads)
        if width != matrix.outputs:
            out = np.ascontiguousarray(out[:, : matrix.outputs])
        if matrix.bias is not None:
            out += matrix.bias
        return out

    def add_norm(self, residual: Floats | None, x: Floats, scale: float, weight: Floats) -> tuple[Floats, Floats]:
        residual = np.zeros_like(x) if residual is None else residual
        out = np.empty(x.shape, np.float32)
        kernels.add_norm(residual, x, scale, weight, self._shape.norm_eps, out)
        return residual, out

    def attention(self, layer: int, qkv: Floats, head_norms: tuple[Floats, Floats] | None, layout: Layout) -> Floats:
        shape, keys, values = self._shape, self.keys[layer], self.values[layer]
        if head_norms:
            kernels.norm_heads(qkv, 0, shape.num_heads, head_norms[0], shape.norm_eps)
            kernels.norm_heads(qkv, shape.num_heads, shape.num_kv_heads, head_norms[1], shape.norm_eps)
        kernels.rotate_and_store(qkv, shape.num_heads, self._rotation, layout.positions, layout.places, keys, values)
        out = np.empty((len(qkv), shape.num_heads * shape.head_dim), np.float32)
        table = layout.batch.block_table
        kernels.attend(qkv, shape.attention_scale, keys, values, table, layout.tiles, out, self._threads)
        return out

    def gate(self, x: Floats) -> Floats:
        out = np.empty((len(x), x.shape[1] // 2), np.float32)
        kernels.gate(x, out)
        return out

    def logits(self, x: Floats, head: Matrix, layout: Layout) -> Tensor:
        return torch.from_numpy(self.linear(x[layout.batch.wants_logits], head))

    def _take_memory(self, size: int) -> Any:
        """Weights lie side by side, since most matrices are too small to get huge pages of their own."""
        if size > len(self._arena):
            self._arena = _pages((max(size, ARENA_BYTES),), np.uint8)
        memory, self._arena = self._arena[:size], self._arena[size:]
        return memory

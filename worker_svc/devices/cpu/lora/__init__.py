"""LoRA on the tuned kernels: adapters as kernel.py reads them, and a step's work on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steeple.common.blocks import round_up
from worker_svc.adapters.lora import MAX_PARTS, AnyFloats, LoraWeights
from worker_svc.devices.cpu.lora.kernel import EXPAND, KINDS, PRODUCT_WORDS, SHRINK, STRIP, TILE_TOKENS
from worker_svc.devices.cpu.memory import pages
from worker_svc.step.batch import Batch, Ints


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    fingerprint: str
    table: Ints  # [sites, stages, parts, words]
    memory: Any  # What the table points into.
    shrunk_width: int


class _Product(NamedTuple):
    place: tuple[int, int, int]  # In the table.
    matrix: AnyFloats  # [columns, depth]
    first_input: int = 0
    first_column: int = 0
    scale: float = 1.0

    @property
    def num_bytes(self) -> int:
        columns, depth = self.matrix.shape
        return round_up(columns, STRIP) * round_up(depth, 2) * self.matrix.itemsize


def pack_adapter(weights: LoraWeights, num_sites: int) -> PackedAdapter:
    """The matrices lie in the order in which a step reads them, so that a prefetch runs on into the next."""
    products = list(_products(weights))
    memory = pages((sum(product.num_bytes for product in products),), np.uint8)
    table = np.zeros((num_sites, 2, MAX_PARTS, PRODUCT_WORDS), np.int64)
    start = 0
    for product in products:
        matrix = product.matrix
        columns, depth = matrix.shape
        own = memory[start : start + product.num_bytes].view(matrix.dtype)
        _pack_strips(matrix, own)
        kind = KINDS.index(matrix.dtype)
        scale = int(np.float32(product.scale).view(np.uint32))
        table[product.place] = (
            own.ctypes.data,
            kind,
            depth,
            product.first_input,
            product.first_column,
            columns,
            scale,
            0,
        )
        start += product.num_bytes
    shrunk_width = round_up(max(len(lora.a) for lora in weights.loras.values()), STRIP)
    return PackedAdapter(weights.fingerprint, table, memory, shrunk_width)


def plan_tiles(batch: Batch, only_wanted: bool) -> Ints:
    """What `lora_matmul` takes. The tiles of a run are of about equal size, since a small one is slow."""
    tiles = []
    for adapter, first, end in batch.adapter_runs(only_wanted):
        assert isinstance(adapter, PackedAdapter)
        address = adapter.table.ctypes.data
        count = -(-(end - first) // TILE_TOKENS)
        for index in range(count):
            token = first + (end - first) * index // count
            end_token = first + (end - first) * (index + 1) // count
            tiles.append((token, end_token - token, address))
    return np.array(tiles, np.int64).reshape(-1, 3)


def shrunk_shape(batch: Batch) -> tuple[int, int]:
    widths = [adapter.shrunk_width for adapter in batch.adapters or () if isinstance(adapter, PackedAdapter)]
    return batch.num_tokens, max(widths, default=0)


def _products(weights: LoraWeights) -> Iterator[_Product]:
    for site, lora in weights.loras.items():
        yield _Product((site, SHRINK, 0), lora.a)
        for index, part in enumerate(lora.parts):
            yield _Product((site, EXPAND, index), part.b, part.first_rank, part.first_column, part.scale)


def _pack_strips(matrix: AnyFloats, out: AnyFloats) -> None:
    """As [strips, pairs of depths, 2, STRIP], or for bfloat16 with the last two axes the other way round."""
    columns, depth = matrix.shape
    if columns % STRIP or depth % 2:
        matrix = np.pad(matrix, ((0, -columns % STRIP), (0, depth % 2)))
    axes = (0, 2, 1, 3) if matrix.dtype == np.uint16 else (0, 2, 3, 1)
    strips = matrix.reshape(len(matrix) // STRIP, STRIP, -1, 2).transpose(axes)
    out.reshape(strips.shape)[...] = strips

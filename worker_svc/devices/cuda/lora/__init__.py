"""LoRA on a GPU. Adapters wait in the host's pinned memory, and a pass copies those that it lacks into fixed slots."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from steeple.common.blocks import round_up
from worker_svc.adapters import AdapterError
from worker_svc.adapters.lora import MAX_PARTS, AnyFloats, LoraWeights
from worker_svc.adapters.targets import Target
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.layout import LORA_TILE_TOKENS
from worker_svc.devices.cuda.lora import kernels
from worker_svc.devices.torch_ops import as_tensor
from worker_svc.step.adapter import Adapter
from worker_svc.weights.reader import is_finite

STEP: int = kernels.STEP.value
# Split-K: a shrink has so few outputs that each program takes only this many inputs, or else an eighth of them.
SPLIT_INPUTS = 512
MAX_SPLITS = 8


@dataclass(frozen=True, eq=False)
class PinnedAdapter:
    fingerprint: str
    weights: Tensor
    table: Tensor


class SlotShape:
    """Room for an adapter of that rank on all the targets."""

    def __init__(self, targets: Iterable[Target], max_rank: int) -> None:
        rank = round_up(max_rank, STEP)
        # Targets that start in one place are other names for it, and an adapter has only one of them.
        sizes: dict[tuple[int, int], int] = {}
        for target in targets:
            for site, first_column, rows in target.placements:
                sizes[site, first_column] = max(sizes.get((site, first_column), 0), target.inputs + len(rows))
        self.num_elements = rank * sum(sizes.values())
        self.shrunk_widths = {site: rank * count for site, count in Counter(site for site, _ in sizes).items()}
        self.table_shape = max(self.shrunk_widths) + 1, 1 + MAX_PARTS, kernels.RECORD_WORDS.value


class LoraSlots:
    def __init__(self, shape: SlotShape, count: int, dtype: torch.dtype, gpu: Gpu) -> None:
        self.count = count
        self._shape = shape
        self._gpu = gpu
        self._weights = torch.zeros(count, shape.num_elements, dtype=dtype, device=gpu.device)
        self._tables = torch.zeros(count, *shape.table_shape, dtype=torch.int32, device=gpu.device)
        # The least recently used comes first.
        self._slots: dict[Adapter, int] = {}

    def pack(self, weights: LoraWeights) -> PinnedAdapter:
        """For any thread. It touches only the host's memory."""
        table = np.zeros(self._shape.table_shape, np.int32)
        matrices: list[Tensor] = []
        size = 0

        def append(values: AnyFloats, padded_width: int) -> int:
            nonlocal size
            start = size // STEP
            padded = F.pad(as_tensor(values), (0, padded_width - values.shape[1])).flatten()
            matrices.append(F.pad(padded, (0, -len(padded) % STEP)))
            size += len(matrices[-1])
            return start

        for site, (a, parts) in weights.loras.items():
            table[site, 0, :2] = append(a, a.shape[1]), len(a)
            for index, (first_rank, first_column, b, scale) in enumerate(parts, 1):
                outputs, rank = b.shape
                start = append(b, round_up(rank, STEP))
                table[site, index, :6] = (
                    start,
                    rank,
                    first_rank,
                    first_column,
                    outputs,
                    np.float32(scale).view(np.int32),
                )
        pinned = self._gpu.staging(size // 2).view(self._weights.dtype)
        for place, matrix in zip(pinned.split(list(map(len, matrices))), matrices, strict=True):
            place.copy_(matrix)
        if not is_finite(pinned):
            raise AdapterError("its weights hold values that are too large for the model's --dtype")
        pinned_table = self._gpu.staging(table.size).view(table.shape).copy_(torch.from_numpy(table))
        return PinnedAdapter(weights.fingerprint, pinned, pinned_table)

    def assign(self, adapters: Iterable[Adapter | None]) -> dict[Adapter, int]:
        """Each one's slot. The copies are queued behind the passes that still read what they replace."""
        wanted = dict.fromkeys(filter(None, adapters))
        assert len(wanted) <= self.count
        for adapter in wanted.keys() & self._slots.keys():
            self._slots[adapter] = self._slots.pop(adapter)
        for adapter in wanted:
            if adapter not in self._slots:
                assert isinstance(adapter, PinnedAdapter)
                is_full = len(self._slots) == self.count
                slot = self._slots.pop(next(iter(self._slots))) if is_full else len(self._slots)
                self._weights[slot, : len(adapter.weights)].copy_(adapter.weights, non_blocking=True)
                self._tables[slot].copy_(adapter.table, non_blocking=True)
                self._slots[adapter] = slot
        return self._slots

    def add(self, out: Tensor, x: Tensor, site: int, tiles: Tensor) -> None:
        if not (width := self._shape.shrunk_widths.get(site)):
            return
        num_tiles = len(tiles) // (1 + LORA_TILE_TOKENS)
        inputs = x.shape[1]
        outputs = out.shape[1]
        splits = min(MAX_SPLITS, cdiv(inputs, SPLIT_INPUTS))
        shrunk = x.new_empty(num_tiles, splits, LORA_TILE_TOKENS, width, dtype=torch.float32)
        slots = tiles, self._weights, self._tables[:, site]
        sizes = {
            "SLOT_STEPS": self._shape.num_elements // STEP,
            "TABLE_STRIDE": self._tables.stride(0),
            "SPLITS": splits,
            "WIDTH": width,
        }
        kernels.shrink[num_tiles, splits, width // STEP](
            x, shrunk, *slots, X_STRIDE=x.stride(0), INPUTS=inputs, **sizes
        )
        grid = num_tiles, cdiv(outputs, kernels.TILE_COLUMNS.value)
        kernels.expand[grid](shrunk, out, *slots, OUT_STRIDE=out.stride(0), OUTPUTS=outputs, **sizes)

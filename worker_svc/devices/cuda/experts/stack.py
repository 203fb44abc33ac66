"""One matrix of every expert in a layer, and the tiles in which it is multiplied."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from worker_svc.devices.cuda.elementwise import activation_constants
from worker_svc.devices.cuda.experts.matmul_kernel import multiply_experts
from worker_svc.devices.cuda.experts.routing import Routing
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.quantized.packing import SPAN, Packed, PackedFormat, concatenate, pack, packed_format
from worker_svc.models.spec import Activation
from worker_svc.weights.matrix import Quantized, Weight

MIN_TILE_PAIRS = 16
MAX_TILE_PAIRS = 128
PROGRAMS_PER_PROCESSOR = 2


class Group(NamedTuple):
    """The experts of one format, which share a launch. Most stacks are a single group."""

    kind: PackedFormat | None  # None for floats.
    size: int
    members: Tensor | None  # Their indices, unless they are all the experts.
    weights: Packed


class Tile(NamedTuple):
    pairs: int
    outputs: int
    inputs: int  # Packed weights always take steps of two spans.
    num_warps: int
    num_stages: int


class Stack:
    def __init__(self, weights: Iterable[Weight], biases: Tensor | None, dtype: torch.dtype, gpu: Gpu) -> None:
        """Packs each expert as it is read. Only this one stack is ever held twice, while its experts are joined."""
        self._gpu = gpu
        device = gpu.device
        by_format: defaultdict[PackedFormat | None, dict[int, Packed]] = defaultdict(dict)
        orders: dict[int, Tensor] = {}
        for expert, weight in enumerate(weights):
            self._outputs, self._inputs = weight.shape
            if isinstance(weight, Quantized):
                by_format[packed_format(weight)][expert] = pack(weight, device)
                if weight.order is not None:
                    orders[expert] = weight.order
            else:
                by_format[None][expert] = Packed(weight.data.to(device, dtype).contiguous())

        self._groups = []
        for kind, parts in by_format.items():
            members = torch.tensor(list(parts), dtype=torch.int32, device=device) if len(by_format) > 1 else None
            self._groups.append(Group(kind, len(parts), members, concatenate(list(parts.values()))))
        self._orders = None
        if orders:
            rows = [orders.get(index, torch.arange(self._inputs)) for index in range(expert + 1)]
            self._orders = torch.stack(rows).to(device, torch.int32)
        self._biases = None if biases is None else biases.to(device, torch.float32).contiguous()

    def matmul(self, x: Tensor, routing: Routing, gated_by: tuple[Tensor, Activation] | None = None) -> Tensor:
        """[pairs, outputs], from a row of x for each token or for each pair.

        With `gated_by`, the products are the ups for those gates, and the result is their activation.
        """
        num_pairs = routing.chosen.numel()
        x = x.contiguous() if self._orders is None else routing.reorder(x.contiguous(), self._orders)
        out = x.new_empty(num_pairs, self._outputs)
        for group in self._groups:
            tile = self._tile(routing, is_packed=group.kind is not None)
            # Each expert that has a pair can end in a tile that is not full.
            most_tiles = (num_pairs + min(num_pairs, group.size) * (tile.pairs - 1)) // tile.pairs
            multiply_experts[(most_tiles * cdiv(self._outputs, tile.outputs),)](
                x,
                gated_by[0] if gated_by else None,
                out,
                routing.queues,
                routing.counts,
                len(routing.chosen),
                group.members,
                self._biases,
                *group.weights,
                MEMBERS=group.size,
                PADDED_MEMBERS=next_power_of_2(group.size),
                PAIRS_PER_ROW=num_pairs // len(x),
                OUTPUTS=self._outputs,
                INPUTS=self._inputs,
                TILE_PAIRS=tile.pairs,
                TILE_OUTPUTS=tile.outputs,
                TILE_INPUTS=tile.inputs,
                **(group.kind.constants if group.kind else {}),
                **(activation_constants(gated_by[1]) if gated_by else {}),
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
            )
        return out

    def _tile(self, routing: Routing, is_packed: bool) -> Tile:
        num_experts, num_rows = routing.queues.shape
        num_pairs = routing.chosen.numel()
        # Routing is uneven, so a tile has room for twice an expert's mean load.
        wanted = next_power_of_2(min(num_rows, cdiv(2 * num_pairs, num_experts)))
        pairs = min(MAX_TILE_PAIRS, max(MIN_TILE_PAIRS, wanted))
        if pairs < 64:
            # A decode waits for memory: it loads far ahead, and takes narrow tiles if the GPU would otherwise be idle.
            num_programs = min(num_pairs, num_experts) * cdiv(self._outputs, 64)
            outputs = 64 if num_programs >= PROGRAMS_PER_PROCESSOR * self._gpu.num_processors else 32
            if is_packed:
                return Tile(pairs, outputs, 2 * SPAN, num_warps=4, num_stages=3)
            return Tile(pairs, outputs, 128, num_warps=4, num_stages=4)
        # A prefill waits for arithmetic, so its tiles are as large as the shared memory allows.
        if not is_packed:
            return Tile(pairs, 128, 64, num_warps=pairs // 16, num_stages=3)
        if self._gpu.has_large_shared_memory:
            return Tile(pairs, 128, 2 * SPAN, num_warps=8, num_stages=2)
        return Tile(64, 64, 2 * SPAN, num_warps=4, num_stages=2)

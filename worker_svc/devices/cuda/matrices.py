"""Weights on the GPU: floats for cuBLAS, or packed in 4 or 8 bits."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.quantized import kernels
from worker_svc.devices.cuda.quantized.packing import SPAN, PackedFormat, concatenate, pack, packed_format
from worker_svc.weights.matrix import Quantized

# cuBLAS needs aligned rows for its fast kernels, and a vocabulary can be of any size.
OUTPUT_MULTIPLE = 16
# With more tokens, widening the whole matrix once for cuBLAS costs less than widening it for each tile of them.
MAX_PACKED_TOKENS = 128
# With longer steps, as Q5_K and Q6_K have, three stages of 64 tokens overflow the 99 KiB of capability 8.6 and 8.9.
MAX_STEP_BYTES = 272

# One matrix's product with x, which is contiguous and has its inputs in the order of the packed values.
Matmul = Callable[[Tensor], Tensor]


class Launch(NamedTuple):
    """How the Triton kernel's work is divided."""

    tile_outputs: int = 64
    max_tile_tokens: int = 64
    programs_per_processor: int = 2
    min_share_spans: int = 4  # The fewest inputs that a program sums.
    num_warps: int = 4
    num_stages: int = 3
    widens_in_16_bits: bool = False  # Only integers can be.


MEASURED_LAUNCH = Launch()


class MatrixKind(NamedTuple):
    """Packed matrices of one kind take the same kernels, and the same time."""

    outputs: int
    inputs: int
    format: PackedFormat
    has_row_scales: bool  # All the groups of a row have the same scale.


class FloatMatrix:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        parts = list(weights)
        self._outputs = sum(map(len, parts))
        self._weight = torch.cat([*parts, parts[0].new_zeros(-self._outputs % OUTPUT_MULTIPLE, parts[0].shape[1])])

    def rows(self, wanted: Tensor, dtype: torch.dtype) -> Tensor:
        return self._weight.index_select(0, wanted)

    def matmul(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight)[:, : self._outputs]


class PackedMatrix:
    def __init__(self, weights: Iterable[Quantized], gpu: Gpu) -> None:
        """The slabs are all of one format."""
        slabs = []
        for weight in weights:
            slabs.append(pack(weight, gpu.device))
        self.arrays = concatenate(slabs)
        outputs = len(self.arrays.values)
        inputs = weight.shape[1]
        self.kind = MatrixKind(outputs, inputs, packed_format(weight), has_row_scales=weight.group_size == inputs)
        # In place of the default, a kernel for batches of up to each number of tokens. The numbers ascend.
        self.chosen: dict[int, Matmul] = {}
        self.widest_batch = 0  # So far. An embedding's stays 0.
        self._format = {"INPUTS": inputs, **self.kind.format.constants}
        self._order = None if weight.order is None else weight.order.to(gpu.device)
        self._gpu = gpu

    def rows(self, wanted: Tensor, dtype: torch.dtype) -> Tensor:
        rows = self._unpack(wanted, len(wanted), dtype)
        return rows if self._order is None else torch.empty_like(rows).index_copy_(1, self._order, rows)

    def matmul(self, x: Tensor) -> Tensor:
        self.widest_batch = max(self.widest_batch, len(x))
        x = x.contiguous() if self._order is None else x.index_select(1, self._order)
        chosen = (matmul for most_tokens, matmul in self.chosen.items() if len(x) <= most_tokens)
        return next(chosen, self.multiply_by_default)(x)

    def multiply_by_default(self, x: Tensor) -> Tensor:
        return self.multiply_widened(x) if len(x) > MAX_PACKED_TOKENS else self.multiply_packed(x)

    def multiply_widened(self, x: Tensor) -> Tensor:
        return F.linear(x, self._unpack(None, self.kind.outputs, x.dtype))

    def multiply_packed(self, x: Tensor, launch: Launch = MEASURED_LAUNCH) -> Tensor:
        outputs = self.kind.outputs
        tile_tokens = min(launch.max_tile_tokens, max(16, next_power_of_2(len(x))))
        tiles = cdiv(len(x), tile_tokens), cdiv(outputs, launch.tile_outputs)
        # Split-K: when the tiles are too few to occupy the GPU, each program sums only a share of the inputs.
        wanted = launch.programs_per_processor * self._gpu.num_processors // (tiles[0] * tiles[1])
        shares = max(1, min(wanted, self.kind.inputs // (launch.min_share_spans * SPAN)))
        is_large = tile_tokens >= 64 and self.kind.format.step_bytes > MAX_STEP_BYTES
        num_stages = 2 if is_large and not self._gpu.has_large_shared_memory else launch.num_stages
        out = x.new_empty(len(x), outputs)
        partials = out if shares == 1 else x.new_empty(shares, *out.shape, dtype=torch.float32)
        kernels.multiply[(*tiles, shares)](
            x,
            partials,
            len(x),
            *self.arrays,
            TILE_TOKENS=tile_tokens,
            OUTPUTS=outputs,
            TILE_OUTPUTS=launch.tile_outputs,
            **self._format,
            IN_16_BITS=launch.widens_in_16_bits and self.kind.format.is_integer,
            num_warps=launch.num_warps,
            num_stages=num_stages,
        )
        if shares > 1:
            kernels.add_shares[(cdiv(out.numel(), 512),)](partials, out, out.numel(), SHARES=shares, TILE=512)
        return out

    def _unpack(self, wanted: Tensor | None, count: int, dtype: torch.dtype) -> Tensor:
        out = torch.empty(count, self.kind.inputs, dtype=dtype, device=self._gpu.device)
        grid = cdiv(count, 32), cdiv(self.kind.inputs, 2 * SPAN)
        kernels.unpack[grid](wanted, out, count, *self.arrays, TILE_OUTPUTS=32, **self._format)
        return out

"""The decoder's operations on cuBLAS and the Triton kernels. None reads a value on the host, so all can be captured."""

from collections.abc import Iterable
from math import e, log2
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from steeple.common.blocks import BLOCK_SIZE
from steeple.v1.scheduler_pb2 import WorkerLimits
from worker_svc.batch import Batch
from worker_svc.decoder import Shape
from worker_svc.devices.cuda import attention, elementwise
from worker_svc.devices.cuda.card import Card
from worker_svc.devices.cuda.inputs import Inputs
from worker_svc.devices.cuda.layout import Layout, Tiling

# tl.dot takes no side shorter than this.
MIN_DOT = 16
# cuBLAS needs aligned rows for its fast kernels, and a vocabulary can be of any size.
OUTPUT_MULTIPLE = 16
GATE_SPAN = 1024
DECODE_PROGRAMS_PER_PROCESSOR = 4
MERGED_AT_ONCE = 32


class Matrix(NamedTuple):
    weight: Tensor  # [outputs, inputs], filled up with rows of zeros
    bias: Tensor | None
    outputs: int


class CudaOps:
    """Activations and the cache have the weights' type; the residual is float32."""

    def __init__(
        self, shape: Shape, dtype: torch.dtype, card: Card, limits: WorkerLimits, max_tokens: int, vocab_size: int
    ) -> None:
        self._shape, self._dtype, self._device = shape, dtype, card.device
        self._rotation = shape.rotation.to(card.device)
        self._scale = shape.attention_scale * log2(e)
        self._group = shape.num_heads // shape.num_kv_heads
        self._padded_dim = max(MIN_DOT, next_power_of_2(shape.head_dim))
        self._heads = {
            "KV_HEADS": shape.num_kv_heads,
            "GROUP": self._group,
            "DIM": shape.head_dim,
            "PADDED_DIM": self._padded_dim,
        }
        # Wide heads get shorter tiles and less prefetching, to stay within registers and shared memory.
        wide = self._padded_dim > 128
        self._tile_height = max(64 if wide else 128, next_power_of_2(self._group))
        self._stages = 1 if wide else 3
        num_pieces = cdiv(DECODE_PROGRAMS_PER_PROCESSOR * card.num_processors, shape.num_kv_heads)
        self.inputs = Inputs(card, limits, max_tokens, Tiling(num_pieces, self._tile_height // self._group))
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []
        # What outlives a pass lies outside the graphs' memory, which any replay may overwrite.
        num_rows = max(limits.max_num_seqs, len(self.inputs.layouts[-1].wanted))
        self.fed_tokens = torch.zeros(num_rows, dtype=torch.int32, device=card.device)
        self.logits_buffer = torch.zeros(num_rows, vocab_size, dtype=torch.float32, device=card.device)

    def matrix(self, weights: Iterable[Tensor], bias: Tensor | None) -> Matrix:
        weights = [weight.to(self._device, self._dtype) for weight in weights]
        outputs = sum(map(len, weights))
        padding = -outputs % OUTPUT_MULTIPLE
        weight = torch.cat([*weights, weights[0].new_zeros(padding, weights[0].shape[1])])
        return Matrix(weight, None if bias is None else F.pad(self.vector(bias), (0, padding)), outputs)

    def vector(self, weight: Tensor) -> Tensor:
        return weight.data.to(self._device, self._dtype)

    def allocate_cache(self, num_blocks: int) -> None:
        shape = self._shape
        size = 2, shape.num_layers, num_blocks, shape.num_kv_heads, BLOCK_SIZE, shape.head_dim
        self.keys, self.values = map(list, torch.empty(size, dtype=self._dtype, device=self._device))

    def layout(self, batch: Batch) -> Layout[Tensor]:
        return self.inputs.upload(batch)

    def embed(self, table: Matrix, layout: Layout[Tensor]) -> Tensor:
        ids = layout.token_ids
        fed = self.fed_tokens.index_select(0, (~ids).clamp_(min=0))
        return table.weight.index_select(0, torch.where(ids < 0, fed, ids))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, matrix.weight, matrix.bias)[:, : matrix.outputs]

    def add_norm(self, residual: Tensor | None, x: Tensor, scale: float, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x.new_empty(x.shape, dtype=torch.float32) if residual is None else residual
        out, padded = x.new_empty(x.shape), next_power_of_2(x.shape[1])
        elementwise.add_norm[(len(x),)](
            x,
            total,
            weight,
            out,
            scale,
            self._shape.norm_eps,
            X_STRIDE=x.stride(0),
            WIDTH=x.shape[1],
            PADDED_WIDTH=padded,
            FIRST=residual is None,
            num_warps=min(16, max(1, padded // 512)),
        )
        return total, out

    def attention(
        self, layer: int, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None, layout: Layout[Tensor]
    ) -> Tensor:
        shape, cache = self._shape, (self.keys[layer], self.values[layer])
        # The result replaces the queries, so a padding token, which has no attention, still gets defined values.
        queries = qkv.new_empty(len(qkv), shape.num_heads * shape.head_dim)
        elementwise.rotate_and_store[len(qkv), shape.num_kv_heads](
            qkv,
            *head_norms or (None, None),
            self._rotation,
            layout.positions,
            layout.places,
            queries,
            *cache,
            shape.norm_eps,
            QKV_STRIDE=qkv.stride(0),
            PADDED_GROUP=next_power_of_2(self._group),
            **self._heads,
            num_warps=1,
        )
        self._attend_decodes(queries, cache, layout)
        if num_tiles := len(layout.tiles) // 4:
            attention.prefill[(num_tiles * shape.num_kv_heads,)](
                queries,
                *cache,
                layout.table,
                layout.tiles,
                self._scale,
                HEIGHT=self._tile_height,
                **self._heads,
                num_warps=8,
                num_stages=self._stages,
            )
        return queries

    def gate(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2
        out = x.new_empty(len(x), width)
        elementwise.gate[len(x), cdiv(width, GATE_SPAN)](x, out, X_STRIDE=x.stride(0), WIDTH=width, SPAN=GATE_SPAN)
        return out

    def logits(self, x: Tensor, head: Matrix, layout: Layout[Tensor]) -> Tensor:
        return self.logits_buffer[: len(layout.wanted)].copy_(self.linear(x.index_select(0, layout.wanted), head))

    def _attend_decodes(self, queries: Tensor, cache: tuple[Tensor, Tensor], layout: Layout[Tensor]) -> None:
        shape, num_pieces = self._shape, len(layout.pieces) // 4
        partials = queries.new_empty(num_pieces, shape.num_heads, shape.head_dim, dtype=torch.float32)
        log_weights = partials.new_empty(num_pieces, shape.num_heads)
        attention.decode[num_pieces, shape.num_kv_heads](
            queries,
            *cache,
            layout.table,
            layout.pieces,
            partials,
            log_weights,
            self._scale,
            HEIGHT=max(MIN_DOT, next_power_of_2(self._group)),
            **self._heads,
            num_stages=self._stages,
        )
        attention.merge[len(layout.piece_ranges) // 2, shape.num_heads](
            partials,
            log_weights,
            layout.piece_ranges,
            queries,
            HEADS=shape.num_heads,
            DIM=shape.head_dim,
            PADDED_DIM=self._padded_dim,
            AT_ONCE=MERGED_AT_ONCE,
        )

"""The decoder's operations in plain torch: the portable path, and the reference for every kernel."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE, blocks_for
from worker_svc.batch import Batch
from worker_svc.decoder import Shape

Matrix = tuple[Tensor, Tensor | None]
# A weight is widened this many elements at a time, so that the float32 copy stays in the processor's cache.
WIDEN_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Layout:
    batch: Batch
    num_decodes: int
    positions: Tensor
    places: Tensor


class TorchOps:
    """Weights keep their type; activations and the cache are float32."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.keys = self.values = torch.empty(0)

    def matrix(self, weights: list[Tensor], bias: Tensor | None) -> Matrix:
        return weights[0] if len(weights) == 1 else torch.cat(weights), bias

    def vector(self, weight: Tensor) -> Tensor:
        return weight.float()

    def allocate_cache(self, num_blocks: int) -> None:
        shape = self._shape
        size = shape.num_layers, num_blocks, BLOCK_SIZE, shape.num_kv_heads, shape.head_dim
        self.keys, self.values = torch.empty(size), torch.empty(size)

    def layout(self, batch: Batch) -> Layout:
        return Layout(batch, batch.split().num_decodes, *map(torch.from_numpy, batch.addresses()))

    def embed(self, table: Matrix, layout: Layout) -> Tensor:
        return table[0][torch.from_numpy(layout.batch.token_ids)].float()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        weight, bias = matrix
        parts = weight.split(max(1, WIDEN_ELEMENTS // weight.shape[1]))
        result = torch.cat([F.linear(x, part.float()) for part in parts], dim=1)
        return result if bias is None else result + bias

    def add_norm(self, residual: Tensor | None, x: Tensor, scale: float, weight: Tensor) -> tuple[Tensor, Tensor]:
        residual = x * scale if residual is None else residual.add_(x, alpha=scale)
        return residual, self._norm(residual, weight)

    def attention(self, layer: int, qkv: Tensor, head_norms: tuple[Tensor, Tensor] | None, layout: Layout) -> Tensor:
        shape, batch = self._shape, layout.batch
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        q, k, v = heads.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], dim=1)
        if head_norms:
            q, k = self._norm(q, head_norms[0]), self._norm(k, head_norms[1])
        turn = torch.view_as_complex(shape.rotation[layout.positions, None])
        q, k = (torch.view_as_real(torch.view_as_complex(t.unflatten(2, (-1, 2))) * turn).flatten(2) for t in (q, k))
        self.keys[layer].flatten(0, 1)[layout.places] = k
        self.values[layer].flatten(0, 1)[layout.places] = v

        result = torch.empty_like(q)
        for row, length in enumerate(batch.seq_lens.tolist()):
            tokens = slice(*batch.query_start[row : row + 2])
            blocks = torch.from_numpy(batch.block_table[row, : blocks_for(length)])
            # Cut to the length, since unwritten places may hold anything. [1, kv heads, length, head_dim]
            k, v = (c[layer, blocks].flatten(0, 1)[:length].transpose(0, 1)[None] for c in (self.keys, self.values))
            if row < layout.num_decodes:
                # A group's heads act as the queries of one head, so that its keys are read once.
                query, mask = q[tokens].view(1, shape.num_kv_heads, -1, shape.head_dim), None
            else:
                query, mask = q[tokens].transpose(0, 1)[None], torch.arange(length) <= layout.positions[tokens, None]
            out = F.scaled_dot_product_attention(query, k, v, mask, scale=shape.attention_scale, enable_gqa=True)
            result[tokens] = out.reshape(shape.num_heads, -1, shape.head_dim).transpose(0, 1)
        return result.flatten(1)

    def gate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=1)
        return F.silu(gate) * up

    def logits(self, x: Tensor, head: Matrix, layout: Layout) -> Tensor:
        x = x[torch.from_numpy(layout.batch.wants_logits)]
        return self.linear(x, head) if len(x) else x.new_empty(0, len(head[0]))

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self._shape.norm_eps)

"""The decoder's operations in plain torch: the portable path, and the reference for every kernel."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE, blocks_for
from worker_svc.adapters.lora import AnyFloats, LoraWeights
from worker_svc.devices.group import ALONE, Group
from worker_svc.devices.torch_recurrence import recur
from worker_svc.models.decoder.ops import AttentionWeights, ExpertWeights, Pair, RecurrentWeights, Site
from worker_svc.models.kv_cache import SCALE_BYTES, StateCache, head_bytes
from worker_svc.models.spec import Activation, Attention, Experts, ModelSpec, Recurrent
from worker_svc.step.batch import Batch
from worker_svc.weights.matrix import Quantized, Weight, as_floats, take_rows

# A weight is widened this many elements at a time, so that the float32 copy stays in the processor's cache.
WIDEN_ELEMENTS = 1 << 19
ACTIVATION_GROUP = 32
# 127 over anything smaller could overflow, so such a group counts as zeros.
TINY_ACTIVATION = 1e-36


class Matrix(NamedTuple):
    parts: list[Weight]  # Each has a few of the outputs.
    bias: Tensor | None


def round_activations(x: Tensor) -> Tensor:
    """What is left of them after they are rounded to int8, in groups that share a step."""
    groups = x.reshape(len(x), -1, ACTIVATION_GROUP)
    largest = groups.abs().amax(2, keepdim=True)
    # A number over a tensor would be computed with the tensor's reciprocal, and rounded twice.
    per_unit = torch.where(largest <= TINY_ACTIVATION, 0, largest.new_tensor(127) / largest)
    return ((groups * per_unit).round() * (largest / 127)).flatten(1)


def as_tensor(values: AnyFloats) -> Tensor:
    """An adapter's matrix, without a copy."""
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if values.dtype == np.uint16 else tensor


def allocate_layer(spec: Attention, num_blocks: int, dtype: torch.dtype) -> Pair[Tensor]:
    size = num_blocks, BLOCK_SIZE, spec.num_kv_heads, head_bytes(spec.head_dim, dtype) // dtype.itemsize
    return torch.empty(size, dtype=dtype), torch.empty(size, dtype=dtype)


def _to_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In int8, the bytes of a head's scale follow its elements."""
    if dtype != torch.int8:
        return x.to(dtype)
    scales = x.abs().amax(-1, keepdim=True) / 127
    return torch.cat([(x / scales).nan_to_num().round().to(dtype), scales.view(dtype)], dim=-1)


def _from_cache(x: Tensor) -> Tensor:
    if x.dtype != torch.int8:
        return x.float()
    return x[..., :-SCALE_BYTES] * x[..., -SCALE_BYTES:].contiguous().view(torch.float32)


def _attend(
    q: Tensor, positions: Tensor, spec: Attention, sinks: Tensor | None, cache: Pair[Tensor], blocks: Tensor
) -> Tensor:
    """One request's queries, [tokens, heads, head_dim], over its blocks."""
    end = int(positions[-1]) + 1
    window = spec.window or end
    first_block = max(0, int(positions[0]) + 1 - window) // BLOCK_SIZE
    seen = torch.arange(first_block * BLOCK_SIZE, end)
    own = blocks[first_block : blocks_for(end)]
    # Cut to the length, since unwritten places may hold anything. [1, kv heads, length, head_dim]
    k, v = (_from_cache(pages[own].flatten(0, 1)[: len(seen)]).transpose(0, 1)[None] for pages in cache)
    distances = positions[:, None] - seen
    mask = (distances >= 0) & (distances < window)
    if sinks is not None:
        # A sink is one more position, without a value. One more dimension, which only its key has, gives its score.
        q = torch.cat([q, (sinks / spec.scale).expand(len(q), -1)[..., None]], dim=2)
        k, v = (F.pad(part, (0, 1, 0, 1)) for part in (k, v))
        k[..., -1, -1] = 1
        mask = F.pad(mask, (0, 1), value=True)
    queries = q.transpose(0, 1)[None]
    if len(q) == 1:  # A group's heads act as the queries of one head, so that its keys are read once.
        queries = queries.view(1, spec.num_kv_heads, -1, q.shape[2])
    out = F.scaled_dot_product_attention(queries, k, v, mask, scale=spec.scale, enable_gqa=True)
    return out[..., : spec.head_dim].reshape(spec.num_heads, -1, spec.head_dim).transpose(0, 1)


class TorchOps:
    """Weights keep their type, and activations are float32. A quantized matrix multiplies rounded activations.

    The decoder's layout is the batch itself.
    """

    def __init__(self, spec: ModelSpec, group: Group = ALONE) -> None:
        self._spec = spec
        self._eps = spec.norm_eps
        self._group = group

    def matrix(self, weights: Iterable[Weight], bias: Tensor | None) -> Matrix:
        parts: list[Weight] = []
        for weight in weights:
            outputs, inputs = weight.shape
            height = max(1, WIDEN_ELEMENTS // inputs)
            parts += [take_rows(weight, slice(first, first + height)) for first in range(0, outputs, height)]
        return Matrix(parts, bias)

    def stack(self, weights: Iterable[Weight], biases: Tensor | None) -> list[Matrix]:
        return [self.matrix([each], None if biases is None else biases[index]) for index, each in enumerate(weights)]

    def vector(self, weight: Tensor) -> Tensor:
        return weight.float()

    def rotation(self, table: Tensor) -> Tensor:
        return torch.view_as_complex(table)

    def embed(self, table: Matrix, layout: Batch) -> Tensor:
        ids = torch.from_numpy(layout.token_ids)
        first = self._spec.own_vocabulary.start
        result = torch.zeros(len(ids), table.parts[0].shape[1])
        for part in table.parts:
            inside = (ids >= first) & (ids < first + part.shape[0])
            if inside.any():
                result[inside] = as_floats(take_rows(part, ids[inside] - first)).float()
            first += part.shape[0]
        return result

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(x)

    def add_images(self, x: Tensor, depth: int, layout: Batch) -> None:
        if layout.images and depth < layout.images.features.shape[1]:
            tokens, features = layout.images
            x.index_put_((torch.from_numpy(tokens),), features[:, depth].float(), accumulate=depth > 0)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not len(x):  # Widening the weights would be for nothing.
            return x.new_empty(0, sum(part.shape[0] for part in matrix.parts))
        # By the identity of an order, which all the parts of a source matrix share.
        rounded: dict[int, Tensor] = {}
        outputs = []
        for part in matrix.parts:
            if isinstance(part, Quantized):
                if id(part.order) not in rounded:
                    rounded[id(part.order)] = round_activations(x if part.order is None else x[:, part.order])
                outputs.append(F.linear(rounded[id(part.order)], replace(part, order=None).floats()))
            else:
                outputs.append(F.linear(x, part.float()))
        result = torch.cat(outputs, dim=1)
        return result if matrix.bias is None else result + matrix.bias

    def add_lora(self, out: Tensor, x: Tensor, site: Site, layout: Batch) -> None:
        for adapter, first, end in layout.adapter_runs(site.only_wanted):
            assert isinstance(adapter, LoraWeights)
            if lora := adapter.loras.get(site.number):
                shrunk = F.linear(x[first:end], as_tensor(lora.a).float())
                for first_rank, first_column, b, scale in lora.parts:
                    outputs, rank = b.shape
                    columns = out[first:end, first_column : first_column + outputs]
                    columns.addmm_(shrunk[:, first_rank : first_rank + rank], as_tensor(b).float().T, alpha=scale)

    def add_norm(
        self, residual: Tensor | None, x: Tensor, scale: float, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        residual = x * scale if residual is None else residual.add_(x, alpha=scale)
        return residual, residual if weight is None else self._norm(residual, weight)

    def norm(self, x: Tensor, weight: Tensor, first: int = 0, count: int = 1) -> None:
        runs = x[:, first : first + count * len(weight)].unflatten(1, (count, -1))
        runs.copy_(self._norm(runs, weight))

    def norm_across_ranks(self, x: Tensor, weight: Tensor, first: int, num_ranks: int) -> None:
        self._group.rms_norm(x[:, first : first + len(weight)], weight, self._eps, num_ranks)

    def attention(
        self, qkv: Tensor, spec: Attention, weights: AttentionWeights[Tensor], cache: Pair[Tensor], layout: Batch
    ) -> Tensor:
        positions, places = map(torch.from_numpy, layout.addresses(bool(spec.window)))
        cos_sin = weights.rotation[positions, None]
        if weights.axes is not None and layout.rope_positions is not None:
            by_pair = torch.from_numpy(layout.rope_positions)[:, weights.axes.long()]
            cos_sin = weights.rotation.gather(0, by_pair)[:, None]
        by_head = qkv.view(len(qkv), -1, spec.head_dim)
        q = self._rotate(by_head[:, : spec.num_heads], weights.q_norm, cos_sin)
        if spec.kv_source is None:
            k, v = by_head[:, spec.num_heads :].chunk(2, dim=1)
            for pages, new in zip(cache, (self._rotate(k, weights.k_norm, cos_sin), v), strict=True):
                pages.flatten(0, 1)[places] = _to_cache(new, pages.dtype)

        result = torch.empty_like(q)
        for row, blocks in enumerate(torch.from_numpy(layout.table(bool(spec.window)))):
            tokens = slice(*layout.query_start[row : row + 2])
            result[tokens] = _attend(q[tokens], positions[tokens], spec, weights.sinks, cache, blocks)
        return result.flatten(1)

    def recurrence(
        self, x: Tensor, spec: Recurrent, weights: RecurrentWeights[Tensor], cache: StateCache[Tensor], layout: Batch
    ) -> Tensor:
        return recur(x, spec, weights, cache, layout.scan(spec.conv_width, cache.sizes))

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def gate(self, x: Tensor, activation: Activation, ups: Tensor | None = None, first: int = 0) -> Tensor:
        gate, up = x.chunk(2, dim=1) if ups is None else (x, ups[:, first : first + x.shape[1]])
        slope, cubic, limit, up_offset = activation
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(gate * (slope + cubic * gate * gate)) * (up.clamp(-limit, limit) + up_offset)

    def experts(self, x: Tensor, scores: Tensor, spec: Experts, weights: ExpertWeights[Tensor, list[Matrix]]) -> Tensor:
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
        shares = scores.gather(1, chosen).softmax(1) if spec.renormalizes else scores.softmax(1).gather(1, chosen)
        if weights.scales is not None:
            shares *= weights.scales[chosen]
        result = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            gates, ups = (self.linear(x[tokens], stack[expert]) for stack in (weights.gate, weights.up))
            output = self.linear(self.gate(gates, spec.each.activation, ups), weights.down[expert])
            result[tokens] += output * shares[tokens, ranks, None]
        return result

    def wanted(self, x: Tensor, layout: Batch) -> Tensor:
        return x[torch.from_numpy(layout.wants_logits)]

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        return self._group.join_columns(self.linear(x, head))[:, : self._spec.vocab_size].contiguous()

    def divide(self, x: Tensor, divisor: float) -> Tensor:
        return x.div_(divisor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def _rotate(self, heads: Tensor, norm: Tensor | None, cos_sin: Tensor) -> Tensor:
        pairs = (heads if norm is None else self._norm(heads, norm)).unflatten(2, (-1, 2))
        return torch.view_as_real(torch.view_as_complex(pairs) * cos_sin).flatten(2)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self._eps)

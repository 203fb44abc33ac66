"""The transformer, written once over the few operations that a device supplies."""

from collections.abc import Callable
from functools import partial
from typing import Generic

import torch

from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.decoder.layers import PER_LAYER_SCALE, AttentionLayer, Layer, LayerReader, RecurrentLayer
from worker_svc.models.decoder.ops import Array, Layout, Matrix, Ops, Pair, Projection, Site, Stack
from worker_svc.models.kv_cache import KvCache, StateCache
from worker_svc.models.spec import SILU

# One layer's matmul, with what the batch's LoRA adapters add to it.
Project = Callable[[Array, Matrix, Projection], Array]


class Decoder(Generic[Array, Matrix, Stack, Layout]):
    def __init__(
        self, checkpoint: Checkpoint, ops: Ops[Array, Matrix, Stack, Layout], dtype: torch.dtype | None, max_len: int
    ) -> None:
        """Loads the weights, with `dtype` for those that are floats."""
        self.ops = ops
        self._spec = spec = checkpoint.spec
        names = checkpoint.names
        reader = LayerReader(spec, names, checkpoint.reader(dtype), ops, max_len)
        self._embedding = reader.matrix(names.embedding)
        self._head = self._embedding if checkpoint.is_tied else reader.matrix(names.head)
        self._final_norm = reader.norm(names.final_norm)
        self._per_layer = reader.per_layer_inputs() if spec.per_layer_mlp else None
        self._layers = [reader.layer(index) for index in range(len(spec.layers))]

    def forward(self, layout: Layout, cache: KvCache[Array]) -> Array:
        spec = self._spec
        logits = self.ops.logits(self.states(layout, cache, only_wanted=True), self._head)
        if spec.logits_divisor != 1:
            logits = self.ops.divide(logits, spec.logits_divisor)
        return self.ops.soft_cap(logits, spec.logits_cap) if spec.logits_cap else logits

    def states(self, layout: Layout, cache: KvCache[Array], only_wanted: bool = False) -> Array:
        """What the last norm gives for each token, or only for those that want logits."""
        ops = self.ops
        x = ops.all_reduce(ops.embed(self._embedding, layout))
        per_layer_inputs = self._per_layer_inputs(x, layout)
        pages = zip(cache.keys, cache.values, strict=True)
        states = iter(cache.states)
        residual = None
        scale = self._spec.embedding_scale  # Of x as it joins the residual: first the embedding, then each output.
        for index, layer in enumerate(self._layers):
            ops.add_images(x if residual is None else residual, index, layout)
            residual, x = ops.add_norm(residual, x, scale, layer.pre_norms[0])
            scale = self._spec.residual_scale
            project = partial(self._project, layout, index, False)
            if isinstance(layer.mixer, AttentionLayer):
                x = self._attend(x, layer.mixer, next(pages), layout, project)
            else:
                x = self._recur(x, layer.mixer, next(states), layout, project)
            if only_wanted and layer is self._layers[-1]:  # The others have left what later tokens need, and are done.
                x = ops.wanted(x, layout)
                residual = ops.wanted(residual, layout)
                per_layer_inputs = None if per_layer_inputs is None else ops.wanted(per_layer_inputs, layout)
                project = partial(self._project, layout, index, True)
            x = ops.all_reduce(project(x, layer.mixer.output, Projection.OUTPUT))
            if layer.post_norms:
                ops.norm(x, layer.post_norms[0])

            residual, x = ops.add_norm(residual, x, scale, layer.pre_norms[1])
            if layer.experts:
                x = self._mix_experts(x, residual, layer, project)
            else:
                x = ops.all_reduce(self._mlp(x, layer, project))
            if layer.post_norms:
                ops.norm(x, layer.post_norms[1])

            if per_layer_inputs is not None:
                residual, x = ops.add_norm(residual, x, scale, None)
                x = self._per_layer_mlp(x, per_layer_inputs, index)
            if layer.output_scale is not None:  # The whole stream joins an empty residual, at that scale.
                x = ops.add_norm(residual, x, scale, None)[0]
                residual = None
                scale = layer.output_scale
        return ops.add_norm(residual, x, scale, self._final_norm)[1]

    def _project(
        self, layout: Layout, index: int, only_wanted: bool, x: Array, matrix: Matrix, projection: Projection
    ) -> Array:
        out = self.ops.linear(x, matrix)
        self.ops.add_lora(out, x, Site(index, projection, only_wanted), layout)
        return out

    def _attend(
        self,
        x: Array,
        layer: AttentionLayer[Array, Matrix],
        cache: Pair[Array],
        layout: Layout,
        project: Project[Array, Matrix],
    ) -> Array:
        ops = self.ops
        spec = layer.spec
        qkv = project(x, layer.qkv, Projection.INPUTS)
        if layer.wide_norms:
            for weight, first in zip(layer.wide_norms, (0, spec.num_heads * spec.head_dim), strict=True):
                self._wide_norm(qkv, weight, first, self._spec.shard.size)
        if layer.v_norm is not None:
            ops.norm(qkv, layer.v_norm, (spec.num_heads + spec.num_kv_heads) * spec.head_dim, spec.num_kv_heads)
        out = ops.attention(qkv, spec, layer.weights, cache, layout)
        return out if layer.gate is None else ops.sigmoid_gate(out, project(x, layer.gate, Projection.GATE))

    def _recur(
        self,
        x: Array,
        layer: RecurrentLayer[Array, Matrix],
        cache: StateCache[Array],
        layout: Layout,
        project: Project[Array, Matrix],
    ) -> Array:
        ops = self.ops
        spec = layer.spec
        out = ops.recurrence(project(x, layer.inputs, Projection.INPUTS), spec, layer.weights, cache, layout)
        if spec.is_delta:
            ops.norm(out, layer.norms[0], count=spec.num_heads)
            return ops.gate(project(x, layer.gate, Projection.GATE), SILU, out)
        out = ops.gate(project(x, layer.gate, Projection.GATE), SILU, out)
        for group, weight in enumerate(layer.norms):
            self._wide_norm(out, weight, group * spec.value_width // spec.num_key_heads, spec.ranks_per_key_head)
        return out

    def _wide_norm(self, x: Array, weight: Array, first: int, num_ranks: int) -> None:
        """One that spans several heads, which may lie on several ranks."""
        if num_ranks == 1:
            self.ops.norm(x, weight, first)
        else:
            self.ops.norm_across_ranks(x, weight, first, num_ranks)

    def _mlp(self, x: Array, layer: Layer[Array, Matrix, Stack], project: Project[Array, Matrix]) -> Array:
        assert layer.mlp and layer.spec.dense_mlp
        gate_up, down = layer.mlp
        gated = self.ops.gate(project(x, gate_up, Projection.GATE_UP), layer.spec.dense_mlp.activation)
        return project(gated, down, Projection.DOWN)

    def _mix_experts(
        self, x: Array, residual: Array, layer: Layer[Array, Matrix, Stack], project: Project[Array, Matrix]
    ) -> Array:
        assert layer.experts
        ops = self.ops
        experts = layer.experts
        norms = experts.own_norms
        for_router = for_experts = x
        if norms:
            for_router = ops.add_norm(None, residual, 1.0, norms.router)[1]
            for_experts = ops.add_norm(None, residual, 1.0, norms.experts_input)[1]
        routed = ops.experts(for_experts, ops.linear(for_router, experts.router), experts.spec, experts.weights)
        if not layer.mlp:
            return ops.all_reduce(routed)
        shared = self._mlp(x, layer, project)
        if experts.shared_gate is not None:
            shared = ops.sigmoid_gate(shared, ops.linear(x, experts.shared_gate))
        if not norms:
            return ops.all_reduce(ops.add_norm(routed, shared, 1.0, None)[1])
        routed = ops.all_reduce(routed)
        shared = ops.all_reduce(shared)
        ops.norm(routed, norms.experts_output)
        ops.norm(shared, norms.shared_output)
        return ops.add_norm(routed, shared, 1.0, None)[1]

    def _per_layer_inputs(self, embedded: Array, layout: Layout) -> Array | None:
        """[tokens, layers x width]: the token's own embedding for each layer, plus a projection of its usual one."""
        ops = self.ops
        spec = self._spec
        weights = self._per_layer
        if not (weights and spec.per_layer_mlp):
            return None
        scale = spec.embedding_scale * spec.hidden_size**-0.5
        projected = ops.add_norm(None, ops.linear(embedded, weights.projection), scale, None)[1]
        ops.norm(projected, weights.norm, count=len(spec.layers))
        own = ops.all_reduce(ops.embed(weights.first, layout))
        return ops.add_norm(projected, own, spec.per_layer_mlp.width**0.5 * PER_LAYER_SCALE, None)[1]

    def _per_layer_mlp(self, x: Array, inputs: Array, index: int) -> Array:
        ops = self.ops
        spec = self._spec.per_layer_mlp
        weights = self._layers[index].per_layer
        assert spec and weights
        x = ops.gate(ops.linear(x, weights.first), spec.activation, inputs, first=index * spec.width)
        x = ops.linear(x, weights.projection)
        ops.norm(x, weights.norm)
        return x

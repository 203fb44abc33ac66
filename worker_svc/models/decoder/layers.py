"""The decoder's weights as a device holds them, and how they are read. All are plain data, for the start cache."""

from dataclasses import dataclass
from typing import Any, Generic

import torch

from worker_svc.models.decoder.ops import (
    Array,
    AttentionWeights,
    ExpertWeights,
    Matrix,
    Ops,
    Pair,
    RecurrentWeights,
    Stack,
)
from worker_svc.models.names import Names
from worker_svc.models.spec import Attention, Experts, LayerSpec, ModelSpec, Recurrent
from worker_svc.weights.reader import WeightReader

# A per-layer input is the sum of two parts, times this.
PER_LAYER_SCALE = 0.5**0.5


@dataclass(frozen=True, slots=True)
class AttentionLayer(Generic[Array, Matrix]):
    spec: Attention
    qkv: Matrix
    wide_norms: Pair[Array] | None  # The norms of Q and K, where qk_norm is "across_heads".
    v_norm: Array | None
    weights: AttentionWeights[Array]
    gate: Matrix | None
    output: Matrix


@dataclass(frozen=True, slots=True)
class RecurrentLayer(Generic[Array, Matrix]):
    spec: Recurrent
    inputs: Matrix
    weights: RecurrentWeights[Array]
    norms: list[Array]  # The delta net's one for every head, or one for each of Mamba's groups.
    gate: Matrix
    output: Matrix


@dataclass(frozen=True, slots=True)
class OwnNorms(Generic[Array]):
    router: Array
    experts_input: Array
    experts_output: Array
    shared_output: Array


@dataclass(frozen=True, slots=True)
class ExpertsLayer(Generic[Array, Matrix, Stack]):
    spec: Experts
    router: Matrix
    weights: ExpertWeights[Array, Stack]
    own_norms: OwnNorms[Array] | None
    shared_gate: Matrix | None


@dataclass(frozen=True, slots=True)
class PerLayerWeights(Generic[Array, Matrix]):
    """Those that make all layers' inputs, or those with which one layer takes in its own."""

    first: Matrix  # The embedding; or the gate.
    projection: Matrix
    norm: Array


@dataclass(frozen=True, slots=True)
class Layer(Generic[Array, Matrix, Stack]):
    spec: LayerSpec
    pre_norms: Pair[Array] | Pair[None]  # The weights of the norms before the mixer and before the MLP.
    post_norms: Pair[Array] | None
    mixer: AttentionLayer[Array, Matrix] | RecurrentLayer[Array, Matrix]
    mlp: Pair[Matrix] | None  # gate_up and down, of the MLP that every token passes through.
    experts: ExpertsLayer[Array, Matrix, Stack] | None
    per_layer: PerLayerWeights[Array, Matrix] | None
    output_scale: float | None


class LayerReader(Generic[Array, Matrix, Stack]):
    def __init__(
        self, spec: ModelSpec, names: Names, reader: WeightReader, ops: Ops[Array, Matrix, Stack, Any], max_len: int
    ) -> None:
        self._spec = spec
        self._names = names
        self._reader = reader
        self._ops = ops
        ropes = {attention.rope for attention in spec.attentions}
        self._rotations = {rope: ops.rotation(rope.table(max_len)) for rope in ropes}

    def matrix(self, *modules: str) -> Matrix:
        return self._ops.matrix(*self._reader.matrix(*modules))

    def norm(self, module: str, head_order: list[int] | None = None, factor: float = 1.0) -> Array:
        weight = self._reader.vector(f"{module}.weight", head_order).float()
        return self._ops.vector((weight + self._names.norm_offset) * factor)

    def per_layer_inputs(self) -> PerLayerWeights[Array, Matrix]:
        embedding, projection, norm = self._names.per_layer_inputs
        return PerLayerWeights(self.matrix(embedding), self.matrix(projection), self.norm(norm, factor=PER_LAYER_SCALE))

    def layer(self, index: int) -> Layer[Array, Matrix, Stack]:
        spec = self._spec.layers[index]
        names = self._names.of_layer(index)
        mixer = spec.mixer
        mlp = per_layer = output_scale = None
        if spec.dense_mlp:
            mlp = self.matrix(*names.gate_up), self.matrix(names.down)
        if self._spec.per_layer_mlp:
            gate, projection, norm = names.per_layer_mlp
            per_layer = PerLayerWeights(self.matrix(gate), self.matrix(projection), self.norm(norm))
        if spec.has_output_scale:
            output_scale = self._reader.vector(f"{names.output_scale}.weight").item()
        return Layer(
            spec,
            self._norms(names.pre_norms) if spec.pre_norms else (None, None),
            self._norms(names.post_norms) if spec.post_norms else None,
            self._attention(mixer, names) if isinstance(mixer, Attention) else self._recurrent(mixer, names),
            mlp,
            self._experts(spec.mlp, names) if isinstance(spec.mlp, Experts) else None,
            per_layer,
            output_scale,
        )

    def _attention(self, spec: Attention, names: Names) -> AttentionLayer[Array, Matrix]:
        order = spec.rope.paired_order() if names.rotates_halves else None
        has_keys = spec.kv_source is None
        per_head = spec.qk_norm == "per_head"
        weights = AttentionWeights(
            self._rotations[spec.rope],
            self.norm(names.qk_norms[0], order) if per_head else None,
            self.norm(names.qk_norms[1], order) if per_head and has_keys else None,
            self._vector(names.sinks) if spec.has_sinks else None,
            self._ops.vector(torch.tensor(spec.rope.axes())) if spec.rope.sections else None,
        )
        return AttentionLayer(
            spec,
            self._ops.matrix(*self._reader.matrix(*names.attention_inputs(spec), head_orders=(order, order))),
            self._norms(names.qk_norms, order) if spec.qk_norm == "across_heads" else None,
            self._ops.vector(torch.ones(spec.head_dim)) if spec.v_norm and has_keys else None,
            weights,
            self.matrix(names.output_gate) if spec.has_gate else None,
            self.matrix(names.output),
        )

    def _recurrent(self, spec: Recurrent, names: Names) -> RecurrentLayer[Array, Matrix]:
        own = names.recurrent
        vector = self._ops.vector
        read = self._reader.exact
        heads = torch.arange(spec.num_heads)
        group_size = spec.num_heads // spec.num_key_heads
        rates = read(f"{own.rates}.weight")
        if names.has_log_rates:  # Through float64, since the last bit of a float32 power depends on the processor.
            rates = -rates.double().exp().float()
        weights = RecurrentWeights(
            conv=vector(read(f"{own.conv}.weight").T.contiguous()),
            conv_bias=vector(read(f"{own.conv}.bias") if spec.conv_bias else torch.zeros(spec.num_channels)),
            rates=vector(rates),
            dt_bias=vector(read(f"{own.dt_bias}.weight")),
            key_head_of=vector(heads % spec.num_key_heads if names.cycles_key_heads else heads // group_size),
            skips=None if spec.is_delta else vector(read(f"{own.skips}.weight")),
        )
        norms = read(f"{own.norm}.weight").chunk(1 if spec.is_delta else spec.num_key_heads)
        return RecurrentLayer(
            spec,
            self.matrix(*own.inputs(spec)),
            weights,
            list(map(vector, norms)),
            self.matrix(own.gate),
            self.matrix(own.output),
        )

    def _experts(self, spec: Experts, names: Names) -> ExpertsLayer[Array, Matrix, Stack]:
        gate, up, down = (self._ops.stack(*self._reader.stack(module, spec.count)) for module in names.expert)
        scales = own_norms = None
        if spec.own_norms:
            scales = self._vector(names.expert_scales)
            router_norm = self.norm(names.router_norm, factor=self._spec.hidden_size**-0.5)
            own_norms = OwnNorms(router_norm, *map(self.norm, names.expert_norms))
        weights = ExpertWeights(gate, up, down, scales)
        shared_gate = self.matrix(names.shared_gate) if spec.gates_shared else None
        return ExpertsLayer(spec, self.matrix(names.router), weights, own_norms, shared_gate)

    def _norms(self, modules: tuple[str, str], head_order: list[int] | None = None) -> Pair[Array]:
        return self.norm(modules[0], head_order), self.norm(modules[1], head_order)

    def _vector(self, module: str) -> Array:
        return self._ops.vector(self._reader.vector(f"{module}.weight"))

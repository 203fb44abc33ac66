"""Which rows or columns of each tensor a rank reads. Every rank has the whole of a tensor that is not named here."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from worker_svc.models.names import Names, RecurrentNames
from worker_svc.models.sharding import Heads, own_columns, own_heads
from worker_svc.models.spec import Attention, Experts, LayerSpec, Mlp, ModelSpec, Recurrent, Shard
from worker_svc.weights.stored import Stored, select_columns, select_rows


class Cut(NamedTuple):
    kept: Tensor
    is_row_parallel: bool = False  # It then keeps those of the module's inputs, and otherwise of its outputs.


NamedCuts = Iterator[tuple[str, Cut]]


def shard_tensors(tensors: dict[str, Stored], spec: ModelSpec, names: Names, shard: Shard) -> dict[str, Stored]:
    """The spec is the whole model's."""
    own = dict(tensors)
    for module, (kept, is_row_parallel) in _model_cuts(spec, names, shard):
        weight = f"{module}.weight"
        bias = f"{module}.bias"
        if not is_row_parallel:
            own |= {name: select_rows(tensors[name], kept) for name in (weight, bias) if name in tensors}
            continue
        own[weight] = select_columns(tensors[weight], kept, weight)
        if shard.rank:  # The ranks' sum must have the bias once.
            own.pop(bias, None)
    return own


def layer_cuts(layer: LayerSpec, names: Names, shard: Shard) -> NamedCuts:
    """By module, apart from the routed experts'."""
    mixer = layer.mixer
    if isinstance(mixer, Attention):
        yield from _attention_cuts(mixer, names, own_heads(mixer, shard))
    else:
        yield from _recurrent_cuts(mixer, names.recurrent, own_heads(mixer, shard, names.cycles_key_heads))
    if layer.dense_mlp:
        yield from _mlp_cuts(layer.dense_mlp, names.gate_up, names.down, shard)


def _model_cuts(spec: ModelSpec, names: Names, shard: Shard) -> NamedCuts:
    vocabulary = shard.vocabulary(spec.vocab_size)
    tokens = torch.arange(vocabulary.start, vocabulary.stop).clamp(max=spec.vocab_size - 1)
    for module in names.embedding, names.head, names.per_layer_inputs[0]:
        yield module, Cut(tokens)
    for index, layer in enumerate(spec.layers):
        own = names.of_layer(index)
        yield from layer_cuts(layer, own, shard)
        if isinstance(layer.mlp, Experts):
            for pattern, cut in _mlp_cuts(layer.mlp.each, own.expert[:2], own.expert[2], shard):
                yield from ((pattern.format(expert), cut) for expert in range(layer.mlp.count))


def _attention_cuts(spec: Attention, names: Names, own: Heads) -> NamedCuts:
    queries, keys = (Cut(_elements(heads, spec.head_dim)) for heads in own)
    yield from zip(names.qkv, (queries, keys, keys), strict=True)
    if spec.qk_norm == "across_heads":
        yield from zip(names.qk_norms, (queries, keys), strict=True)
    yield names.sinks, Cut(own.heads)
    yield names.output_gate, queries
    yield names.output, Cut(queries.kept, is_row_parallel=True)


def _recurrent_cuts(spec: Recurrent, names: RecurrentNames, own: Heads) -> NamedCuts:
    keys = _elements(own.key_heads, spec.key_dim)
    values = _elements(own.heads, spec.value_dim)
    qkv = keys, keys, values
    yield from zip(names.qkv, map(Cut, qkv), strict=True)
    channels = torch.cat([start + kept for start, kept in zip(spec.qkv_starts, qkv, strict=True)])
    yield names.conv, Cut(channels.sort().values)
    for module in names.dt, names.beta, names.rates, names.dt_bias, names.skips:
        yield module, Cut(own.heads)
    if not spec.is_delta:  # The delta net's heads share one norm's weight.
        yield names.norm, Cut(values)
    yield names.gate, Cut(values)
    yield names.output, Cut(values, is_row_parallel=True)


def _mlp_cuts(spec: Mlp, gate_up: tuple[str, ...], down: str, shard: Shard) -> NamedCuts:
    own = own_columns(spec, shard)
    columns = torch.arange(own.start, own.stop)
    is_one_matrix = len(gate_up) == 1
    for module in gate_up:
        yield module, Cut(torch.cat([columns, spec.width + columns]) if is_one_matrix else columns)
    yield down, Cut(columns, is_row_parallel=True)


def _elements(heads: Tensor, dim: int) -> Tensor:
    return (heads[:, None] * dim + torch.arange(dim)).flatten()

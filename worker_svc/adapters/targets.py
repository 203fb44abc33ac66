"""Which of transformers' modules an adapter may change in a model, and where the decoder has their rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.checkpoint.shapes import attention_shapes, expected_shapes
from worker_svc.models.decoder.ops import Projection, Site
from worker_svc.models.names import Names
from worker_svc.models.spec import Attention, LayerSpec, ModelSpec, Recurrent
from worker_svc.step.batch import Ints
from worker_svc.weights.fused import Fused

# A matmul's modules, side by side. Each comes with the order in which the decoder takes the rows of a head.
Modules = list[tuple[str, list[int] | None]]


class Placement(NamedTuple):
    """Those rows of a module are the outputs of that site, from `first_column` on."""

    site: int
    first_column: int
    rows: Ints


class Target(NamedTuple):
    outputs: int
    inputs: int
    placements: tuple[Placement, ...]  # Empty for a module that the model has and never uses.


def lora_targets(checkpoint: Checkpoint) -> dict[str, Target]:
    """By transformers' names, whatever the base's files call them."""
    family = checkpoint.family
    # Such a GGUF file has the heads of its recurrent layers in another order than the adapter has.
    with_recurrent = not checkpoint.names.cycles_key_heads
    targets: dict[str, Target] = {}
    for names in (*(family.gguf.other_sources if checkpoint.gguf else ()), family.names):
        targets |= _model_targets(checkpoint.spec, names, with_recurrent)
    return targets


def _model_targets(spec: ModelSpec, names: Names, with_recurrent: bool) -> dict[str, Target]:
    shapes = expected_shapes(spec, names)
    targets: dict[str, Target] = {}
    for index, layer in enumerate(spec.layers):
        own = names.of_layer(index)
        mixer = layer.mixer
        if isinstance(mixer, Attention) and mixer.kv_source is not None:
            unused = dict(attention_shapes(replace(mixer, kv_source=None), own, spec.hidden_size))
            for module in own.qkv[1:]:
                if shape := unused.get(f"{module}.weight"):
                    targets[module] = Target(shape[0], shape[1], ())
        for projection, modules in matmuls(layer, own, with_recurrent):
            first_column = 0
            for module, head_order in modules:
                outputs, inputs = shapes[f"{module}.weight"]
                rows = np.arange(outputs)
                if head_order:
                    rows = rows.reshape(-1, len(head_order))[:, head_order].ravel()
                earlier = targets[module].placements if module in targets else ()  # V may come from K's matrix.
                placement = Placement(Site(index, projection).number, first_column, rows)
                targets[module] = Target(outputs, inputs, (*earlier, placement))
                first_column += outputs
        num_heads = mixer.num_heads if isinstance(mixer, Attention) else mixer.num_key_heads
        for fused in own.fused:
            if all(part in targets for part in fused.parts):
                targets[fused.name] = _fuse(fused, [targets[part] for part in fused.parts], num_heads)
    return targets


def matmuls(layer: LayerSpec, names: Names, with_recurrent: bool) -> Iterator[tuple[Projection, Modules]]:
    mixer = layer.mixer
    if isinstance(mixer, Attention):
        # A GGUF file's permuted Q and K end up in the same order.
        order = mixer.rope.paired_order()
        yield Projection.INPUTS, list(zip(names.attention_inputs(mixer), (order, order, None), strict=False))
        yield Projection.OUTPUT, [(names.output, None)]
        if mixer.has_gate:
            yield Projection.GATE, [(names.output_gate, None)]
    if isinstance(mixer, Recurrent) and with_recurrent:
        yield Projection.INPUTS, [(module, None) for module in names.recurrent.inputs(mixer)]
        yield Projection.GATE, [(names.recurrent.gate, None)]
        yield Projection.OUTPUT, [(names.recurrent.output, None)]
    if layer.dense_mlp:
        yield Projection.GATE_UP, [(module, None) for module in names.gate_up]
        yield Projection.DOWN, [(names.down, None)]


def _fuse(fused: Fused, parts: list[Target], num_heads: int) -> Target:
    runs = num_heads if fused.by_head else 1
    ends = np.cumsum([part.outputs for part in parts])
    rows_by_part = np.split(np.arange(ends[-1]).reshape(runs, -1), ends[:-1] // runs, axis=1)
    placements = [
        placement._replace(rows=rows.ravel()[placement.rows])
        for part, rows in zip(parts, rows_by_part, strict=True)
        for placement in part.placements
    ]
    return Target(int(ends[-1]), parts[0].inputs, tuple(placements))

"""The decoder's operations on the tuned kernels. They compute nothing: they record a program that each step replays."""

from collections.abc import Iterable
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE, round_up
from worker_svc.devices.cpu import attention, kernels, lora, recurrence
from worker_svc.devices.cpu.collectives import Collectives
from worker_svc.devices.cpu.experts import Routing, Stack
from worker_svc.devices.cpu.lora.kernel import EXPAND, SHRINK, lora_matmul
from worker_svc.devices.cpu.matmul import PANEL, Floats
from worker_svc.devices.cpu.matrices import STORAGE, FloatSegment, Matrix, PackedSegment
from worker_svc.devices.cpu.memory import Arena, pages, return_free_memory
from worker_svc.devices.cpu.program import Buffer, Program, Variable
from worker_svc.devices.cpu.quantized.instructions import usable_instructions
from worker_svc.models.decoder.ops import AttentionWeights, ExpertWeights, Pair, RecurrentWeights, Site
from worker_svc.models.kv_cache import KvCache, StateCache
from worker_svc.models.rope import Rope
from worker_svc.models.spec import Activation, Attention, Experts, Geometry, ModelSpec, Recurrent
from worker_svc.step.batch import Batch, Ints
from worker_svc.step.states import Scan
from worker_svc.weights.matrix import Weight


class Step(NamedTuple):
    """What a replay is given."""

    batch: Batch
    positions: Ints
    wanted: Ints  # The tokens that get logits.
    work: dict[Geometry, attention.Work]
    scan: Scan | None  # In a model with recurrent layers.


Activations = Buffer[Step]
_NUM_TOKENS = attrgetter("batch.num_tokens")
_NUM_WANTED = attrgetter("wanted.size")
_POSITIONS = Variable[Step](np.int64, 1, attrgetter("positions"))
_WANTED = Variable[Step](np.int64, 1, attrgetter("wanted"))
_TAPS = Variable[Step](np.int64, 2, attrgetter("scan.taps"))
_SCAN_ROWS = Variable[Step](np.int64, 2, attrgetter("scan.rows"))
_SAVES = Variable[Step](np.int64, 2, attrgetter("scan.saves"))
_MOVES = Variable[Step](np.int64, 2, attrgetter("scan.moves"))
_NO_WEIGHT = np.empty(0, np.float32)
_NO_TOKENS = np.empty(0, np.int64)
_IMAGE_TOKENS = Variable[Step](np.int64, 1, lambda step: step.batch.images.tokens if step.batch.images else _NO_TOKENS)
_EACH_TOKEN = Variable[Step](np.int64, 1, lambda step: np.arange(step.batch.num_tokens))
_LORA_TILES = Variable[Step](np.int64, 2, lambda step: lora.plan_tiles(step.batch, only_wanted=False))
_WANTED_LORA_TILES = Variable[Step](np.int64, 2, lambda step: lora.plan_tiles(step.batch, only_wanted=True))
_SHRUNK = Variable[Step](np.float32, 2, lambda step: np.empty(lora.shrunk_shape(step.batch), np.float32), True)


def _count_steps(step: Step) -> int:
    return len(_TAPS.make(step))


def _look_up(table: FloatSegment | PackedSegment, vocabulary: range, step: Step) -> Floats:
    rows = step.batch.token_ids - vocabulary.start
    is_own = (rows >= 0) & (rows < len(vocabulary))
    found = table.rows(rows * is_own)
    found[~is_own] = 0
    return found


def _image_features(depth: int, width: int, step: Step) -> Floats:
    images = step.batch.images
    if not images:
        return _NO_WEIGHT.reshape(0, depth, width)
    # The kernel checks no bounds, so another shape must fail here.
    return images.features.float().contiguous().numpy().reshape(len(images.tokens), depth, width)


def _rotation_of_each_token(table: Floats, axes: Ints, step: Step) -> Floats:
    """For M-RoPE, where the pairs of a head are rotated by different rows of the table."""
    if step.batch.rope_positions is None:
        return table[step.positions]
    pairs = table.view(np.complex64)[step.batch.rope_positions[:, axes], np.arange(len(axes))]
    return np.ascontiguousarray(pairs).view(np.float32)


class _AttentionInputs(NamedTuple):
    places: Variable[Step]
    table: Variable[Step]
    splits: Variable[Step]
    merges: Variable[Step]
    partials: Variable[Step]


@cache
def _attention_inputs(geometry: Geometry) -> _AttentionInputs:
    has_window = bool(geometry.window)
    return _AttentionInputs(
        Variable(np.int64, 1, lambda step: step.batch.addresses(has_window)[1]),
        Variable(np.int64, 2, lambda step: np.ascontiguousarray(step.batch.table(has_window))),
        Variable(np.int64, 2, lambda step: step.work[geometry].splits),
        Variable(np.int64, 2, lambda step: step.work[geometry].merges),
        Variable(np.float32, 3, lambda step: step.work[geometry].partials),
    )


def allocate_pages(spec: Attention, num_blocks: int, dtype: torch.dtype) -> Pair[Any]:
    return_free_memory()
    storage = STORAGE[dtype]
    key_page = attention.page_shape(spec.head_dim, BLOCK_SIZE, storage)
    value_page = attention.page_shape(BLOCK_SIZE, round_up(spec.head_dim, PANEL), storage)
    keys, values = (pages((num_blocks, spec.num_kv_heads, *page), storage) for page in (key_page, value_page))
    return keys, values


class TunedOps:
    """The decoder's layout is the program that they record into."""

    def __init__(
        self,
        spec: ModelSpec,
        image_depth: int = 0,
        serves_adapters: bool = False,
        collectives: Collectives | None = None,
    ) -> None:
        self._spec = spec
        self._collectives = collectives
        self._serves_adapters = serves_adapters
        self._eps = float(spec.norm_eps)
        self._arena = Arena()
        self._image_depth = image_depth
        self._image_features = Variable[Step](np.float32, 3, partial(_image_features, image_depth, spec.hidden_size))
        self._token_rotations: dict[Rope, Variable[Step]] = {}

    def matrix(self, weights: Iterable[Weight], bias: Tensor | None) -> Matrix:
        return Matrix.pack(weights, None if bias is None else self.vector(bias), self._arena, usable_instructions()[0])

    def stack(self, weights: Iterable[Weight], biases: Tensor | None) -> Stack:
        return Stack(self.matrix(weights, None).segments, None if biases is None else self.vector(biases))

    def vector(self, weight: Tensor) -> Floats:
        return weight.detach().float().contiguous().numpy()

    def rotation(self, table: Tensor) -> Floats:
        return self.vector(table.flatten(1))

    def embed(self, table: Matrix, layout: Program[Step]) -> Activations:
        (segment,) = table.segments
        return layout.input(_NUM_TOKENS, segment.inputs, partial(_look_up, segment, self._spec.own_vocabulary))

    def all_reduce(self, x: Activations) -> Activations:
        return self._collectives.all_reduce(x) if self._collectives else x

    def add_images(self, x: Activations, depth: int, layout: Program[Step]) -> None:
        if depth < self._image_depth:
            layout.add(kernels.add_images, x, _IMAGE_TOKENS, self._image_features, depth)

    def linear(self, x: Activations, matrix: Matrix) -> Activations:
        return matrix.multiply(x)

    def add_lora(self, out: Activations, x: Activations, site: Site, layout: Program[Step]) -> None:
        if self._serves_adapters:
            tiles = _WANTED_LORA_TILES if site.only_wanted else _LORA_TILES
            layout.add(lora_matmul, x, _SHRUNK, tiles, site.number, SHRINK)
            layout.add(lora_matmul, _SHRUNK, out, tiles, site.number, EXPAND)

    def add_norm(
        self, residual: Activations | None, x: Activations, scale: float, weight: Floats | None
    ) -> Pair[Activations]:
        total = residual or x.new(x.width)
        out = total if weight is None else x.new(x.width)
        gain = _NO_WEIGHT if weight is None else weight
        x.program.add(kernels.add_norm, total, int(residual is None), x, float(scale), gain, self._eps, out)
        return total, out

    def norm(self, x: Activations, weight: Floats, first: int = 0, count: int = 1) -> None:
        x.program.add(kernels.norm_columns, x, first, count, weight, self._eps)

    def norm_across_ranks(self, x: Activations, weight: Floats, first: int, num_ranks: int) -> None:
        assert self._collectives
        self._collectives.rms_norm(x, weight, first, self._eps, num_ranks)

    def attention(
        self,
        qkv: Activations,
        spec: Attention,
        weights: AttentionWeights[Floats],
        cache: Pair[Any],
        layout: Program[Step],
    ) -> Activations:
        dim = spec.head_dim
        out = qkv.new(spec.num_heads * dim)
        if weights.q_norm is not None:
            self.norm(qkv, weights.q_norm, 0, spec.num_heads)
        if weights.k_norm is not None:
            self.norm(qkv, weights.k_norm, out.width, spec.num_kv_heads)
        places, table, splits, merges, partials = _attention_inputs(spec.geometry)
        sinks = _NO_WEIGHT if weights.sinks is None else weights.sinks
        softmax = float(spec.scale), spec.window or attention.NO_WINDOW, sinks
        layout.add(attention.rotate_and_store, qkv, spec.num_heads, *self._rotation(spec, weights), places, *cache)
        layout.add(attention.attend, qkv, dim, *softmax, *cache, table, splits, partials, out)
        layout.add(attention.merge_splits, dim, sinks, merges, partials, out)
        return out

    def recurrence(
        self,
        x: Activations,
        spec: Recurrent,
        weights: RecurrentWeights[Floats],
        cache: StateCache[Floats],
        layout: Program[Step],
    ) -> Activations:
        sizes = recurrence.sizes_of(spec)
        mixed = layout.buffer(_count_steps, spec.num_channels + 2 * spec.num_heads)
        out = x.new(spec.value_width)
        per_step = weights.conv, weights.conv_bias, weights.rates, weights.dt_bias
        per_head = weights.key_head_of, np.zeros_like(weights.rates) if weights.skips is None else weights.skips
        layout.add(recurrence.convolve, x, cache.inputs, _TAPS, sizes, *per_step, mixed)
        layout.add(recurrence.move_inputs, x, cache.inputs, _MOVES)
        layout.add(recurrence.scan, mixed, cache.matrices, _TAPS, _SCAN_ROWS, _SAVES, sizes, *per_head, out)
        return out

    def sigmoid_gate(self, x: Activations, gates: Activations) -> Activations:
        x.program.add(kernels.sigmoid_gate, x, gates)
        return x

    def gate(
        self, x: Activations, activation: Activation, ups: Activations | None = None, first: int = 0
    ) -> Activations:
        out = x.new(x.width if ups else x.width // 2)
        x.program.add(kernels.gate, x, ups or x, first if ups else out.width, np.array(activation, np.float32), out)
        return out

    def experts(
        self, x: Activations, scores: Activations, spec: Experts, weights: ExpertWeights[Floats, Stack]
    ) -> Activations:
        routing = Routing(scores, spec, _NO_WEIGHT if weights.scales is None else weights.scales)
        gates, ups = routing.multiply_tokens(x, [weights.gate, weights.up])
        return routing.combine(routing.multiply_pairs(self.gate(gates, spec.each.activation, ups), weights.down))

    def wanted(self, x: Activations, layout: Program[Step]) -> Activations:
        wanted = layout.buffer(_NUM_WANTED, x.width)
        layout.add(kernels.take_rows, x, _WANTED, wanted)
        return wanted

    def logits(self, x: Activations, head: Matrix) -> Activations:
        own = head.multiply(x)
        return self._collectives.join_columns(own, self._spec.vocab_size) if self._collectives else own

    def divide(self, x: Activations, divisor: float) -> Activations:
        x.program.add(kernels.divide, x, float(divisor))
        return x

    def soft_cap(self, x: Activations, cap: float) -> Activations:
        x.program.add(kernels.soft_cap, x, float(cap))
        return x

    def _rotation(self, spec: Attention, weights: AttentionWeights[Floats]) -> Pair[Any]:
        """A table, and each token's row of it."""
        if weights.axes is None:
            return weights.rotation, _POSITIONS
        make = partial(_rotation_of_each_token, weights.rotation, weights.axes.astype(np.int64))
        return self._token_rotations.setdefault(spec.rope, Variable(np.float32, 2, make)), _EACH_TOKEN


class Replay:
    """Records a decoder's `forward` or `states` once, and is then called with each batch."""

    def __init__(self, method: Any, spec: ModelSpec, cache: KvCache[Any]) -> None:
        self._geometries = {mixer.geometry for mixer in spec.attentions}
        self._scan_sizes = (spec.recurrents[0].conv_width, cache.states[0].sizes) if cache.states else None
        self._program: Program[Step] = Program()
        self._result = method(self._program, cache)

    def __call__(self, batch: Batch) -> Tensor:
        work = {each: attention.plan_work(batch, each, self._program.threads) for each in self._geometries}
        scan = batch.scan(*self._scan_sizes) if self._scan_sizes else None
        step = Step(batch, batch.addresses()[0], np.flatnonzero(batch.wants_logits), work, scan)
        return torch.from_numpy(self._program.run(step, self._result))

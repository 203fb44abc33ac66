"""`Ops`: the few operations that a device supplies to the decoder."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from worker_svc.models.kv_cache import StateCache
from worker_svc.models.spec import Activation, Attention, Experts, ModelSpec, Recurrent
from worker_svc.weights.matrix import Weight

Array = TypeVar("Array")  # Activations, [tokens, width].
Matrix = TypeVar("Matrix")  # A weight, stored as the device likes it.
Stack = TypeVar("Stack")  # One matrix of every expert in a layer.
Layout = TypeVar("Layout", contravariant=True)  # A batch, as the device's kernels read it.
Pair = tuple[Array, Array]


class Projection(IntEnum):
    """The matmuls of a layer that a LoRA adapter can change. The first three are the mixer's."""

    INPUTS = 0
    GATE = auto()
    OUTPUT = auto()
    GATE_UP = auto()
    DOWN = auto()


class Site(NamedTuple):
    layer: int
    projection: Projection
    only_wanted: bool = False  # Its rows are those that `Ops.wanted` gives.

    @property
    def number(self) -> int:
        return self.layer * len(Projection) + self.projection


def count_sites(spec: ModelSpec) -> int:
    return len(spec.layers) * len(Projection)


@dataclass(frozen=True, slots=True)
class AttentionWeights(Generic[Array]):
    rotation: Array
    # The norms of each head of Q and of K.
    q_norm: Array | None = None
    k_norm: Array | None = None
    sinks: Array | None = None  # [heads]
    axes: Array | None = None  # [head_dim / 2]. With M-RoPE, the axis of a token's position that rotates each pair.


@dataclass(frozen=True, slots=True)
class RecurrentWeights(Generic[Array]):
    conv: Array  # [conv_width, channels]
    conv_bias: Array  # [channels]
    # The rest have one number for each head.
    rates: Array  # Negative.
    dt_bias: Array
    key_head_of: Array  # Which head of Q and K it reads.
    skips: Array | None  # Mamba's D.


@dataclass(frozen=True, slots=True)
class ExpertWeights(Generic[Array, Stack]):
    gate: Stack
    up: Stack
    down: Stack
    scales: Array | None = None  # [experts]. Each multiplies the weight that the router gave its expert.


class Ops(Protocol[Array, Matrix, Stack, Layout]):
    def matrix(self, weights: Iterable[Weight], bias: Tensor | None) -> Matrix:
        """Stores slabs, which are runs of rows of [outputs, inputs], as one matrix. They may differ in format.

        Each is read as it is asked for. Its outputs are a multiple of 64, unless it ends a matrix of the checkpoint.
        """

    def stack(self, weights: Iterable[Weight], biases: Tensor | None) -> Stack:
        """Stores a whole matrix for each expert. They may differ in format. `biases` is [experts, outputs]."""

    def vector(self, weight: Tensor) -> Array:
        """Stores a norm's weight, or other numbers of which there are few, in float32."""

    def rotation(self, table: Tensor) -> Array:
        """Stores what `Rope.table` gives."""

    def embed(self, table: Matrix, layout: Layout) -> Array:
        """The table has the spec's `own_vocabulary`. Another rank's token gets zeros."""

    def all_reduce(self, x: Array) -> Array:
        """The sum of every rank's x, the same to the bit on them all. It may work in place."""

    def add_images(self, x: Array, depth: int, layout: Layout) -> None:
        """Puts the batch's image features of that depth into x, as `ImageRows` says. They may have none."""

    def linear(self, x: Array, matrix: Matrix) -> Array: ...

    def add_lora(self, out: Array, x: Array, site: Site, layout: Layout) -> None:
        """Adds to each row of `out` what its token's adapter, if it has one, makes of its row of x at that site."""

    def add_norm(self, residual: Array | None, x: Array, scale: float, weight: Array | None) -> Pair[Array]:
        """Returns residual + scale * x, and its RMS norm, or without a weight the sum again.

        It may overwrite the residual, but leaves x. Either may be any result of these operations.
        """

    def norm(self, x: Array, weight: Array, first: int = 0, count: int = 1) -> None:
        """Replaces `count` runs of len(weight) columns, from column `first` on, each with its RMS norm."""

    def norm_across_ranks(self, x: Array, weight: Array, first: int, num_ranks: int) -> None:
        """As `norm`, for one run of which each of `num_ranks` neighbours has an equal part."""

    def attention(
        self, qkv: Array, spec: Attention, weights: AttentionWeights[Array], cache: Pair[Array], layout: Layout
    ) -> Array:
        """Norms and rotates each head of Q and K, and attends causally over `cache`, after adding K and V to it.

        With a `kv_source`, qkv holds only Q. With a window, the cache's blocks are those of the batch's window table,
        and one that lies wholly behind the window of a row's first token must not be read.
        """

    def recurrence(
        self, x: Array, spec: Recurrent, weights: RecurrentWeights[Array], cache: StateCache[Array], layout: Layout
    ) -> Array:
        """From the tokens' inputs to their outputs before the gate. It reads and writes states as `Batch.scan` says."""

    def sigmoid_gate(self, x: Array, gates: Array) -> Array:
        """x * sigmoid(gates), which have a column for each of x's or just one. It may work in place."""

    def gate(self, x: Array, activation: Activation, ups: Array | None = None, first: int = 0) -> Array:
        """The activation of x's two halves (vLLM's SiluAndMul), or of all of x and `ups` from column `first` on."""

    def experts(self, x: Array, scores: Array, spec: Experts, weights: ExpertWeights[Array, Stack]) -> Array:
        """Routes each token by its scores, with ties going to the lower index, and reads each chosen expert once.

        A token's experts are added in the order of their indices, so that no batch changes the sum.
        """

    def wanted(self, x: Array, layout: Layout) -> Array:
        """The rows of the tokens that want logits."""

    def logits(self, x: Array, head: Matrix) -> Array:
        """As `linear`, but in float32, and with the other ranks' parts of the vocabulary too."""

    def divide(self, x: Array, divisor: float) -> Array:
        """It may work in place."""

    def soft_cap(self, x: Array, cap: float) -> Array:
        """cap * tanh(x / cap). It may work in place."""

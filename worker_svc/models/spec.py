"""`ModelSpec`: all that the decoder needs to know of a model, whatever its family and its files."""

from dataclasses import dataclass
from math import inf, pi, sqrt
from typing import Literal, NamedTuple

from steeple.common.settings import StartupError
from worker_svc.models.rope import Rope

# The delta rule adds it to the squared length of a key or a query.
UNIT_EPS = 1e-6


class Shard(NamedTuple):
    """With tensor parallelism, the part of a model that one of `size` ranks holds."""

    rank: int = 0
    size: int = 1

    def vocabulary(self, vocab_size: int) -> range:
        """Its rows of the embedding and the head. All ranks have as many, so the last may run past the end."""
        width = -(-vocab_size // self.size)
        return range(self.rank * width, (self.rank + 1) * width)

    def neighbours(self, count: int) -> slice:
        """The `count` consecutive ranks that include this one: for rank 5 and a count of 4, ranks 4 to 7."""
        first = self.rank - self.rank % count
        return slice(first, first + count)


WHOLE = Shard()


class Geometry(NamedTuple):
    """Layers that agree in these can share one plan of a batch's attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    # A sliding window: a token sees only this many positions, its own included.
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    # An RMS norm on Q and on K before RoPE: of each head alone, or of all heads as one vector.
    qk_norm: Literal["per_head", "across_heads"] | None = None
    v_norm: bool = False  # An RMS norm without a weight, on each head of V.
    has_sinks: bool = False  # Each head has a learned score that joins its softmax, and has no value.
    k_as_v: bool = False  # V comes from K's matrix.
    # An earlier layer whose keys and values it reads. It then computes only Q.
    kv_source: int | None = None
    has_gate: bool = False  # Its output is multiplied by the sigmoid of one more projection.

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.num_heads, self.num_kv_heads, self.head_dim, self.window)


@dataclass(frozen=True)
class Recurrent:
    """A gated delta net or Mamba-2, whose C, B and x are Q, K and V here. Each head keeps a matrix S, its state.

    Q, K and V pass through a short causal convolution and SiLU. Then, for each token, with dt from a softplus:

        S = exp(rate * dt) * S
        S += outer(k, sigmoid(beta) * (v - k @ S))  # The delta rule, where q and k have fixed lengths.
        S += outer(k, dt * v)                       # Mamba-2 instead, whose output also gets skip * v.
        output = q @ S

    SiLU gates the output: in the delta net after a norm of each head, and in Mamba-2 before a norm of each group.
    """

    kind: Literal["gated_delta", "mamba2"]
    num_heads: int
    num_key_heads: int  # Each serves a group of heads.
    key_dim: int
    value_dim: int
    conv_width: int
    conv_bias: bool = False
    bias: bool = False
    ranks_per_key_head: int = 1  # In a shard: how many ranks divide the heads of one group.

    @property
    def is_delta(self) -> bool:
        return self.kind == "gated_delta"

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def num_channels(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def qkv_starts(self) -> tuple[int, int, int]:
        """Among the channels. Mamba-2 has them the other way round."""
        if self.is_delta:
            return 0, self.key_width, 2 * self.key_width
        return self.value_width + self.key_width, self.value_width, 0

    @property
    def input_width(self) -> int:
        """A token's input is the channels, each head's dt, and for the delta rule each head's beta."""
        return self.num_channels + self.num_heads * (2 if self.is_delta else 1)


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + up_offset). SiLU and GELU are both of this form."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = inf  # Before that, the gate is clamped from above, and `up` from both sides.
    up_offset: float = 0.0


SILU = Activation()
GELU_TANH = Activation(slope=sqrt(8 / pi), cubic=0.044715 * sqrt(8 / pi))


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x), up(x)))"""

    width: int
    bias: bool = False
    activation: Activation = SILU


@dataclass(frozen=True)
class Experts:
    """A mixture of experts (MoE). A router scores them, and a token gets the weighted sum of its best `top_k`."""

    count: int
    top_k: int
    each: Mlp  # If it has biases, so has the router.
    # The weights are a softmax of the scores: over the chosen experts, or else over them all.
    renormalizes: bool = True
    shared: Mlp | None = None  # Every token passes through it too, and the outputs are added.
    gates_shared: bool = False  # The shared MLP's output is multiplied by the sigmoid of one more score.
    # Gemma 4's form. The router and the experts norm the residual stream for themselves, each expert has a learned
    # scale, and both outputs are normed before they are added.
    own_norms: bool = False


@dataclass(frozen=True)
class LayerSpec:
    mixer: Attention | Recurrent  # The part that mixes information between tokens.
    mlp: Mlp | Experts
    # RMS norms on the inputs of the mixer and the MLP, and on their outputs before those join the residual stream.
    pre_norms: bool = True
    post_norms: bool = False
    has_output_scale: bool = False  # A learned number multiplies the residual stream at the layer's end.

    @property
    def dense_mlp(self) -> Mlp | None:
        """The one that every token passes through."""
        return self.mlp.shared if isinstance(self.mlp, Experts) else self.mlp


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    # Multiplies the embedding, and what each mixer and MLP adds to the residual stream.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float | None = None  # Soft-capping: cap * tanh(logits / cap).
    # Per-layer embeddings: each layer ends with one more small MLP, whose `up` is an embedding of the token.
    per_layer_mlp: Mlp | None = None
    # A sliding_window in the config of a family that has none. Within it, no reading of that key changes a result.
    stray_window: int | None = None
    # In a shard, the layers have only its own heads and MLP widths. The vocabulary's size stays the model's.
    shard: Shard = WHOLE

    @property
    def own_vocabulary(self) -> range:
        return self.shard.vocabulary(self.vocab_size)

    @property
    def attention(self) -> Attention:
        """The first, for a device that takes every layer to have the same heads."""
        return self.attentions[0]

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def recurrents(self) -> list[Recurrent]:
        """All that a model has are alike."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Recurrent)]

    @property
    def windows(self) -> set[int]:
        return {attention.window for attention in self.attentions if attention.window}

    def max_model_len(self, asked: int | None, within_window: bool = False) -> int:
        limits = [limit for attention in self.attentions for limit in attention.rope.context_limits().items()]
        if self.stray_window:
            limits.append(("sliding_window, in a family that has no windows", self.stray_window))
        if within_window:
            limits += [("its window, with --disable-sliding-window", window) for window in self.windows]
        reason, longest = min(limits, key=lambda limit: limit[1])
        if asked and asked > longest:
            raise StartupError(f"--max-model-len {asked} exceeds the model's {longest} ({reason})")
        return int(asked or longest)

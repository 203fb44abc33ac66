"""What a file in `families/` defines, and the `Config` from which it builds a spec."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any, Literal, NoReturn

from steeple.common.settings import StartupError
from worker_svc.models.config_checks import (
    ATTENTION_LAYERS,
    MAX_CONTEXT,
    MAX_CONV_WIDTH,
    MAX_EXPERTS,
    MAX_RECURRENT_SIZE,
    MAX_STATE_SIZE,
    MAX_TOTAL_EXPERTS,
    RECURRENT_LAYERS,
    check_positive,
    check_size,
)
from worker_svc.models.gguf.config import Values
from worker_svc.models.gguf.keys import GgufKeys
from worker_svc.models.names import GGUF, TRANSFORMERS, Names
from worker_svc.models.rope import SCALINGS, Rope
from worker_svc.models.spec import GELU_TANH, SILU, Attention, Experts, LayerSpec, Mlp, ModelSpec, Recurrent

# Keys that change no logit, and those from which transformers derives others that are read.
_HARMLESS_KEYS = ("*dropout", "*_pdrop", "*_token_id", "initializer_range", "use_cache", "pretraining_tp")
_TRAINING_KEYS = ("output_router_logits", "router_aux_loss_coef", "router_jitter_noise")
_DERIVING_KEYS = ("use_sliding_window", "max_window_layers", "original_max_position_embeddings")
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH}


class Config:
    """A model's config, under transformers' names. It notes the keys that are read, so that none is overlooked."""

    def __init__(self, values: Any, model: str, has_long_rope: bool) -> None:
        self._values = values
        self._model = model
        self._has_long_rope = has_long_rope
        self._read = {"tie_word_embeddings"}  # The checkpoint reads this one, beside the tensors that it has.
        self._ropes: dict[object, Rope] = {}  # Layers that share one also share its table.
        self.layer_type: str | None = None  # In the configs that `layers` gives.

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        if not self.layer_type and key in (getattr(self._values, "per_layer_attributes", None) or ()):
            self.refuse(f"a {key} that differs between layers (per_layer_config)")
        return getattr(self._values, key, default)

    def number(self, key: str) -> float:
        """One that the config must have."""
        return check_positive(self.get(key), f"{key} of {self._model}")

    def refuse(self, feature: str) -> NoReturn:
        raise StartupError(f"{self._model} cannot be computed correctly: {feature} is not supported")

    def refuse_unread(self, unused: Sequence[str]) -> None:
        """transformers acts on the keys that a config's class declares, so an unread one must have its default."""
        kind = type(self._values)
        patterns = (*_HARMLESS_KEYS, *_TRAINING_KEYS, *_DERIVING_KEYS, *unused)
        for key in inspect.get_annotations(kind):
            is_known = key in self._read or any(fnmatch(key, pattern) for pattern in patterns)
            if not is_known and self.get(key) != getattr(kind, key, None):
                self.refuse(f"{key} = {self.get(key)}")

    def layer_indices(self) -> range:
        return range(self.get("num_hidden_layers"))

    def layers(self) -> list["Config"]:
        """The config as each layer sees it, for a family whose heads or RoPE depend on the layer's type."""
        layers = []
        for index, layer_type in enumerate(self._layer_types()):
            layer = copy.copy(self)
            layer.layer_type = layer_type
            if per_layer := self.get("per_layer_config"):
                layer._values = per_layer[index]
            layers.append(layer)
        return layers

    def attention(self, bias: bool = False, partial_rope: bool = False, **changes: Any) -> Attention:
        """Llama's, with `changes`. With `partial_rope`, the family may rotate only a part of each head."""
        heads = self.get("num_attention_heads")
        kv_heads = self.get("num_key_value_heads")
        head_dim = int(self.get("head_dim") or self.get("hidden_size") // heads)
        positions = self.get("max_position_embeddings")
        parameters = self.get("rope_parameters") or {}
        rope = Rope(parameters.get(self.layer_type, parameters) or {}, head_dim, positions, self._has_long_rope)
        rope = self._ropes.setdefault((self.layer_type, head_dim), rope)
        if heads % kv_heads:
            self.refuse("a num_key_value_heads that does not divide the heads")
        if head_dim % 2:
            self.refuse("an odd head_dim")
        if not rope.parameters.get("rope_theta"):
            self.refuse("a layer without a rope_theta in rope_parameters")
        if rope.scaling not in SCALINGS:
            self.refuse(f"the RoPE scaling {rope.scaling}")
        if rope.rotary_share > 1:
            self.refuse("a partial_rotary_factor above 1")
        if rope.rotary_dim != head_dim and not partial_rope:
            self.refuse("RoPE on a part of a head (partial_rotary_factor)")
        usual = Attention(heads, kv_heads, head_dim, head_dim**-0.5, rope, qkv_bias=bias, output_bias=bias)
        return replace(usual, **changes)

    def with_mrope(self, attention: Attention, default_sections: list[int]) -> Attention:
        """For a family that gives an image's tokens positions on three axes."""
        sections = attention.rope.parameters.get("mrope_section", default_sections)
        if not isinstance(sections, list) or [type(count) for count in sections] != [int] * 3:
            self.refuse(f"the mrope_section {sections!r:.80}")
        return replace(attention, rope=replace(attention.rope, sections=tuple(sections)))

    def recurrent(self, kind: Literal["gated_delta", "mamba2"], **keys: str) -> Recurrent:
        """`keys` say where the config has each size."""
        sizes: dict[str, Any] = {
            name: check_size(self.get(key), f"{key} of {self._model}", MAX_RECURRENT_SIZE) for name, key in keys.items()
        }
        spec = Recurrent(kind, **sizes)
        if spec.num_heads % spec.num_key_heads:
            self.refuse(f"a {keys['num_key_heads']} that does not divide {keys['num_heads']}")
        if spec.value_width * spec.key_dim > MAX_STATE_SIZE:
            factors = " * ".join(keys[name] for name in ("num_heads", "key_dim", "value_dim"))
            self.refuse(f"a state of more than {MAX_STATE_SIZE} numbers in a layer ({factors})")
        if not 2 <= spec.conv_width <= MAX_CONV_WIDTH:
            self.refuse(f"{keys['conv_width']} = {spec.conv_width}")
        if _ACTIVATIONS.get(activation := self.get("hidden_act", "silu")) != SILU:
            self.refuse(f"the activation {activation} in a recurrent layer")
        return spec

    def mixers(self, attention: Attention, recurrent: Recurrent) -> list[Attention | Recurrent]:
        """Each layer's, by its type."""
        return [recurrent if kind in RECURRENT_LAYERS else attention for kind in self._layer_types()]

    def mlp(self, bias: bool = False, width_key: str = "intermediate_size", activation_key: str = "hidden_act") -> Mlp:
        if (activation := self.get(activation_key, "silu")) not in _ACTIVATIONS:
            self.refuse(f"the activation {activation}")
        return Mlp(check_size(self.get(width_key), f"{width_key} of {self._model}"), bias, _ACTIVATIONS[activation])

    def experts(
        self, each: Mlp, count_key: str = "num_local_experts", top_k_key: str = "num_experts_per_tok", **rest: Any
    ) -> Experts:
        count = check_size(self.get(count_key), f"{count_key} of {self._model}", MAX_EXPERTS)
        if count * (num_layers := self.get("num_hidden_layers")) > MAX_TOTAL_EXPERTS:
            self.refuse(f"having {count} experts in each of {num_layers} layers")
        return Experts(count, check_size(self.get(top_k_key), f"{top_k_key} of {self._model}", count), each, **rest)

    def model(self, layers: LayerSpec | list[LayerSpec], has_windows: bool = False, **rest: Any) -> ModelSpec:
        """A single `LayerSpec` stands for every layer. With `has_windows`, those that slide get their window here."""
        types = self._layer_types()
        every = layers if isinstance(layers, list) else [layers] * len(types)
        if len(every) != len(types):
            self.refuse("a list of the layers whose length is not num_hidden_layers")
        for layer, kind in zip(every, types, strict=True):
            if kind not in (ATTENTION_LAYERS if isinstance(layer.mixer, Attention) else RECURRENT_LAYERS):
                self.refuse(f"the layer type {kind}")
        if not ATTENTION_LAYERS & set(types):
            self.refuse("a model with recurrent layers alone")
        window = self.get("sliding_window") or None
        if window:
            window = check_size(window, f"sliding_window of {self._model}", MAX_CONTEXT)
        if window and has_windows:
            every = [
                replace(layer, mixer=replace(layer.mixer, window=window))
                if kind == "sliding_attention" and isinstance(layer.mixer, Attention)
                else layer
                for layer, kind in zip(every, types, strict=True)
            ]
        sizes = self.get("vocab_size"), self.get("hidden_size")
        stray_window = None if has_windows else window
        return ModelSpec(*sizes, tuple(every), self.get("rms_norm_eps"), stray_window=stray_window, **rest)

    def _layer_types(self) -> list[str]:
        """Without a list of them, a window is every layer's."""
        count = self.get("num_hidden_layers")
        types: list[str] = self.get("layer_types") or ["sliding_attention"] * count
        if len(types) != count:
            self.refuse("a layer_types whose length is not num_hidden_layers")
        return types


@dataclass(frozen=True)
class Fms:
    """How ibm-fms, which Spyre runs, loads a family."""

    architecture: str  # The class of transformers that it is loaded as.
    takes_head_dim: bool = False  # Otherwise the heads must add up to the hidden size.
    has_windows: bool = False  # Otherwise it ignores a sliding window, so the context must end there.
    repair: Callable[[dict[str, Any]], None] | None = None  # Changes the arguments that fms derived from the config.


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp's converter writes a family."""

    architecture: str | None = None  # None if its files pass for another family's.
    names: Names = GGUF
    # Given the values that every family has, it gives the rest, and any that are different for this one.
    config: Callable[[GgufKeys, Values], Values] = lambda keys, usual: {}
    # Which files are its own, if the architecture is also another family's.
    claims: Callable[[GgufKeys], bool] | None = None
    # transformers' names in other families whose files pass for this one's. A LoRA adapter may use them.
    other_sources: tuple[Names, ...] = ()


@dataclass(frozen=True)
class Family:
    name: str  # As people write it.
    model_type: str
    architecture: str  # Its class in transformers.
    spec: Callable[[Config], ModelSpec]
    gguf: Gguf = Gguf()
    names: Names = TRANSFORMERS
    fms: Fms | None = None
    unused_keys: tuple[str, ...] = ()  # Patterns for keys that change nothing in a config that `spec` accepts.
    embeds: bool = False  # Whether its checkpoints are served as embedders too.
    # What its tokenizer's files get wrong. The readers of tokenizers in `weights/` explain each.
    tokenizer_fix: Literal["tekken_regex", "strip_after_roles"] | None = None

    def read_spec(self, values: Any, model: str, has_long_rope: bool = False) -> ModelSpec:
        """Refuses, by name, whatever in the config the decoder would ignore."""
        config = Config(values, model, has_long_rope)
        spec = self.spec(config)
        config.refuse_unread(self.unused_keys)
        return spec

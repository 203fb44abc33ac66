"""Finds a model's files, refuses what would be computed wrongly, and describes the model to the scheduler."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import Model
from worker_svc.settings import WorkerSettings
from worker_svc.weights.files import Files, find_files, read_json
from worker_svc.weights.names import GRANITE_4, TRANSFORMERS, Names, expected_shapes
from worker_svc.weights.reader import Multipliers, WeightReader
from worker_svc.weights.safetensors_files import choose_weight_files, list_tensors
from worker_svc.weights.stored import Stored, random_tensor

# A config's model_type, and the class of transformers whose checkpoints it stands for.
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "granite": "GraniteForCausalLM",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_PARTS = ("merges.txt", "tokenizer.model")
# Mistral ships its weights a second time, in its own format. Like any stray file, it is never read.
DUPLICATE_WEIGHTS = "consolidated.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Any  # As transformers reads it.
    dummy: bool
    # Of every stored tensor, by name.
    shapes: dict[str, list[int]] = field(default_factory=dict)
    # Of the files alone. A device's `Precision` adds the types that it chose.
    fingerprint: str = ""
    tensors: dict[str, Stored] = field(default_factory=dict)

    @property
    def names(self) -> Names:
        return GRANITE_4 if self.config.model_type == "granitemoehybrid" else TRANSFORMERS

    @property
    def is_granite(self) -> bool:
        return bool(self.config.model_type.startswith("granite"))

    @property
    def is_tied(self) -> bool:
        """A head that is stored beside the embedding is used, as transformers does."""
        return bool(self.config.tie_word_embeddings) and f"{self.names.head}.weight" not in self.shapes

    @property
    def head_dim(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def mlp_width(self) -> int:
        return int(getattr(self.config, "shared_intermediate_size", self.config.intermediate_size))

    def dtype(self, asked: str) -> torch.dtype:
        dtype = (self.config.dtype or torch.float32) if asked == "auto" else getattr(torch, asked)
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartupError(f"weights of type {dtype} are not supported; choose a --dtype")
        return dtype

    def max_model_len(self, asked: int | None) -> int:
        limit, reason = self.config.max_position_embeddings, "max_position_embeddings"
        # Within the window, sliding-window attention is full attention.
        if (getattr(self.config, "sliding_window", None) or limit) < limit:
            limit, reason = self.config.sliding_window, "sliding_window; attention beyond it is not implemented"
        if asked and asked > limit:
            raise StartupError(f"--max-model-len {asked} exceeds the model's {limit} ({reason})")
        return int(asked or limit)

    def frequencies(self) -> Tensor:
        """RoPE's angle for each position and each pair of a head."""
        rope = self.config.rope_parameters
        plain: Tensor = 1.0 / rope["rope_theta"] ** (torch.arange(0, self.head_dim, 2).float() / self.head_dim)
        if rope.get("rope_type") != "llama3":
            return plain
        # Pairs that turned often within the original context stay, those that turned little are slowed, and the rest
        # are a blend of the two.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / plain)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        blend: Tensor = (1 - kept) * plain / rope["factor"] + kept * plain
        return blend

    def expected_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = expected_shapes(self.config, self.names, self.head_dim, self.mlp_width)
        if self.is_tied:
            del shapes[f"{self.names.head}.weight"]
        return shapes

    def reader(self, dtype: torch.dtype | None) -> WeightReader:
        tensors = self.tensors
        if self.dummy:
            tensors = {name: random_tensor(name, shape) for name, shape in self.expected_shapes().items()}
        multipliers = Multipliers.of(self.config) if self.is_granite else Multipliers()
        return WeightReader(tensors, self.names, self.config.num_hidden_layers, self.head_dim, multipliers, dtype)


def open_checkpoint(settings: WorkerSettings) -> Checkpoint:
    """Reads no weights yet, but proves that the files hold all that the config calls for."""
    checkpoint = _open_safetensors(find_files(settings.model), dummy=settings.load_format == "dummy")
    check_weights(checkpoint)
    return checkpoint


def check_weights(checkpoint: Checkpoint) -> None:
    if checkpoint.dummy:
        return
    wanted, stored, place = checkpoint.expected_shapes(), checkpoint.shapes, checkpoint.folder
    for name, shape in wanted.items():
        if name not in stored:
            raise StartupError(f"the checkpoint in {place} lacks the weight {name}")
        if stored[name] != list(shape):
            shapes = f"{stored[name]}, but its config says {list(shape)}"
            raise StartupError(f"the weight {name} in {place} has the shape {shapes}")
    if extra := stored.keys() - wanted.keys():
        raise StartupError(f"the checkpoint in {place} has the weight {min(extra)}, which would be ignored")


def describe(checkpoint: Checkpoint, name: str) -> Model:
    model = Model(name=name, fingerprint=checkpoint.fingerprint, vocab_size=checkpoint.config.vocab_size)
    eos: list[Any] = [checkpoint.config.eos_token_id]
    if (path := checkpoint.folder / "generation_config.json").exists():
        eos.append(read_json(path).get("eos_token_id"))
    if any((checkpoint.folder / file).exists() for file in TOKENIZER_FILES):
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, config=checkpoint.config)
            model.tokenizer_json = tokenizer.backend_tokenizer.to_str()
        except Exception as error:
            raise StartupError(f"cannot load the tokenizer in {checkpoint.folder}: {error}") from None
        templates = tokenizer.chat_template or {}
        model.chat_templates.update(templates if isinstance(templates, dict) else {"default": templates})
        model.special_tokens.update({k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)})
        eos.append(tokenizer.eos_token_id)
    ids = {token for entry in eos for token in (entry if isinstance(entry, list) else [entry]) if token is not None}
    model.eos_token_ids.extend(sorted(token for token in ids if 0 <= token < model.vocab_size))
    return model


def _open_safetensors(files: Files, dummy: bool) -> Checkpoint:
    """Checks the config before it downloads any weights."""
    folder = files.fetch(["config.json"])
    raw = read_json(folder / "config.json")
    checkpoint = Checkpoint(folder, _parse_config(raw, folder / "config.json"), dummy)
    if unsupported := _unsupported(checkpoint):
        raise StartupError(f"{files.model} cannot be computed correctly: {unsupported} is not supported")

    weights = [] if dummy else choose_weight_files(files, raw)
    small = [name for name in files if "/" not in name and name.endswith((".json", ".jinja", *_TOKENIZER_PARTS))]
    folder = files.fetch(small + weights)
    tensors, samples = list_tensors([folder / name for name in weights])
    # Old versions of transformers saved RoPE's frequencies, which follow from the config.
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("inv_freq")}
    embedding, head = (f"{module}.weight" for module in (TRANSFORMERS.embedding, TRANSFORMERS.head))
    if checkpoint.config.tie_word_embeddings and head in tensors and embedding not in tensors:
        tensors[embedding] = tensors.pop(head)
    identity = {key: value for key, value in raw.items() if key not in ("_name_or_path", "transformers_version")}
    return _holding(replace(checkpoint, folder=folder), tensors, [identity, samples])


def _holding(checkpoint: Checkpoint, tensors: dict[str, Stored], identity: Any) -> Checkpoint:
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return replace(checkpoint, shapes=shapes, fingerprint=fingerprint, tensors=tensors)


def _parse_config(raw: dict[str, Any], path: Path) -> Any:
    family = raw.get("model_type")
    if family not in FAMILIES or raw.get("architectures") not in (None, [FAMILIES[family]]):
        name = ", ".join(raw.get("architectures") or [str(family)])
        raise StartupError(f"the architecture {name} is not supported; Steeple serves {', '.join(FAMILIES.values())}")
    # It takes seconds to import, and only this kind of checkpoint needs it.
    from transformers import AutoConfig
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_default_handler()
    transformers_logging.enable_propagation()
    try:
        return AutoConfig.for_model(**raw | {"architectures": [FAMILIES[family]]})
    except Exception as error:
        raise StartupError(f"{path} is invalid: {' '.join(str(error).split())}") from None


def _unsupported(checkpoint: Checkpoint) -> str | None:
    """The first feature that ibm-fms or the decoder would ignore."""
    config = checkpoint.config
    family, rope = config.model_type, config.rope_parameters or {}
    rope_type = rope.get("rope_type", "default")
    granite = checkpoint.is_granite
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"attention", "full_attention"}
    spare_heads = config.num_attention_heads % config.num_key_value_heads
    found = {
        "quantization (quantization_config)": getattr(config, "quantization_config", None),
        f"the layer type {', '.join(sorted(other_layers))}": other_layers,
        "mixture of experts (num_local_experts)": getattr(config, "num_local_experts", 0),
        "a position_embedding_type other than rope": getattr(config, "position_embedding_type", "rope") != "rope",
        f"the RoPE scaling {rope_type}": rope_type != "default" and (rope_type != "llama3" or granite),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        f"the activation {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        f"a head_dim other than hidden_size / num_attention_heads in {family}": (granite or family == "llama")
        and checkpoint.head_dim * config.num_attention_heads != config.hidden_size,
        "a num_key_value_heads that does not divide the heads": spare_heads != 0,
        "attention_bias in qwen3": family == "qwen3" and config.attention_bias,
    }
    return next((feature for feature, present in found.items() if present), None)

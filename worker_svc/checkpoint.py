"""Finds a model's files, refuses what would be computed wrongly, and describes the model to the scheduler."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import structlog
import torch
from torch import Tensor

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import Model
from worker_svc.settings import WorkerSettings
from worker_svc.weights.dummy import random_tensor
from worker_svc.weights.files import Files, find_files, read_json
from worker_svc.weights.gguf_file import FLOAT_TYPES, Metadata
from worker_svc.weights.gguf_model import ROPE_DIVISORS, fetch_tagged, gguf_config, gguf_names, read_parts
from worker_svc.weights.gguf_tokenizer import describe_vocabulary
from worker_svc.weights.names import GGUF, GGUF_QWEN_3, GRANITE_4, TRANSFORMERS, Names, expected_shapes
from worker_svc.weights.reader import Multipliers, WeightReader
from worker_svc.weights.rounding import choose_bits, rounded_tensor
from worker_svc.weights.safetensors_files import choose_weight_files, list_tensors
from worker_svc.weights.schemes import combine, read_scheme
from worker_svc.weights.stored import Stored

log = structlog.get_logger()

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
    folder: Path  # Or a GGUF file.
    config: Any  # As transformers reads it.
    dummy: bool
    # Of every stored tensor, by name.
    shapes: dict[str, list[int]] = field(default_factory=dict)
    # Of the files alone. A device's `Precision` adds the types that it chose.
    fingerprint: str = ""
    tensors: dict[str, Stored] = field(default_factory=dict)
    gguf: Metadata | None = None
    # As its users call it, such as "GPTQ" or "GGUF Q4_K, Q6_K". None for floats.
    quantization: str | None = None
    rounding: str | None = None  # What --quantization asked for.

    @property
    def names(self) -> Names:
        if self.gguf:
            return GGUF_QWEN_3 if self.config.model_type == "qwen3" else GGUF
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
            return plain.div(rope.get("divisors", 1))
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
        shapes, bits = self.expected_shapes(), {}
        if self.rounding:
            head = self.names.embedding if self.is_tied else self.names.head
            bits = choose_bits(self.rounding, shapes, f"{head}.weight")
        if self.dummy:
            tensors = {name: random_tensor(name, shape, bits.get(name)) for name, shape in shapes.items()}
        else:
            tensors = self.tensors | {name: rounded_tensor(self.tensors[name], bits[name]) for name in bits}
        multipliers = Multipliers.of(self.config) if self.is_granite else Multipliers()
        return WeightReader(tensors, self.names, self.config.num_hidden_layers, self.head_dim, multipliers, dtype)


def open_checkpoint(settings: WorkerSettings) -> Checkpoint:
    """Reads no weights yet, but proves that the files hold all that the config calls for."""
    model, dummy = settings.model, settings.load_format == "dummy"
    path, (place, _, tag) = Path(model).expanduser(), model.rpartition(":")
    is_file = path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())
    is_tagged = bool(place) and "/" not in tag and not path.exists()
    if not is_file and not is_tagged:
        checkpoint = _open_safetensors(find_files(model), dummy)
    elif dummy:
        raise StartupError("--load-format dummy needs a config.json, not a GGUF file")
    else:
        checkpoint = _open_gguf(path if is_file else fetch_tagged(find_files(place), tag))
    check_weights(checkpoint)
    return _rounded(checkpoint, settings.quantization) if settings.quantization else checkpoint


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
    if checkpoint.gguf:
        model.MergeFrom(describe_vocabulary(checkpoint.gguf))
        return model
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
    if "config.json" not in files and (offered := gguf_names(files)):
        raise StartupError(
            f"{files.model} has no config.json; name one of its GGUF files by its ending, "
            f"as in {files.model}:Q4_K_M. It has {', '.join(offered)}"
        )
    folder = files.fetch(["config.json"])
    raw = read_json(folder / "config.json")
    checkpoint = Checkpoint(folder, _parse_config(raw, folder / "config.json"), dummy)
    if unsupported := _unsupported(checkpoint):
        raise StartupError(f"{files.model} cannot be computed correctly: {unsupported} is not supported")
    scheme = read_scheme(raw["quantization_config"]) if raw.get("quantization_config") else None
    if scheme and dummy:
        raise StartupError(f"--load-format dummy cannot make {scheme.name} weights; --quantization rounds random ones")

    weights = [] if dummy else choose_weight_files(files, raw)
    small = [name for name in files if "/" not in name and name.endswith((".json", ".jinja", *_TOKENIZER_PARTS))]
    folder = files.fetch(small + weights)
    tensors, samples = list_tensors([folder / name for name in weights])
    # Old versions of transformers saved RoPE's frequencies, which follow from the config.
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("inv_freq")}
    if scheme:
        tensors = combine(scheme, tensors, checkpoint.expected_shapes())
        formats = _formats(tensors.values())
        checkpoint = replace(checkpoint, quantization=formats if formats == scheme.name else f"{scheme.name} {formats}")
    embedding, head = (f"{module}.weight" for module in (TRANSFORMERS.embedding, TRANSFORMERS.head))
    if checkpoint.config.tie_word_embeddings and head in tensors and embedding not in tensors:
        tensors[embedding] = tensors.pop(head)
    identity = {key: value for key, value in raw.items() if key not in ("_name_or_path", "transformers_version")}
    return _holding(replace(checkpoint, folder=folder), tensors, [identity, samples])


def _open_gguf(path: Path) -> Checkpoint:
    file = read_parts(path)
    config = gguf_config(file.metadata, file.tensors)
    tensors = {name: tensor for name, tensor in file.tensors.items() if name != ROPE_DIVISORS}
    formats = _formats(tensors.values())
    if decoded := _formats(tensor for tensor in tensors.values() if tensor.bits is None):
        log.warning("weights_decoded", types=decoded, note="no integer kernel reads them; each takes 2 bytes of memory")
    checkpoint = Checkpoint(
        path, config, False, gguf=file.metadata, quantization=f"GGUF {formats}" if formats else None
    )
    identity = {key: value for key, value in file.metadata.values.items() if key.startswith(f"{config.model_type}.")}
    return _holding(checkpoint, tensors, [identity, file.samples])


def _rounded(checkpoint: Checkpoint, rounding: str) -> Checkpoint:
    # FP8 is read as floats, so it can be rounded like them.
    if any(tensor.bits for tensor in checkpoint.tensors.values()):
        raise StartupError(f"--quantization is for floats, and this model is quantized: {checkpoint.quantization}")
    rounded = replace(checkpoint, quantization=f"--quantization {rounding}", rounding=rounding)
    return _holding(rounded, checkpoint.tensors, [checkpoint.fingerprint, rounding])


def _formats(tensors: Iterable[Stored]) -> str:
    """Those that are not plain floats."""
    return ", ".join(sorted({tensor.format for tensor in tensors} - FLOAT_TYPES.keys()))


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

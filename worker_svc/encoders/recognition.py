"""Tells an encoder from a model that generates, and which flags are for which. It imports no torch, so it is quick."""

from dataclasses import replace
from typing import Any

from steeple.common.settings import StartupError
from steeple.v1.inference_pb2 import MODEL_KIND_EMBED, MODEL_KIND_GENERATE, MODEL_KIND_RERANK, ModelKind
from worker_svc.encoders.families import FAMILIES
from worker_svc.encoders.modules import list_modules
from worker_svc.settings import WorkerSettings
from worker_svc.settings.lora import LORA_FLAGS
from worker_svc.weights.files import Files, find_files, read_json
from worker_svc.weights.gguf.search import is_gguf

CLASSIFIER = "ForSequenceClassification"
GENERATION_FLAGS = (
    "cuda_kernels",
    "draft_model",
    "generation_config",
    "gpu_memory_utilization",
    "kv_cache_dtype",
    "kv_store",
    "kv_store_size",
    *LORA_FLAGS,
    "max_batch_tkv",
    "max_microbatch_tokens",
    "mmproj",
    "num_kv_blocks",
    "num_snapshots",
    "num_window_blocks",
    "role",
    "reasoning_parser",
    "speculative_config",
    "tensor_parallel_size",
    "tool_call_parser",
)
# An encoder takes these too, but beside a model that generates they are meant for that one.
SHARED_FLAGS = ("chat_template", "enforce_eager", "max_model_len", "max_num_batched_tokens", "max_num_seqs")


def model_kind(settings: WorkerSettings) -> ModelKind:
    if is_gguf(settings.model):
        return MODEL_KIND_GENERATE  # GGUF is read for decoders only.
    files = find_files(settings.model, settings.revision)
    if "config.json" not in files:
        return MODEL_KIND_GENERATE
    return kind_of(files, read_json(files.fetch(["config.json"]) / "config.json"))


def kind_of(files: Files, config: dict[str, Any]) -> ModelKind:
    scores_logits = any(module.name == "LogitScore" for module in list_modules(files))
    if scores_logits or CLASSIFIER in str(config.get("architectures")):
        return MODEL_KIND_RERANK
    is_embedder = "modules.json" in files or str(config.get("model_type")) in FAMILIES
    return MODEL_KIND_EMBED if is_embedder else MODEL_KIND_GENERATE


def refuse_generation_flags(settings: WorkerSettings) -> None:
    given = [name for name in GENERATION_FLAGS if getattr(settings, name) != getattr(WorkerSettings, name)]
    if settings.quantization == "fp8":
        given.append("quantization fp8")
    if given:
        flag = f"--{given[0].replace('_', '-')}"
        raise StartupError(f"{flag} is for a model that generates, and {settings.model} is an encoder")


def beside_generator(settings: WorkerSettings) -> WorkerSettings:
    """An encoder's part of the flags that it shares with a model that generates."""
    defaults = {name: getattr(WorkerSettings, name) for name in GENERATION_FLAGS + SHARED_FLAGS}
    # An encoder is short of arithmetic, not of bandwidth, so int4 would cost it accuracy and gain no speed.
    quantization = "int8" if settings.quantization in ("int8", "int4") else None
    return replace(settings, quantization=quantization, **defaults)

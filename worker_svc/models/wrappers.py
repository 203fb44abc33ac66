"""Image models, as wrappers around a text model of one of the families. `worker_svc/vision` reads the other half."""

import re
from dataclasses import dataclass
from typing import Any

from worker_svc.weights.stored import Stored


@dataclass(frozen=True)
class Wrapper:
    text_type: str  # The model_type of its text_config, unless that names another.
    tower: tuple[str, ...]  # How the names of the tensors for images and sound start, after any "model.".


_IDEFICS = Wrapper("llama", ("vision_model.", "connector."))
_LLAVA_TOWER = "vision_tower.", "multi_modal_projector."
_GEMMA_4_TOWER = "vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio."
_QWEN_TOWER = ("visual.",)
# By the model_type in a config.json.
WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", _LLAVA_TOWER),
    "gemma4": Wrapper("gemma4_text", _GEMMA_4_TOWER),
    "gemma4_unified": Wrapper("gemma4_unified_text", _GEMMA_4_TOWER),
    "idefics3": _IDEFICS,
    "llava_next": Wrapper("llama", (*_LLAVA_TOWER, "image_newline")),
    "mistral3": Wrapper("mistral", _LLAVA_TOWER),
    "qwen3_5": Wrapper("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", _QWEN_TOWER),
    "qwen3_vl": Wrapper("qwen3_vl_text", _QWEN_TOWER),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", _QWEN_TOWER),
    "smolvlm": _IDEFICS,
}
# A text model that was cut out of its wrapper may still have these.
_TOWERS = tuple(start for wrapper in WRAPPERS.values() for start in wrapper.tower)
# Where wrappers keep the text model's tensors, in the files of transformers 4 and 5.
_TEXT_PREFIX = re.compile(r"^(language_model\.)?model\.((language_model|text_model)\.(model\.)?)?")
_OUTER_KEYS = "dtype", "torch_dtype", "quantization_config", "eos_token_id"


def is_wrapper(raw: dict[str, Any]) -> bool:
    return str(raw.get("model_type")) in WRAPPERS and isinstance(raw.get("text_config"), dict)


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """That of a wrapper's text model. Any other config is left as it is."""
    if not is_wrapper(raw):
        return raw
    # transformers goes by the model_type alone, and SmolVLM names a class that it lacks.
    inner = {key: value for key, value in raw["text_config"].items() if key != "architectures"}
    outer = {key: raw[key] for key in _OUTER_KEYS if raw.get(key)}
    # Whether the head is tied shows in whether it is stored.
    return {"model_type": WRAPPERS[raw["model_type"]].text_type, **inner, **outer, "tie_word_embeddings": True}


def text_name(name: str) -> str:
    """What a tensor or a module is called in the text model alone."""
    return _TEXT_PREFIX.sub("model.", name).removeprefix("language_model.")


def is_in_tower(name: str) -> bool:
    return name.removeprefix("model.").startswith(_TOWERS)


def text_tensors(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The text model's, without those for multi-token prediction, and RoPE's frequencies, which old files hold."""
    return {
        text_name(name): tensor
        for name, tensor in tensors.items()
        if not name.endswith("inv_freq") and not name.removeprefix("model.").startswith((*_TOWERS, "mtp."))
    }


def tower_tensors(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Those of the towers and their projectors, without a leading "model."."""
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items() if is_in_tower(name)}

"""A folder's config, as transformers reads it. transformers takes seconds to import, so it is imported late."""

from pathlib import Path
from typing import Any

from steeple.common.settings import StartupError
from worker_svc.models.config_checks import check_config, unsupported_kinds
from worker_svc.models.families import FAMILIES, unknown_family
from worker_svc.models.family import Family
from worker_svc.weights.files import Files


def small_files(files: Files) -> list[str]:
    """All that the config, the tokenizer and the chat template can be in."""
    endings = ".json", ".jinja", "merges.txt", "tokenizer.model"
    folders = "", "additional_chat_templates"
    return [name for name in files if name.rpartition("/")[0] in folders and name.endswith(endings)]


def identity_of(raw: dict[str, Any]) -> dict[str, Any]:
    """A config without what changes when the same model is saved again."""
    return {key: value for key, value in raw.items() if key not in ("_name_or_path", "transformers_version")}


def find_family(raw: dict[str, Any], model: str) -> Family:
    family = FAMILIES.get(str(raw.get("model_type")))
    if family and raw.get("architectures") in (None, [family.architecture]):
        return family
    text = raw.get("text_config")
    kinds = ["an image model"] if raw.get("vision_config") else []
    kinds += unsupported_kinds(text if isinstance(text, dict) else raw)
    stated = raw.get("architectures") or raw.get("model_type")
    raise unknown_family(model, ", ".join(map(str, stated if isinstance(stated, list) else [stated])), kinds)


def build_config(raw: dict[str, Any], path: Path) -> Any:
    check_config(raw, str(path))

    from transformers import AutoConfig
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_default_handler()
    transformers_logging.enable_propagation()
    try:
        return AutoConfig.for_model(**raw)
    except Exception as error:
        raise StartupError(f"{path} is invalid: {' '.join(str(error).split())}") from None


def refuse_adapter(files: Files) -> None:
    """transformers would apply it, so the weights beside it are only those of the base model."""
    if "adapter_config.json" in files:
        raise StartupError(
            f"{files.model} has an adapter_config.json, so it is an adapter: serve its base model with "
            "--lora-modules NAME=PATH, or remove that file if the weights are merged already"
        )

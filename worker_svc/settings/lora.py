"""The flags for LoRA adapters, with --lora-modules in both of vLLM's forms."""

import unicodedata
from collections.abc import Collection

import msgspec

from steeple.common.settings import StartupError
from worker_svc.settings import WorkerSettings

LORA_FLAGS = ("lora_modules", "lora_dir", "max_loras", "max_lora_rank")
MAX_NAME_LENGTH = 200


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # vLLM only shows it in its list of models.


def lora_modules(settings: WorkerSettings) -> dict[str, str]:
    """Each adapter's path, by its name."""
    own_names = {settings.served_model_name or settings.model}
    own_names.update(map(str.strip, (settings.served_model_aliases or "").split(",")))
    paths: dict[str, str] = {}
    for module in map(_parse, _values(settings.lora_modules)):
        if problem := _why_unusable(module.name, paths, own_names):
            raise StartupError(f"--lora-modules: the name {module.name!r:.220} {problem}")
        if not module.path:
            raise StartupError(f"--lora-modules: {module.name} has no path")
        paths[module.name] = module.path
    return paths


def check_lora_flags(settings: WorkerSettings) -> None:
    """What can be told before any download."""
    for name in LORA_FLAGS if settings.device.startswith("spyre") else ():
        if getattr(settings, name):
            raise StartupError(f"--{name.replace('_', '-')} is for --device cpu and cuda, not {settings.device}")
    if settings.lora_dir and not settings.lora_dir.is_dir():
        raise StartupError(f"--lora-dir {settings.lora_dir} is not a folder")
    lora_modules(settings)


def _values(lines: tuple[str, ...]) -> list[str]:
    """A variable has a value on each line, but its JSON may span several."""
    values: list[str] = []
    for line in filter(None, map(str.strip, lines)):
        if values and values[-1].startswith("{") and not values[-1].endswith("}"):
            values[-1] += line
        else:
            values.append(line)
    return values


def _parse(value: str) -> _Module:
    forms = """--lora-modules takes NAME=PATH or '{"name": NAME, "path": PATH}'"""
    if value.startswith("{"):
        try:
            return msgspec.json.decode(value, type=_Module)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StartupError(f"{forms}: {error}") from None
    name, equals, path = value.partition("=")
    if not equals:
        raise StartupError(f"{forms}, not {value!r}")
    return _Module(name, path)


def _why_unusable(name: str, earlier: Collection[str], own_names: Collection[str]) -> str | None:
    if not name.strip():
        return "is empty"
    if len(name) > MAX_NAME_LENGTH:
        return f"has more than {MAX_NAME_LENGTH} characters"
    # Surrogates stand for the bytes of a command line that are not UTF-8.
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        return "has control characters"
    if name in earlier:
        return "is given twice"
    return "is the model's own" if name in own_names else None

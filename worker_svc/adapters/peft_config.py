"""PEFT's adapter_config.json: which modules an adapter changes, and with what rank and scale."""

import json
import math
import os
from typing import Annotated, Any

import msgspec
import regex

from worker_svc.adapters import AdapterError

CONFIG_FILE = "adapter_config.json"
MAX_CONFIG_BYTES = 1 << 20
MAX_PATTERN_LENGTH = 10_000
# For one match. Python's own engine has no such limit, and would hold the GIL for as long as it backtracks.
# It counts the CPU time of the whole process, which includes the threads of the steps.
MATCH_SECONDS = 0.25 * (os.cpu_count() or 1)

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "lora_bias": "a bias in lora_B",
    "trainable_token_indices": "training tokens' embeddings",
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "replicating layers",
    "target_parameters": "LoRA on experts or other bare parameters",
    "use_qalora": "QA-LoRA",
}
# These describe the adapter or its training, or matter only together with something that is refused.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("lora_dropout", "merge_weights", "runtime_config", "megatron_config", "megatron_core", "velora_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "qalora_group_size"),
    *("ensure_weight_tying", "fan_in_fan_out"),  # PEFT ignores the second on a Linear.
}
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, change the base's weights.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")

_Rank = Annotated[int, msgspec.Meta(ge=1)]


class PeftConfig(msgspec.Struct, frozen=True):
    """The defaults are PEFT's. A `module` is a name in the model that was trained, without PEFT's prefix."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would apply the module's tensors."""
        named = self.target_modules
        if self.exclude_modules and _is_among(self.exclude_modules, module):
            return False
        if named is None or named == "all-linear":  # PEFT chooses by the model.
            return True
        if isinstance(named, str) or module in named:
            return _is_among(named, module)
        return _is_among(named, module) and self._transforms_layer_of(module)

    def _transforms_layer_of(self, module: str) -> bool:
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not layers:
            return True
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern or []
        for name in list(filter(None, lists)) or ["[^.]*"]:
            if found := _match(rf"(?:.*?\.)??(?:{name})\.(?P<layer>\d+)\..*", module):
                return int(found["layer"]) in layers
        return False


def parse_config(text: bytes) -> PeftConfig:
    """Refuses, by name, whatever is set and would be ignored."""
    if len(text) > MAX_CONFIG_BYTES:
        raise AdapterError(f"{CONFIG_FILE} has more than {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        values = json.loads(text)  # Given bytes, it knows every BOM.
        if not isinstance(values, dict):
            raise ValueError("it must hold a JSON object")
        _refuse_unsupported(values)
        return msgspec.convert(values, PeftConfig, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise AdapterError(f"{CONFIG_FILE} is invalid: {error}") from None


def _refuse_unsupported(values: dict[str, Any]) -> None:
    if (kind := values.pop("peft_type", None)) != "LORA":
        raise AdapterError(f"its peft_type is {kind!r:.80}, and only LORA is supported")
    if (bias := values.pop("bias", None)) not in (None, "none"):
        raise AdapterError(f"training biases is not supported (bias = {bias!r:.80})")
    init = values.pop("init_lora_weights", None)
    if not isinstance(init, bool | None) and str(init).lower() not in _PLAIN_INITS:
        raise AdapterError(
            f"an initialisation that may change the base's weights is not supported (init_lora_weights = {init!r:.80})"
            "; PEFT can save it as a plain LoRA, with path_initial_model_for_weight_conversion"
        )
    for key, value in values.items():
        if value and key not in _HARMLESS and key not in PeftConfig.__struct_fields__:
            feature = _UNSUPPORTED.get(key, "a setting that may change the result")
            raise AdapterError(f"{feature} is not supported ({key:.80} = {value!r:.80})")


def _by_pattern(values: dict[str, Any] | None, module: str, default: float) -> float:
    """That of the first key which, as a regular expression, matches the name's last parts."""
    for key, value in (values or {}).items():
        # Some adapters have a key for every module, and plain names need no compiling.
        last_part = key.rpartition(".")[2]
        if key.replace(".", "_").isidentifier() and not module.endswith(last_part):
            continue
        if _match(rf"(?:.*\.)?(?:{key})", module):
            return float(value)
    return default


def _is_among(names: list[str] | str, module: str) -> bool:
    if isinstance(names, str):
        return bool(_match(names, module))
    return any(module == name or module.endswith(f".{name}") for name in names)


def _match(pattern: str, module: str) -> Any:
    try:
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise ValueError("it is too long")
        # The engine unrolls counted repeats while it compiles, which no timeout covers.
        if math.prod(max(1, int(count)) for count in regex.findall(r"\{(\d+)", pattern)) > MAX_PATTERN_LENGTH:
            raise ValueError("it repeats too often")
        return regex.fullmatch(pattern, module, concurrent=True, timeout=MATCH_SECONDS)
    except (regex.error, ValueError, TimeoutError, RecursionError) as error:
        raise AdapterError(f"{CONFIG_FILE} has a pattern that cannot be used, {pattern!r:.120}: {error}") from None

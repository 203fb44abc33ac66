"""Loads a checkpoint into an ibm-fms model, which Spyre runs, repairing what fms's conversion of the config loses."""

import contextlib
import copy
import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from fms.models import get_model
from fms.models.hf.config_utils import _FMS_MODEL_CONFIG_REGISTRY
from fms.utils import serialization
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.checkpoint import Checkpoint
from worker_svc.checkpoint import check_weights as check_weights
from worker_svc.weights.reader import loading_weights

HEAD = "head.weight"
FMS_FAMILIES = ("llama", "mistral", "granite", "granitemoehybrid", "qwen3")
# fms gives every Granite 4 this padding id, whatever its vocabulary.
GRANITE_4_PAD_ID = 100256


def check_family(checkpoint: Checkpoint) -> None:
    """Refuses what the decoder of cpu and cuda computes, but fms would not."""
    config = checkpoint.config
    family, rope_type = config.model_type, config.rope_parameters.get("rope_type", "default")
    if family not in FMS_FAMILIES:
        feature = f"the architecture {config.architectures[0]}"
    elif rope_type != "default" and (rope_type != "llama3" or checkpoint.is_granite):
        feature = f"the RoPE scaling {rope_type} in {family}"
    else:
        return
    raise StartupError(f"Spyre runs models through ibm-fms, which lacks {feature}; --device cpu and cuda have it")


@torch.no_grad()
def load_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    max_len: int,
    device: str = "cpu",
    as_stored: Mapping[str, Callable[[], Tensor]] | None = None,
    **extra: Any,
) -> Any:
    """The fms model, unfused and in eval mode. `extra` goes to fms's get_model.

    `as_stored` reads the tensors that are not to become floats: the values and scales of quantized layers.
    """
    check_family(checkpoint)
    arguments = _fms_arguments(checkpoint) | {"data_type": dtype, "max_expected_seq_len": max_len, **extra}
    reader = checkpoint.reader(dtype)
    readers = {name: partial(reader.floats, name) for name in reader.tensors} | dict(as_stored or {})
    with loading_weights(dtype, checkpoint.dummy), contextlib.redirect_stdout(io.StringIO()):  # fms prints.
        model = get_model(device_type="meta", **arguments).to_empty(device=device)
        if checkpoint.is_tied:
            model.head.weight = model.base_model.embedding.weight
        # fms swallows whatever goes wrong while it copies a weight. Then the NaN stays, and gives it away.
        for name, weight in model.named_parameters():
            if name.endswith("weight_scale"):
                weight.data = weight.data.float()
            weight.fill_(torch.nan)
        serialization.load_state_dict_into_model(
            model,
            serialization.LazySafetensorsDict(readers),
            arguments["architecture"],
            "hf",
            dtype,
            extra.get("distributed_strategy"),
            initial_device=torch.device(device),
        )
        for name, weight in model.named_parameters():
            if (weight.half() if weight.itemsize == 1 else weight).max().isnan():  # torch has no maximum for FP8.
                raise StartupError(f"the weight {name} was not filled: memory ran out, or the checkpoint holds NaN")
        model.post_init()
    return model.eval().requires_grad_(False)


def _fms_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    config = copy.copy(checkpoint.config)
    config.quantization_config = None  # The caller says which layers it wants.
    arguments: dict[str, Any] = _FMS_MODEL_CONFIG_REGISTRY.hf_config_to_fms_config_params(config, model_path=None)
    arguments.pop("model_path", None)
    rope = config.rope_parameters
    # fms looks for the scaling where transformers 4 kept it, and gives Qwen3's base a name that its model ignores.
    if rope.get("rope_type") == "llama3":
        arguments["rope_scaling"] = dict(rope)
    if config.model_type == "qwen3":
        arguments["rope_theta"] = arguments.pop("rope_base")
    # Otherwise fms's padding id stays. It changes no result, but is part of the graph that a card compiles.
    if config.model_type == "granitemoehybrid" and config.vocab_size <= GRANITE_4_PAD_ID:
        arguments["pad_id"] = -1
    return arguments | {
        # fms truncates the product of this ratio, and then rounds it up to a multiple of 256 in some families.
        "hidden_grow_factor": (checkpoint.mlp_width + 0.5) / config.hidden_size,
        "multiple_of": 1,
        "head_dim": checkpoint.head_dim,
        "tie_heads": checkpoint.is_tied,
        "fused_weights": False,
    }

"""Loads a checkpoint into an ibm-fms model, which Spyre runs, repairing what fms's conversion of the config loses."""

import contextlib
import io
from functools import partial
from typing import Any

import torch
from fms.models import get_model
from fms.models.hf.config_utils import _FMS_MODEL_CONFIG_REGISTRY
from fms.utils import serialization

from steeple.common.settings import StartupError
from worker_svc.checkpoint import Checkpoint
from worker_svc.checkpoint import check_weights as check_weights
from worker_svc.weights.reader import loading_weights

HEAD = "head.weight"


@torch.no_grad()
def load_model(checkpoint: Checkpoint, dtype: torch.dtype, max_len: int, device: str = "cpu", **extra: Any) -> Any:
    """The fms model, unfused and in eval mode. `extra` goes to fms's get_model."""
    arguments = _fms_arguments(checkpoint) | {"data_type": dtype, "max_expected_seq_len": max_len, **extra}
    reader = checkpoint.reader(dtype)
    with loading_weights(dtype, checkpoint.dummy), contextlib.redirect_stdout(io.StringIO()):  # fms prints.
        model = get_model(device_type="meta", **arguments).to_empty(device=device)
        if checkpoint.is_tied:
            model.head.weight = model.base_model.embedding.weight
        # fms swallows whatever goes wrong while it copies a weight. Then the NaN stays, and gives it away.
        for weight in model.parameters():
            weight.fill_(torch.nan)
        serialization.load_state_dict_into_model(
            model,
            serialization.LazySafetensorsDict({name: partial(reader.floats, name) for name in reader.tensors}),
            arguments["architecture"],
            "hf",
            dtype,
            extra.get("distributed_strategy"),
            initial_device=torch.device(device),
        )
        for name, weight in model.named_parameters():
            if weight.max().isnan():
                raise StartupError(f"the weight {name} was not filled: memory ran out, or the checkpoint holds NaN")
        model.post_init()
    return model.eval().requires_grad_(False)


def _fms_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    arguments: dict[str, Any] = _FMS_MODEL_CONFIG_REGISTRY.hf_config_to_fms_config_params(config, model_path=None)
    arguments.pop("model_path", None)
    rope = config.rope_parameters
    # fms looks for the scaling where transformers 4 kept it, and gives Qwen3's base a name that its model ignores.
    if rope.get("rope_type") == "llama3":
        arguments["rope_scaling"] = dict(rope)
    if config.model_type == "qwen3":
        arguments["rope_theta"] = arguments.pop("rope_base")
    return arguments | {
        # fms truncates the product of this ratio, and then rounds it up to a multiple of 256 in some families.
        "hidden_grow_factor": (checkpoint.mlp_width + 0.5) / config.hidden_size,
        "multiple_of": 1,
        "head_dim": checkpoint.head_dim,
        "tie_heads": checkpoint.is_tied,
        "pad_id": -1,  # Otherwise that of another model, which may lie outside this vocabulary.
        "fused_weights": False,
    }

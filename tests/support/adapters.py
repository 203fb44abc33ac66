"""Random LoRA adapters in PEFT's format, and PEFT as the reference for them."""

import json
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import opened
from worker_svc.adapters.peft_reader import PeftReader
from worker_svc.adapters.targets import lora_targets
from worker_svc.settings import MAX_LORA_RANK


def write_adapter(folder, model, rank=16, dtype=torch.bfloat16, seed=0, size=0.05, edit=lambda tensors: None, **config):
    """For any model that a worker can open, without loading it. By default it changes every matrix that it can."""
    generator = torch.Generator().manual_seed(seed)
    wanted = config.get("target_modules")
    tensors, names, taken = {}, set(), set()
    for module, target in reversed(lora_targets(opened(model)).items()):  # A fused module comes before its parts.
        places, name = {placement[:2] for placement in target.placements}, module.rpartition(".")[2]
        if places and not places & taken and (not wanted or name in wanted):
            taken |= places
            names.add(name)
            for matrix, shape in (("A", (rank, target.inputs)), ("B", (target.outputs, rank))):
                values = size * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{module}.lora_{matrix}.weight"] = values.to(dtype)
    edit(tensors)
    usual = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(
        json.dumps(usual | {"target_modules": sorted(names)} | config, indent=2)
    )
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def read_adapter(folder, model, max_rank=MAX_LORA_RANK):
    return PeftReader(lora_targets(opened(model)), max_rank).read(folder)


def save_with_peft(folder, model, auto_class=AutoModelForCausalLM, **config):
    """PEFT makes a random adapter and saves it. Returns PEFT's model, in float32."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    base = auto_class.from_pretrained(model, dtype=torch.float32)
    # PEFT refuses the old torchao that Spyre's FP8 pins, even for a model that has no use for it.
    with patch("peft.tuners.lora.torchao.is_torchao_available", return_value=False):
        adapted = get_peft_model(base, LoraConfig(**{"r": 5, "lora_alpha": 7, "init_lora_weights": False} | config))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval().requires_grad_(False)

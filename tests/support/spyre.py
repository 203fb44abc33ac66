"""What the tests of the Spyre devices share."""

import shutil

import torch

from tests.support.quantized_checkpoints import change_config, change_tensors
from tests.support.stack import ROOT

STAND_INS = ROOT / "tests/support/stand_ins"
EAGER = {"device": "spyre-eager", "max_model_len": 514, "max_num_batched_tokens": 128, "max_num_seqs": 4}


def write_fp8(source, folder, strategy="channel", scale_dtype=torch.bfloat16):
    """The layers' matrices as FP8, in the form of IBM's checkpoints."""

    def edit(tensors):
        for name in [name for name, tensor in tensors.items() if "layers" in name and tensor.dim() == 2]:
            weight = tensors[name].float()
            largest = weight.abs().amax(1, keepdim=True) if strategy == "channel" else weight.abs().max()[None]
            tensors[f"{name}_scale"] = scale = (largest / 440).to(scale_dtype)
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)

    change_tensors(shutil.copytree(source, folder), edit)
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": strategy, "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        "output_activations": None,
    }
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    change_config(folder, config_groups={"group_0": group}, ignore=["lm_head"], **config)
    return folder

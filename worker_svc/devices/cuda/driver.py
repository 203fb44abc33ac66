"""Why torch cannot use an NVIDIA GPU."""

import os
from pathlib import Path

import torch

# It exists wherever a GPU is attached, in a container too.
CONTROL_DEVICE = Path("/dev/nvidiactl")
# The first driver release for each major version of CUDA.
FIRST_DRIVERS = {"12": 525, "13": 580}


def has_unused_gpu() -> bool:
    """For when torch sees none: whether one is attached, and the user has not hidden it."""
    return CONTROL_DEVICE.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def why_no_gpu() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        first_driver = FIRST_DRIVERS.get(torch.version.cuda.partition(".")[0])
        needs = f"driver {first_driver} or later" if first_driver else "a driver for that version"
        return (
            f"no GPU is visible ({str(error).partition('. ')[0]}). torch {torch.__version__} is built for CUDA "
            f"{torch.version.cuda}, and needs {needs} with its libcuda.so on the library path. "
            "With an older driver, install a build of torch for an older CUDA"
        )
    return "no GPU is visible"

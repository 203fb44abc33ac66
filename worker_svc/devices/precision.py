"""The types that a device chose, which change a model's tokens as surely as other weights do."""

import hashlib
from dataclasses import dataclass

import torch

from steeple.common.settings import StartupError
from worker_svc.settings import WorkerSettings
from worker_svc.weights.matrix import FP8


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype | None  # Of the weights that are floats. None leaves each as it is stored.
    cache_dtype: torch.dtype

    def fingerprint(self, of_files: str) -> str:
        return hashlib.sha256(f"{of_files} {self.dtype} {self.cache_dtype}".encode()).hexdigest()


def cuda_cache_dtype(settings: WorkerSettings, dtype: torch.dtype) -> torch.dtype:
    if settings.kv_cache_dtype == "fp8":
        return FP8
    return require_cache_dtype(settings, dtype, "cuda", ", or is fp8")


def require_cache_dtype(
    settings: WorkerSettings, dtype: torch.dtype, device: str, alternative: str = ""
) -> torch.dtype:
    """For a device whose cache can only have the type that it computes in."""
    name = str(dtype).removeprefix("torch.")
    if settings.kv_cache_dtype not in ("auto", name):
        raise StartupError(
            f"--kv-cache-dtype {settings.kv_cache_dtype} is not possible on {device}, "
            f"whose cache has the type that it computes in: {name} (--dtype){alternative}"
        )
    return dtype

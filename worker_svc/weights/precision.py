"""The types that a device chose, which change a model's tokens as surely as other weights do."""

import hashlib
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype | None  # Of the weights that are floats. None leaves each as it is stored.
    cache_dtype: torch.dtype

    def fingerprint(self, of_files: str) -> str:
        return hashlib.sha256(f"{of_files} {self.dtype} {self.cache_dtype}".encode()).hexdigest()

"""`Checkpoint`: a model's config and its unread tensors. opening.py makes one, and description.py announces it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from steeple.common.settings import StartupError
from worker_svc.models.checkpoint.shapes import expected_shapes
from worker_svc.models.families import FAMILIES
from worker_svc.models.family import Family
from worker_svc.models.names import Names
from worker_svc.models.sharding import shard_spec
from worker_svc.models.sharding.cuts import shard_tensors
from worker_svc.models.spec import WHOLE, ModelSpec, Shard
from worker_svc.weights import fp8, mxfp4
from worker_svc.weights.dummy import random_fp8, random_tensor
from worker_svc.weights.file_hashes import WeightFile, hash_files
from worker_svc.weights.gguf.file import Metadata
from worker_svc.weights.reader import WeightReader
from worker_svc.weights.rounding import BITS, can_be_rounded, choose_bits, rounded_tensor
from worker_svc.weights.stored import Stored

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # Or a GGUF file.
    config: Any  # As transformers reads it.
    dummy: bool
    weight_files: tuple[WeightFile, ...] = ()
    # What decides the model's results beside its weights, such as its config, as JSON values.
    identity: Any = None
    tensors: dict[str, Stored] = field(default_factory=dict)
    gguf: Metadata | None = None
    # As its users call it, such as "GPTQ" or "GGUF Q4_K, Q6_K". None for floats.
    quantization: str | None = None
    rounding: str | None = None  # What --quantization asked for.
    has_long_rope: bool = False
    # For an image model, whose text model is all that the rest describes: its whole config.json, and its other tensors.
    outer_config: dict[str, Any] = field(default_factory=dict)
    tower_tensors: dict[str, Stored] = field(default_factory=dict)
    shard: Shard = WHOLE  # The part of the model that `spec` describes and `reader` reads.
    keeps_fp8: bool = False  # Otherwise `reader` widens the FP8 that is stored.

    @cached_property
    def fingerprint(self) -> str:
        """Covers every byte of the weights. A device's `Precision` adds the types that it chose."""
        parts = [self.identity, hash_files(self.weight_files), self.rounding, self.has_long_rope]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def check_unchanged(self) -> None:
        """To be called once the weights are loaded."""
        for file in self.weight_files:
            file.check_unchanged()

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @cached_property
    def spec(self) -> ModelSpec:
        return shard_spec(self._whole_spec, self.shard)

    @cached_property
    def _whole_spec(self) -> ModelSpec:
        return self.family.read_spec(self.config, str(self.folder), self.has_long_rope)

    @property
    def names(self) -> Names:
        return self.family.gguf.names if self.gguf else self.family.names

    @property
    def is_tied(self) -> bool:
        """A head that is stored beside the embedding is used, as transformers does."""
        return bool(self.config.tie_word_embeddings) and f"{self.names.head}.weight" not in self.tensors

    def dtype(self, asked: str) -> torch.dtype:
        return choose_dtype(asked, self.config.dtype)

    def max_model_len(self, asked: int | None) -> int:
        return self.spec.max_model_len(asked)

    def rounded(self, rounding: str) -> "Checkpoint":
        return with_rounding(self, rounding)

    def sharded(self, shard: Shard) -> "Checkpoint":
        return replace(self, shard=shard)

    def with_packed_fp8(self) -> "Checkpoint":
        return replace(self, keeps_fp8=True)

    def derive(self, kind: str, inputs: tuple[object, ...], make: Callable[["Checkpoint"], T]) -> T:
        """What `make` gives. A `CachedCheckpoint` keeps that for the next start."""
        return make(self)

    def expected_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = expected_shapes(self._whole_spec, self.names)
        if self.is_tied:
            del shapes[f"{self.names.head}.weight"]
        return shapes

    def reader(self, dtype: torch.dtype | None) -> WeightReader:
        head = self.names.embedding if self.is_tied else self.names.head
        exact = tuple(f".{module}.weight" for module in self.names.unrounded)
        roundable = {name: shape for name, shape in self.expected_shapes().items() if not name.endswith(exact)}
        tensors = self._tensors_to_load(roundable, f"{head}.weight")
        if self.rounding == "fp8":
            tensors |= self._rounded_to_fp8({name: tensors[name] for name in roundable})
        elif not self.keeps_fp8:
            tensors = fp8.widen_fp8(tensors)
        if self.shard != WHOLE:
            tensors = shard_tensors(tensors, self._whole_spec, self.names, self.shard)
        return WeightReader(tensors, dtype)

    def _tensors_to_load(self, roundable: dict[str, tuple[int, ...]], head: str | None = None) -> dict[str, Stored]:
        """The stored ones, or random ones. int8 and int4 round the float matrices among `roundable`."""
        bits = choose_bits(self.rounding, roundable, head) if self.rounding in BITS else {}
        if self.dummy:
            tensors = {
                name: random_tensor(name, shape, bits.get(name)) for name, shape in self.expected_shapes().items()
            }
        else:
            tensors = self.tensors | {name: rounded_tensor(self.tensors[name], bits[name]) for name in bits}
        return tensors | {name: tensor for name, tensor in self.tensors.items() if tensor.bits}

    def _rounded_to_fp8(self, roundable: dict[str, Stored]) -> dict[str, Stored]:
        """The layers' float matrices. The embedding and the head stay floats, as in published FP8 checkpoints."""
        if any(tensor.format == fp8.FORMAT for tensor in roundable.values()):
            return {}  # What an FP8 checkpoint left as floats is what rounding harms most.
        rounded = {}
        for name, tensor in roundable.items():
            if not tensor.bits and name.startswith(self.names.layers_prefix) and can_be_rounded(tensor.shape):
                rounded[name] = random_fp8(name, tensor.shape) if self.dummy else fp8.rounded_to_fp8(tensor)
        return rounded


def choose_dtype(asked: str, stored: torch.dtype | None) -> torch.dtype:
    dtype = (stored or torch.float32) if asked == "auto" else getattr(torch, asked)
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise StartupError(f"weights of type {dtype} are not supported; choose a --dtype")
    return dtype


def with_rounding(checkpoint: Checkpoint, rounding: str) -> Checkpoint:
    # FP8 can be rounded like other floats. MXFP4 leaves all but the experts as floats.
    if any(tensor.bits and tensor.format != mxfp4.FORMAT for tensor in checkpoint.tensors.values()):
        raise StartupError(f"--quantization is for floats, and this model is quantized: {checkpoint.quantization}")
    return replace(checkpoint, quantization=f"--quantization {rounding}", rounding=rounding)

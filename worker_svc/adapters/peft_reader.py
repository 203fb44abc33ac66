"""Reads a folder in PEFT's format as `LoraWeights` for one base model, and refuses by name what it cannot compute."""

import hashlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker_svc.adapters import AdapterError
from worker_svc.adapters.confinement import open_regular
from worker_svc.adapters.lora import Lora, LoraWeights, Part, narrowed, widened
from worker_svc.adapters.peft_config import CONFIG_FILE, MAX_CONFIG_BYTES, PeftConfig, parse_config
from worker_svc.adapters.targets import Placement, Target
from worker_svc.adapters.tensor_files import PICKLE_FILE, SAFETENSORS_FILE, StoredTensor, list_pickled, list_safetensors
from worker_svc.models.wrappers import is_in_tower, text_name

_PREFIX = "base_model.model."
_TENSOR = re.compile(rf"{re.escape(_PREFIX)}(?P<module>.{{1,300}})\.lora_(?P<matrix>[AB])\.weight")
# What a tensor that is refused belongs to, by a pattern in its name.
_FEATURES = {
    "lora_magnitude_vector": "DoRA",
    "trainable_tokens": "training tokens' embeddings",
    "modules_to_save": "modules_to_save",
    "lm_head": "changing lm_head",
    "embed_tokens|lora_embedding": "changing the embeddings",
    r"\.bias$": "a bias",
    r"\.experts\b|block_sparse_moe|router|mlp\.gate\.|shared_expert_gate": "LoRA on experts or their router",
    r"linear_attn|mamba": "LoRA on this part of this base's recurrent layers",
    "per_layer": "LoRA on per-layer embeddings",
}


class _Module(NamedTuple):
    name: str
    target: Target
    a: StoredTensor
    b: StoredTensor
    scale: float


@dataclass(frozen=True)
class PeftReader:
    targets: dict[str, Target]
    max_rank: int

    def read(self, folder: Path, root: Path | None = None) -> LoraWeights:
        """With `root`, no file is read that does not lie under it."""
        with open_regular(folder / CONFIG_FILE, root) as file:
            config = parse_config(file.read(MAX_CONFIG_BYTES + 1))
        is_pickled = not os.path.lexists(folder / SAFETENSORS_FILE) and os.path.lexists(folder / PICKLE_FILE)
        name = PICKLE_FILE if is_pickled else SAFETENSORS_FILE
        with open_regular(folder / name, root) as file:
            version = _version(file)
            tensors = list_pickled(file) if is_pickled else list_safetensors(file)
            weights = _arrange(self._modules(tensors, config))
            if _version(file) != version:
                raise AdapterError(f"{name} changed while it was being read")
        return weights

    def _modules(self, tensors: dict[str, StoredTensor], config: PeftConfig) -> list[_Module]:
        pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            found = _TENSOR.fullmatch(name)
            if not (found and (text_name(found["module"]) in self.targets or is_in_tower(found["module"]))):
                raise _unsupported(name, is_lora=bool(found))
            if not tensor.is_float:
                raise AdapterError(f"{name} holds {tensor.dtype:.20}, and only F32, F16 and BF16 are supported")
            pairs[found["module"]][found["matrix"]] = tensor
        modules = []
        for name, pair in pairs.items():
            if len(pair) < 2:
                raise AdapterError(f"{name} has only one of lora_A and lora_B")
            if not is_in_tower(name):
                modules.append(self._module(name, pair["A"], pair["B"], config))
            # Training on text leaves zeros in those of a tower's modules that are named like the text model's.
            elif widened(pair["B"].read()).any():
                raise AdapterError(f"LoRA on an image or audio tower is not supported ({name})")
        if not any(module.target.placements for module in modules):
            raise AdapterError("it has no lora_A and lora_B for any matrix that the text model uses")
        return sorted(modules, key=lambda module: module.name)

    def _module(self, name: str, a: StoredTensor, b: StoredTensor, config: PeftConfig) -> _Module:
        target = self.targets[text_name(name)]
        if len(a.shape) != 2 or a.shape[1] != target.inputs or b.shape != (target.outputs, a.shape[0]):
            raise AdapterError(
                f"it is for another base model: {name} has lora_A {list(a.shape)} and lora_B {list(b.shape)}, but "
                f"this model's matrix has {target.inputs} inputs and {target.outputs} outputs"
            )
        rank = a.shape[0]
        if not config.targets(name):
            keys = "target_modules, exclude_modules or layers_to_transform"
            raise AdapterError(f"it has weights for {name}, which its {keys} leave out")
        if rank != config.rank(name):
            raise AdapterError(f"{name} has rank {rank}, but r and rank_pattern say {config.rank(name)}")
        if rank > self.max_rank:
            raise AdapterError(f"{name} has rank {rank}, which is above --max-lora-rank {self.max_rank}")
        scale = config.scale(name)
        if not abs(scale) <= float(np.finfo(np.float32).max):
            raise AdapterError(f"the lora_alpha or alpha_pattern of {name} is not a finite number")
        return _Module(text_name(name), target, a, b, scale)


def _arrange(modules: list[_Module]) -> LoraWeights:
    """Reads the tensors, a site at a time."""
    by_site: dict[int, list[tuple[_Module, Placement]]] = defaultdict(list)
    for module in modules:
        for placement in module.target.placements:
            by_site[placement.site].append((module, placement))
    loras = {site: _lora(by_site[site]) for site in sorted(by_site)}
    digest = hashlib.sha256()
    for site, (a, parts) in loras.items():
        layout = [(part.first_rank, part.first_column, part.b.shape, part.b.dtype.str, part.scale) for part in parts]
        digest.update(repr((site, a.shape, a.dtype.str, layout)).encode())
        for matrix in (a, *(part.b for part in parts)):
            digest.update(matrix.data)
    return LoraWeights(digest.hexdigest(), loras)


def _lora(placed: list[tuple[_Module, Placement]]) -> Lora:
    placed = sorted(placed, key=lambda each: each[1].first_column)
    for (module, placement), (other, following) in pairwise(placed):
        if placement.first_column + len(placement.rows) > following.first_column:
            raise AdapterError(f"it has weights for one matrix twice, as {module.name} and {other.name}")
    a_matrices: list[NDArray[np.float32]] = []
    first_ranks: dict[str, int] = {}  # A fused module has several parts, which share its A.
    parts = []
    for module, placement in placed:
        if module.name not in first_ranks:
            first_ranks[module.name] = sum(map(len, a_matrices))
            a_matrices.append(_finite(module.a, module.name))
        b = narrowed(_finite(module.b, module.name)[placement.rows])
        parts.append(Part(first_ranks[module.name], placement.first_column, b, module.scale))
    return Lora(narrowed(np.concatenate(a_matrices)), tuple(parts))


def _finite(tensor: StoredTensor, module: str) -> NDArray[np.float32]:
    values = widened(tensor.read())
    if not np.isfinite(values).all():
        raise AdapterError(f"the weights of {module} are damaged: they hold NaN or infinity")
    return values


def _unsupported(name: str, is_lora: bool) -> AdapterError:
    for pattern, feature in _FEATURES.items():
        if re.search(pattern, name):
            return AdapterError(f"{feature} is not supported ({name:.300})")
    if is_lora:
        return AdapterError(f"it is for another base model: this one has no matrix for {name}")
    return AdapterError(f"it has the unknown tensor {name:.300}, which would be ignored")


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns

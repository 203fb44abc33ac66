"""A checkpoint behind the start cache. It is opened, and transformers is imported, only for what the cache lacks."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from steeple.common.settings import StartupError
from worker_svc.host.cache_folder import start_cache_folder
from worker_svc.host.code_version import code_version
from worker_svc.host.start_cache import StartCache
from worker_svc.models.checkpoint import Checkpoint, choose_dtype
from worker_svc.models.checkpoint.opening import open_checkpoint
from worker_svc.models.spec import WHOLE, ModelSpec, Shard
from worker_svc.models.transformers_config import small_files
from worker_svc.settings import WorkerSettings
from worker_svc.weights.file_hashes import WeightFile, with_digests
from worker_svc.weights.files import find_files, read_json
from worker_svc.weights.gguf.search import fetch_gguf, is_gguf, part_paths
from worker_svc.weights.safetensors.files import choose_weight_files

T = TypeVar("T")


@dataclass(frozen=True)
class _Outline:
    spec: ModelSpec
    stored_dtype: torch.dtype | None
    is_gguf: bool
    quantization: str | None
    outer_config: dict[str, Any]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_Outline":
        is_gguf = bool(checkpoint.gguf)
        return cls(checkpoint.spec, checkpoint.config.dtype, is_gguf, checkpoint.quantization, checkpoint.outer_config)


class CachedCheckpoint:
    """Has those members of a `Checkpoint` that need no weights. `derive` leads to the rest."""

    dummy = False

    def __init__(self, settings: WorkerSettings, files: list[WeightFile], processor: str, shard: Shard = WHOLE) -> None:
        self._settings = settings
        self.weight_files = files
        self._shard = shard
        self._processor = processor
        self._cache = StartCache(start_cache_folder(), settings.start_cache_size, shard.rank)
        outline = self.derive("outline", (), _Outline.of)
        self._stored_dtype = outline.stored_dtype
        self.spec = outline.spec
        self.gguf = outline.is_gguf
        self.quantization = outline.quantization
        self.outer_config = outline.outer_config

    def dtype(self, asked: str) -> torch.dtype:
        return choose_dtype(asked, self._stored_dtype)

    def max_model_len(self, asked: int | None) -> int:
        return self.spec.max_model_len(asked)

    def check_unchanged(self) -> None:
        for file in self.weight_files:
            file.check_same_content()

    def rounded(self, rounding: str) -> "CachedCheckpoint":
        return CachedCheckpoint(replace(self._settings, quantization=rounding), self.weight_files, self._processor)

    def sharded(self, shard: Shard) -> "CachedCheckpoint":
        return CachedCheckpoint(self._settings, self.weight_files, self._processor, shard)

    def derive(self, kind: str, inputs: tuple[object, ...], make: Callable[[Checkpoint], T]) -> T:
        """What `make` gives, now or at an earlier start. The repr of `inputs` must say all else that it depends on."""

        def make_and_check() -> T:
            value = make(self._opened)
            self.check_unchanged()  # Or the entry would have other weights than its key names.
            return value

        return self._cache.get(self._entry_name(kind, inputs), make_and_check)

    def recall(self, kind: str, inputs: tuple[object, ...], measure: Callable[[], T], holds: Callable[[T], bool]) -> T:
        """A measurement, which is taken again if it no longer `holds`."""
        return self._cache.get(self._entry_name(kind, inputs), measure, holds)

    def _entry_name(self, kind: str, inputs: tuple[object, ...]) -> str:
        settings = self._settings
        # With the times, since the hub's hash is taken on trust: a damaged download must not outlive its repair.
        files = [(file.path.name, file.digest, file.version) for file in self.weight_files]
        options = settings.quantization, settings.max_model_len, self._shard
        key = repr([code_version(), self._processor, files, options, inputs])
        # The folder's name is only for `steeple cache list` to show.
        model = re.sub(r"[^\w.:+-]", "_", os.path.basename(os.path.abspath(settings.model)), flags=re.ASCII)
        return f"{model[-100:] or '_'}/{kind}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    @cached_property
    def _opened(self) -> Checkpoint:
        checkpoint = open_checkpoint(self._settings)
        known = {file.path: file for file in self.weight_files}
        if any(file.path not in known for file in checkpoint.weight_files):  # A branch on the hub has moved on.
            raise StartupError(f"{self._settings.model} changed while it was being loaded; start again")
        weight_files = tuple(known[file.path] for file in checkpoint.weight_files)
        return replace(checkpoint, weight_files=weight_files, shard=self._shard)


AnyCheckpoint = Checkpoint | CachedCheckpoint


def open_cached_checkpoint(settings: WorkerSettings, processor: str) -> CachedCheckpoint:
    """Entries are shared only between hosts that give the same `processor`."""
    try:
        files = _files_at_hand(settings)
    except StartupError:
        # This downloads the weights once the config has passed its checks, or else says best what is wrong.
        open_checkpoint(settings)
        files = _files_at_hand(settings)
    return CachedCheckpoint(settings, with_digests(files), processor)


def _files_at_hand(settings: WorkerSettings) -> list[WeightFile]:
    """All that `open_checkpoint` and `describe` may read. Safetensors weights are not downloaded for it."""
    if is_gguf(settings.model):
        return [WeightFile.at(path) for path in part_paths(fetch_gguf(settings.model, settings.revision))]
    files = find_files(settings.model, settings.revision)
    if "config.json" not in files:
        raise StartupError(f"{settings.model} has no config.json")
    names = small_files(files)
    folder = files.fetch(names)
    # A folder may hold other JSON files, which are none of the model's business.
    names = [name for name in names if os.access(folder / name, os.R_OK)]
    names += choose_weight_files(files, read_json(folder / "config.json"))
    return [WeightFile.at(folder / name) for name in names]

"""Reads --lora-modules at the start, and makes the registry once there is a device to pack them for."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import structlog

from steeple.common.settings import StartupError
from worker_svc.adapters import AdapterError
from worker_svc.adapters.lora import LoraWeights
from worker_svc.adapters.peft_config import CONFIG_FILE
from worker_svc.adapters.peft_reader import PeftReader
from worker_svc.adapters.registry import AdapterRegistry
from worker_svc.adapters.targets import lora_targets
from worker_svc.adapters.tensor_files import PICKLE_FILE, SAFETENSORS_FILE
from worker_svc.models.cached_checkpoint import AnyCheckpoint
from worker_svc.settings import CUDA_LORA_RANK, CUDA_MAX_LORAS, MAX_LORA_RANK, WorkerSettings
from worker_svc.settings.lora import lora_modules
from worker_svc.step.adapter import Adapter
from worker_svc.weights.files import find_files

log = structlog.get_logger()


class StartupAdapters:
    """To be made before the device, so that a bad adapter ends the start early, and the KV pool counts their memory."""

    def __init__(self, settings: WorkerSettings, checkpoint: AnyCheckpoint) -> None:
        self._targets = checkpoint.derive("lora-targets", (), lora_targets)
        reader = PeftReader(self._targets, settings.max_lora_rank or MAX_LORA_RANK)
        self._unpacked = {name: _read(reader, name, path) for name, path in lora_modules(settings).items()}
        # With the defaults of --max-loras and --max-lora-rank filled in.
        self.settings = _with_limits(settings, list(self._unpacked.values()))

    def registry(self, pack: Callable[[LoraWeights], Adapter]) -> AdapterRegistry:
        root = self.settings.lora_dir
        reader = PeftReader(self._targets, self.settings.max_lora_rank or MAX_LORA_RANK)
        registry = AdapterRegistry(lambda folder: pack(reader.read(folder, root)), root)
        for name in list(self._unpacked):
            try:
                registry.add(name, pack(self._unpacked.pop(name)))
            except (AdapterError, MemoryError) as error:
                raise _refused(name, error) from None
        return registry


def _with_limits(settings: WorkerSettings, known: list[LoraWeights]) -> WorkerSettings:
    """A GPU sets memory aside for them. Without --lora-dir, no more than the known adapters need."""
    if settings.device != "cuda":
        return settings
    ranks = [weights.rank for weights in known]
    if settings.lora_dir:
        ranks += [CUDA_LORA_RANK] * CUDA_MAX_LORAS
    max_loras = settings.max_loras or min(len(ranks), CUDA_MAX_LORAS)
    return replace(settings, max_loras=max_loras, max_lora_rank=settings.max_lora_rank or max(ranks, default=1))


def _read(reader: PeftReader, name: str, path: str) -> LoraWeights:
    try:
        weights = reader.read(_fetch(path))
    except (AdapterError, StartupError, MemoryError, OSError) as error:
        raise _refused(f"{name}={path}", error) from None
    log.info("adapter_loaded", name=name, path=path, rank=weights.rank, fingerprint=weights.fingerprint)
    return weights


def _fetch(path: str) -> Path:
    if path.startswith(("/", ".", "~")) and not Path(path).expanduser().is_dir():
        raise AdapterError("it is not a folder")
    files = find_files(path)
    if CONFIG_FILE not in files:
        raise AdapterError(f"it has no {CONFIG_FILE}")
    weight_files = [name for name in (SAFETENSORS_FILE, PICKLE_FILE) if name in files]
    return files.fetch([CONFIG_FILE, *weight_files[:1]])


def _refused(adapter: str, error: Exception) -> StartupError:
    return StartupError(f"--lora-modules {adapter}: {str(error) or 'the host ran out of memory'}")

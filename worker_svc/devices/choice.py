"""Picks the device, and opens it. A device is a folder here with an `open_device` function."""

from importlib import import_module

import structlog
from torch.cuda import is_available as has_gpu

from steeple.common.settings import StartupError
from worker_svc.devices import Device
from worker_svc.devices.cuda.gpu import has_unused_gpu, why_no_gpu
from worker_svc.devices.group import ALONE, Group
from worker_svc.devices.pool import NO_IMAGES, ImageDemand
from worker_svc.models.cached_checkpoint import AnyCheckpoint
from worker_svc.settings import WorkerSettings

log = structlog.get_logger()


def open_device(
    settings: WorkerSettings,
    checkpoint: AnyCheckpoint,
    draft: AnyCheckpoint | None = None,
    images: ImageDemand = NO_IMAGES,
    group: Group = ALONE,
) -> Device:
    """Its KV pool leaves room for the `draft` model, with as many blocks, and for the `images`.

    In a `group`, it is one rank's, and the checkpoint is that rank's shard.
    """
    folder = choose_device(settings).partition("-")[0]
    module = import_module(f"worker_svc.devices.{folder}")
    device: Device = module.open_device(settings, checkpoint, draft, images, group)
    return device


def choose_device(settings: WorkerSettings) -> str:
    """The device's name. Flags that are for another device are refused."""
    name = _best_device() if settings.device == "auto" else settings.device
    folder = name.partition("-")[0]
    if folder != "spyre" and settings.max_batch_tkv:
        raise StartupError(f"--max-batch-tkv is for --device spyre and spyre-eager, not {name}")
    if folder != "cuda" and (flags := _cuda_flags(settings)):
        advice = "; use int8" if name == "cpu" and flags[0].endswith(" fp8") else ""
        raise StartupError(f"{flags[0]} is for --device cuda, not {name}{advice}")
    if folder == "cuda" and settings.cpu_kernels != "auto":
        raise StartupError("--cpu-kernels is for --device cpu, not cuda")
    return name


def _cuda_flags(settings: WorkerSettings) -> list[str]:
    """The flags that were given and that only cuda takes."""
    is_given = {
        "--enforce-eager": settings.enforce_eager,
        "--gpu-memory-utilization": settings.gpu_memory_utilization,
        "--cuda-kernels": settings.cuda_kernels != "auto",
        "--quantization fp8": settings.quantization == "fp8",
        "--kv-cache-dtype fp8": settings.kv_cache_dtype == "fp8",
    }
    return [flag for flag in is_given if is_given[flag]]


def _best_device() -> str:
    if has_gpu():
        return "cuda"
    if has_unused_gpu():
        log.error("THIS HOST HAS AN NVIDIA GPU, BUT THE WORKER RUNS ON THE CPU", cause=why_no_gpu())
    return "cpu"

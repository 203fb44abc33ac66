"""Which starts go through the start cache, and how they skip most of the warm-up."""

import torch

from steeple.v1.scheduler_pb2 import TimedStep
from worker_svc.devices import Device
from worker_svc.devices.cpu import use_tuned_kernels
from worker_svc.devices.timing import time_steps
from worker_svc.models.cached_checkpoint import AnyCheckpoint, CachedCheckpoint, open_cached_checkpoint
from worker_svc.models.checkpoint.opening import open_checkpoint
from worker_svc.settings import WorkerSettings

# Step costs that are this many times what a step takes now were measured on a busy host.
MAX_SLOWDOWN = 1.3


def open_model(settings: WorkerSettings) -> AnyCheckpoint:
    """Only the tuned CPU path has weights that can be used straight from a mapped file."""
    if settings.device.startswith("spyre"):
        from worker_svc.devices.spyre.fms_model import check_family

        return open_checkpoint(settings, before_download=check_family)
    is_tuned = settings.device == "cpu" and use_tuned_kernels(settings.cpu_kernels)
    if is_tuned and settings.start_cache_size and settings.load_format != "dummy":
        return open_cached_checkpoint(settings, _processor())
    return open_checkpoint(settings)


def warm_up(device: Device, checkpoint: AnyCheckpoint, num_ranks: int = 1) -> list[TimedStep]:
    if not isinstance(checkpoint, CachedCheckpoint):
        return device.warm_up()
    (decode,) = time_steps(device, [1])

    def holds(steps: list[TimedStep]) -> bool:
        return steps[0].seconds < MAX_SLOWDOWN * decode.seconds

    inputs = num_ranks, torch.get_num_threads(), device.precision, device.max_microbatch_tokens
    return checkpoint.recall("step-costs", inputs, device.warm_up, holds)


def _processor() -> str:
    """Weights are packed for the kernels' instruction set."""
    from worker_svc.devices.cpu.compiling import FEATURES

    return " ".join(sorted(FEATURES))

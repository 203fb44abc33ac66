"""IBM Spyre, through the fms forward. `spyre-eager` runs the same plans and tensors on the CPU, uncompiled."""

import sys
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import structlog
import torch
from torch import Tensor

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import TimedStep, WorkerLimits
from worker_svc.devices.group import Group
from worker_svc.devices.pool import CacheDemand, ImageDemand, host_pool_sizes, host_room
from worker_svc.devices.precision import Precision, require_cache_dtype
from worker_svc.devices.spyre import fp8
from worker_svc.devices.spyre.fms_model import check_family
from worker_svc.devices.spyre.limits import CompiledSizes, choose_shapes, doubts, holds_fp8
from worker_svc.devices.spyre.rank import SpyreRank, open_follower, weight_dtype
from worker_svc.host.followers import Followers
from worker_svc.host.resources import available_memory
from worker_svc.host.spyre import may_relay
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.settings import WorkerSettings
from worker_svc.step.batch import Batch

log = structlog.get_logger()


class SpyreDevice:
    # A step is never cut. One that is too wide is refused.
    max_microbatch_tokens = sys.maxsize

    def __init__(
        self, settings: WorkerSettings, checkpoint: Checkpoint, draft: None, images: ImageDemand, group: Group
    ) -> None:
        """It is given the whole model and no group, since fms shards the model itself."""
        check_family(checkpoint)
        self.precision = _precision(settings, checkpoint)
        shapes = choose_shapes(settings, checkpoint)
        log.info("spyre_shapes", **asdict(shapes))
        if settings.device == "spyre":
            for doubt in doubts(shapes, checkpoint):
                log.warning("spyre_shape_doubtful", reason=doubt)
        self._dtype = weight_dtype(settings)
        self._followers = _start_followers(settings, checkpoint, shapes) if shapes.ranks > 1 else None
        rendezvous = self._followers.rendezvous if self._followers else None
        self.rank = SpyreRank(settings, checkpoint, shapes, 0, rendezvous)
        demand = CacheDemand(shapes.max_model_len, shapes.max_num_seqs, self.rank.block_bytes * shapes.ranks)
        num_blocks = shapes.num_blocks or host_pool_sizes(settings, demand, available_memory()).blocks
        self._on_every_rank("allocate_cache", num_blocks)
        self.limits = WorkerLimits(
            device=settings.device,
            max_model_len=shapes.max_model_len,
            max_num_seqs=shapes.max_num_seqs,
            max_num_batched_tokens=shapes.chunk,
            num_blocks=num_blocks,
            fixed_shapes=True,
            max_batch_tkv=shapes.max_batch_tkv,
            image_cache_tokens=images.cache_tokens(host_room(settings, available_memory()).most),
        )

    def warm_up(self) -> list[TimedStep]:
        return list(self._on_every_rank("warm_up"))

    def forward(self, batch: Batch) -> Tensor:
        if batch.images:  # A view would be pickled for the followers with all of its image, and in float32.
            features = batch.images.features.to(self._dtype, copy=True)
            batch = replace(batch, images=batch.images._replace(features=features))
        logits: Tensor = self._on_every_rank("forward", batch)
        return logits

    def _on_every_rank(self, method: str, *arguments: Any) -> Any:
        if self._followers:
            self._followers.send(method, *arguments)
        return getattr(self.rank, method)(*arguments)


open_device = SpyreDevice


def _start_followers(settings: WorkerSettings, checkpoint: Checkpoint, shapes: CompiledSizes) -> Followers:
    # The very files that rank 0 found, whatever the hub has by now.
    pinned = replace(settings, model=str(checkpoint.folder), revision=None)
    open_rank = partial(open_follower, pinned, shapes, torch.get_num_threads())
    return Followers(open_rank, [{}] * (shapes.ranks - 1), settings.log_level, may_relay(settings))


def _precision(settings: WorkerSettings, checkpoint: Checkpoint) -> Precision:
    if holds_fp8(checkpoint):
        fp8.check_fp8(checkpoint)
        if settings.kv_cache_dtype != "auto":
            raise StartupError(f"--kv-cache-dtype {settings.kv_cache_dtype} is not possible: this model's cache is FP8")
        return Precision(weight_dtype(settings), cache_dtype=fp8.DTYPE)
    if checkpoint.quantization or checkpoint.gguf:
        kind = f"quantized weights ({checkpoint.quantization})" if checkpoint.quantization else "GGUF files"
        raise StartupError(f"--device {settings.device} does not run {kind}; give it float or FP8 safetensors")
    dtype = require_cache_dtype(settings, weight_dtype(settings), settings.device)
    # Left to itself, spyre-eager widens the checkpoint's values and computes in float32, just as cpu does.
    is_like_cpu = settings.device == "spyre-eager" and settings.dtype == "auto"
    return Precision(checkpoint.dtype("auto") if is_like_cpu else dtype, cache_dtype=dtype)

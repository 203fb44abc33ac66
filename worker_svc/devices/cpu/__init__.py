"""The CPU: weights as stored, float32 or integer arithmetic, and a KV pool sized from the memory that is left."""

import platform
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import structlog
import torch
from torch import Tensor

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import TimedStep, WorkerLimits
from worker_svc.adapters.lora import LoraWeights
from worker_svc.devices import CacheView
from worker_svc.devices.group import Group
from worker_svc.devices.pool import (
    CacheDemand,
    CachePlan,
    ImageDemand,
    choose_state_sizes,
    host_pool_sizes,
    host_room,
)
from worker_svc.devices.precision import Precision
from worker_svc.devices.timing import time_steps
from worker_svc.devices.torch_ops import TorchOps, allocate_layer
from worker_svc.host.resources import available_memory
from worker_svc.models.cached_checkpoint import AnyCheckpoint
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.decoder import Decoder
from worker_svc.models.decoder.ops import Ops, count_sites
from worker_svc.models.kv_cache import allocate_cache, allocate_states, arrays_by_pool, block_bytes, state_bytes
from worker_svc.settings import WorkerSettings
from worker_svc.step.adapter import Adapter
from worker_svc.step.batch import Batch
from worker_svc.weights.reader import loading_weights

log = structlog.get_logger()

MAX_NUM_SEQS = 64
MAX_NUM_BATCHED_TOKENS = 512
MAX_MICROBATCH_TOKENS = 256


class CpuDevice:
    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: AnyCheckpoint,
        draft: AnyCheckpoint | None,
        images: ImageDemand,
        group: Group,
    ) -> None:
        max_len = checkpoint.max_model_len(settings.max_model_len)
        self.max_microbatch_tokens = settings.max_microbatch_tokens or MAX_MICROBATCH_TOKENS
        self.precision = _precision(settings, checkpoint)
        tuned = use_tuned_kernels(settings.cpu_kernels)
        spec = self._spec = checkpoint.spec
        # The tuned kernels give the same bits on every processor, and torch's do not.
        self._kernels = "tuned" if tuned else f"portable {torch.backends.cpu.get_cpu_capability()}"
        make_ops: Callable[[], Ops[Any, Any, Any, Any]] = partial(TorchOps, spec, group)
        allocate: Callable[..., tuple[Any, Any]] = allocate_layer
        zeros: Callable[[tuple[int, ...]], Any] = torch.zeros
        self.pack_adapter: Callable[[LoraWeights], Adapter] = lambda weights: weights
        if tuned:
            from worker_svc.devices.cpu.collectives import Collectives
            from worker_svc.devices.cpu.lora import pack_adapter
            from worker_svc.devices.cpu.memory import pages
            from worker_svc.devices.cpu.ops import Replay, TunedOps, allocate_pages

            collectives = Collectives(group, spec, self.max_microbatch_tokens) if spec.shard.size > 1 else None
            make_ops = partial(TunedOps, spec, images.depth, settings.serves_adapters, collectives)
            self.pack_adapter = partial(pack_adapter, num_sites=count_sites(spec))
            allocate = allocate_pages
            zeros = partial(pages, dtype="float32")
        with loading_weights(self.precision.dtype, checkpoint.dummy):
            self.decoder = _load_decoder(checkpoint, make_ops, self.precision.dtype, max_len)

        self.limits = WorkerLimits(
            device="cpu",
            max_model_len=max_len,
            max_num_seqs=settings.max_num_seqs or MAX_NUM_SEQS,
            max_num_batched_tokens=settings.max_num_batched_tokens or MAX_NUM_BATCHED_TOKENS,
        )
        plan = group.decide(partial(self._plan_cache, settings, draft, images))
        self.limits.MergeFrom(plan.limits(spec))
        self.cache = allocate_cache(spec, partial(allocate, dtype=self.precision.cache_dtype), *plan.pools)
        self.cache.states = allocate_states(spec, zeros, plan.states)
        self.forward: Callable[[Batch], Tensor] = self._forward_eagerly
        if tuned:
            self.forward = Replay(self.decoder.forward, spec, self.cache)
        log.info("kv_pool", **plan.pools._asdict(), megabytes=plan.num_bytes >> 20, tuned_kernels=tuned)

    def warm_up(self) -> list[TimedStep]:
        # A few tokens take hardly longer than 1, since they all wait for the weights. 6 fill one tile of the matmul.
        return time_steps(self, [1, 3, 6, 32])

    def view_cache(self) -> CacheView:
        return CacheView(arrays_by_pool(self._spec, self.cache, bool(self.limits.num_window_blocks)), self._kernels)

    def _plan_cache(self, settings: WorkerSettings, draft: AnyCheckpoint | None, images: ImageDemand) -> CachePlan:
        spec = self._spec
        draft_bytes = block_bytes(draft.spec, _precision(settings, draft).cache_dtype) if draft else 0
        demand = CacheDemand.of(self.limits, spec, self.precision.cache_dtype, draft_bytes)
        free_bytes = available_memory() // spec.shard.size
        room = host_room(settings, free_bytes)
        image_tokens = images.cache_tokens(room.most)
        image_bytes = images.bytes_with(image_tokens)
        states = choose_state_sizes(settings, spec, demand, room.after_taking(image_bytes))
        demand = replace(demand, num_seqs=states.num_live)
        pools = host_pool_sizes(settings, demand, free_bytes, image_bytes + state_bytes(spec, states))
        return CachePlan(demand, pools, states, image_tokens)

    def _forward_eagerly(self, batch: Batch) -> Tensor:
        logits: Tensor = self.decoder.forward(batch, self.cache)
        return logits


open_device = CpuDevice


def _load_decoder(
    checkpoint: AnyCheckpoint, make_ops: Callable[[], Ops[Any, Any, Any, Any]], dtype: torch.dtype | None, max_len: int
) -> Decoder[Any, Any, Any, Any]:
    def pack(opened: Checkpoint) -> Decoder[Any, Any, Any, Any]:
        decoder = Decoder(opened, make_ops(), dtype, max_len)
        del decoder.ops  # All the rest is plain data, which the start cache can keep.
        return decoder

    decoder = checkpoint.derive("weights", (dtype, max_len), pack)
    decoder.ops = make_ops()
    return decoder


def float_dtype(settings: WorkerSettings, checkpoint: AnyCheckpoint) -> torch.dtype | None:
    """For the weights. A GGUF file has no one type: its norms are float32 whatever its matrices are."""
    return None if checkpoint.gguf and settings.dtype == "auto" else checkpoint.dtype(settings.dtype)


def _precision(settings: WorkerSettings, checkpoint: AnyCheckpoint) -> Precision:
    dtype = float_dtype(settings, checkpoint)
    if settings.kv_cache_dtype != "auto":
        return Precision(dtype, getattr(torch, settings.kv_cache_dtype))
    return Precision(dtype, torch.float16 if checkpoint.quantization else torch.float32)


def use_tuned_kernels(choice: str) -> bool:
    vectors = platform.machine() == "aarch64" or torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    available = vectors and platform.libc_ver()[0] == "glibc" and find_spec("numba") is not None
    if choice == "tuned" and not available:
        raise StartupError("--cpu-kernels tuned needs aarch64 or x86-64 with AVX2, glibc and numba")
    return available and choice != "portable"

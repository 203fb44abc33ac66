"""Loads the model onto a GPU, sizes the KV pool, and runs each batch as the graph of its bucket."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import structlog
import torch
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE
from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import TimedStep, WorkerLimits
from steeple.v1.worker_pb2 import Admission, Sampling
from worker_svc.adapters.lora import LoraWeights
from worker_svc.adapters.targets import lora_targets
from worker_svc.devices import CacheView
from worker_svc.devices.cuda.attention import allocate_layer
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.kernel_choice import choose_by_timing, use_scaled_mm
from worker_svc.devices.cuda.layout import Layout
from worker_svc.devices.cuda.lora import LoraSlots, SlotShape
from worker_svc.devices.cuda.memory import (
    GRAPHS_BYTES,
    NCCL_BYTES,
    Memory,
    does_not_fit,
    gibibytes,
    pool_sizes,
    room,
    weight_bytes,
)
from worker_svc.devices.cuda.ops import CudaOps
from worker_svc.devices.group import ALONE, Group
from worker_svc.devices.pool import NO_IMAGES, CacheDemand, CachePlan, ImageDemand, Room, choose_state_sizes
from worker_svc.devices.precision import Precision, cuda_cache_dtype
from worker_svc.devices.timing import time_steps
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.decoder import Decoder
from worker_svc.models.kv_cache import allocate_cache, allocate_states, arrays_by_pool, block_bytes, state_bytes
from worker_svc.sampling.fused import fused_sample
from worker_svc.sampling.sampler import logprobs
from worker_svc.settings import CUDA_LORA_RANK, CUDA_MAX_LORAS, WorkerSettings
from worker_svc.settings.speculative_config import max_draft_tokens
from worker_svc.step.adapter import Adapter
from worker_svc.step.batch import Batch
from worker_svc.step.pending import Pending
from worker_svc.step.slot import Slot
from worker_svc.step.states import StateSizes
from worker_svc.weights.reader import loading_weights

log = structlog.get_logger()

MAX_NUM_SEQS = 256
MAX_NUM_BATCHED_TOKENS = 2048
MAX_MICROBATCH_TOKENS = 2048


class CudaDevice:
    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        gpu: Gpu,
        draft: Checkpoint | None = None,
        images: ImageDemand = NO_IMAGES,
        group: Group = ALONE,
    ) -> None:
        self._settings = settings
        self._gpu = gpu
        self._spec = checkpoint.spec
        self.limits = WorkerLimits(
            device="cuda",
            max_model_len=checkpoint.max_model_len(settings.max_model_len),
            max_num_seqs=settings.max_num_seqs or MAX_NUM_SEQS,
            max_num_batched_tokens=settings.max_num_batched_tokens or MAX_NUM_BATCHED_TOKENS,
        )
        self.max_microbatch_tokens = min(
            settings.max_microbatch_tokens or MAX_MICROBATCH_TOKENS, self.limits.max_num_batched_tokens
        )
        dtype = _dtype(settings, checkpoint)
        self.precision = Precision(dtype, cache_dtype=cuda_cache_dtype(settings, dtype))
        weights = weight_bytes(checkpoint, dtype)
        before = gpu.memory()
        if weights > room(settings, before):
            raise does_not_fit(f"the weights need {gibibytes(weights)}", settings, before)
        max_drafts = max_draft_tokens(settings)
        try:
            self._loras = self._allocate_loras(checkpoint, dtype, weights) if settings.serves_adapters else None
            self.ops = CudaOps(
                checkpoint.spec,
                dtype,
                gpu,
                self.limits,
                self.max_microbatch_tokens,
                max_drafts,
                images.depth,
                self._loras,
                group,
            )
            with loading_weights(dtype, checkpoint.dummy):
                self._decoder = Decoder(checkpoint.with_packed_fp8(), self.ops, dtype, self.limits.max_model_len)
            self._choose_kernels(dtype, checkpoint.rounding == "fp8", group)
            self._allocate_pool(draft, images, group)
            self._passes = self._prepare(self.ops.inputs.layouts)
        except torch.OutOfMemoryError:
            step = f"a step of {self.max_microbatch_tokens} tokens (--max-microbatch-tokens)"
            what = f"the GPU ran out of memory for {gibibytes(weights)} of weights, the KV cache and {step}"
            raise does_not_fit(what, settings, gpu.memory()) from None

    def warm_up(self) -> list[TimedStep]:
        # A timed row has the same block numbers in both pools.
        num_blocks = min(self.limits.num_blocks, self.limits.num_window_blocks or self.limits.num_blocks)
        capacity = (num_blocks - 1) * BLOCK_SIZE
        return time_steps(self, [min(size, capacity) for size in (1, 64, 256, self.max_microbatch_tokens)])

    def forward(self, batch: Batch) -> Tensor:
        parts = []
        for part in batch.adapter_passes(self._loras.count) if self._loras else (batch,):
            self._passes[self.ops.layout(part, self.cache.states)]()
            # A copy, since the step's next pass writes to the same buffer.
            parts.append(self.ops.logits_buffer[: int(part.wants_logits.sum())].clone())
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def pack_adapter(self, weights: LoraWeights) -> Adapter:
        assert self._loras
        return self._loras.pack(weights)

    def feed(self, tokens: Tensor) -> None:
        self.ops.fed_tokens[: len(tokens)].copy_(tokens)

    def read_back(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        return self._gpu.read_back(tensors)

    def view_cache(self) -> CacheView:
        arrays = arrays_by_pool(self._spec, self.cache, bool(self.limits.num_window_blocks))
        kernels = f"cuda {self._gpu.name} triton {version('triton')}"
        if self._settings.cuda_kernels == "timed":
            kernels += " timed"
        return CacheView(arrays, kernels, self._gpu.copying, self._gpu.wait_for_steps)

    def _allocate_loras(self, checkpoint: Checkpoint, dtype: torch.dtype, weights: int) -> LoraSlots:
        settings = self._settings
        count = settings.max_loras or CUDA_MAX_LORAS
        rank = settings.max_lora_rank or CUDA_LORA_RANK
        shape = SlotShape(lora_targets(checkpoint).values(), rank)
        size = count * shape.num_elements * dtype.itemsize
        if weights + size > room(settings, memory := self._gpu.memory()):
            flags = f"--max-loras {count} with --max-lora-rank {rank}"
            raise does_not_fit(
                f"{flags} needs {gibibytes(size)} beside {gibibytes(weights)} of weights", settings, memory
            )
        log.info("lora_slots", max_loras=count, max_lora_rank=rank, megabytes=size >> 20)
        return LoraSlots(shape, count, dtype, self._gpu)

    def _choose_kernels(self, dtype: torch.dtype, rounds_activations: bool, group: Group) -> None:
        matrices = self.ops.packed_matrices
        if rounds_activations:
            use_scaled_mm(matrices, self._gpu, group)
        if self._settings.cuda_kernels == "timed":
            self._allocate_cache([1], StateSizes())
            self._decoder.forward(self.ops.inputs.layouts[-1], self.cache)  # Each matrix learns its widest batch.
            choose_by_timing(matrices, dtype, self._settings, self._gpu, group)

    def _allocate_cache(self, pools: Sequence[int], states: StateSizes) -> None:
        device = self._gpu.device
        allocate = partial(allocate_layer, dtype=self.precision.cache_dtype, device=device)
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        self.cache = allocate_cache(self._spec, allocate, *pools)
        self.cache.states = allocate_states(self._spec, zeros, states)

    def _allocate_pool(self, draft: Checkpoint | None, images: ImageDemand, group: Group) -> None:
        """Sizes the pool from what is free after a trial of the widest pass and the costliest sampling."""
        gpu = self._gpu
        spec = self._spec
        limits = self.limits
        self._allocate_cache([1], StateSizes())
        gpu.release_unused()
        trial = self._prepare(self.ops.inputs.layouts[-1:])
        logits = self.ops.logits_buffer[: limits.max_num_seqs].clone()
        penalized = Admission(token_ids=[0], prompt_len=1, sampling=Sampling(top_p=1, repetition_penalty=2))
        slots = [Slot.admit(penalized) for _ in logits]
        fused_sample(logits, slots)
        logprobs(logits.clone(), [0] * len(logits), [1] * len(logits))
        memory = min(group.gather_objects(gpu.memory()), key=partial(room, self._settings))
        del trial, logits, slots  # The trial's graph holds the address of the one-block cache, so it cannot be kept.
        gpu.release_unused()
        plan = group.decide(partial(self._plan_cache, memory, draft, images))
        limits.MergeFrom(plan.limits(spec))
        self._allocate_cache(plan.pools, plan.states)
        log.info("kv_pool", gpu=gpu.name, **plan.pools._asdict(), megabytes=plan.num_bytes >> 20)

    def _plan_cache(self, memory: Memory, draft: Checkpoint | None, images: ImageDemand) -> CachePlan:
        spec = self._spec
        dtype = self.precision.cache_dtype
        if spec.shard.size > 1:
            memory = memory.after_taking(NCCL_BYTES)
        if draft:  # Its buffers and graphs get an allowance too. Its floats have 16 bits, whatever the cache has.
            memory = memory.after_taking(weight_bytes(draft, torch.bfloat16) + 3 * GRAPHS_BYTES)
        image_tokens = images.cache_tokens(room(self._settings, memory))
        memory = memory.after_taking(images.bytes_with(image_tokens))
        demand = CacheDemand.of(self.limits, spec, dtype, block_bytes(draft.spec, dtype) if draft else 0)
        most = room(self._settings, memory)
        sizes = choose_state_sizes(self._settings, spec, demand, Room(most, most, most))
        demand = replace(demand, num_seqs=sizes.num_live)
        pools = pool_sizes(self._settings, demand, memory.after_taking(state_bytes(spec, sizes)))
        return CachePlan(demand, pools, sizes, image_tokens)

    def _prepare(self, layouts: list[Layout[Tensor]]) -> dict[Layout[Tensor], Callable[[], object]]:
        """Warms up and captures. It must come before any batch, while the inputs are all padding."""
        layouts = sorted(layouts, key=lambda layout: -len(layout.token_ids))
        forward = partial(self._decoder.forward, cache=self.cache)
        passes: Sequence[Callable[[], object]] = [partial(forward, layout) for layout in layouts]
        if self._settings.enforce_eager:
            passes[0]()
        else:
            passes = self._gpu.capture(passes)
        return dict(zip(layouts, passes, strict=True))


def _dtype(settings: WorkerSettings, checkpoint: Checkpoint) -> torch.dtype:
    if (dtype := checkpoint.dtype(settings.dtype)) != torch.float32:
        return dtype
    if settings.dtype != "auto":
        raise StartupError("--dtype float32 is for --device cpu; cuda computes in bfloat16 or float16")
    log.warning("weights_rounded", stored="float32", used="bfloat16")
    return torch.bfloat16

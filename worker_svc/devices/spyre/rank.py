"""One rank's share of the model and the cache. Every rank runs every step, on the same inputs."""

import random
from datetime import timedelta
from time import perf_counter
from typing import Any

import fms.utils.spyre.paged  # noqa: F401  Registers spyre_paged_attn.
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE
from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import TimedStep
from worker_svc.batch import Batch
from worker_svc.checkpoint import Checkpoint
from worker_svc.devices.cpu import use_tuned_kernels
from worker_svc.devices.spyre import fast_attention
from worker_svc.devices.spyre.card import SpyreRuntime, mark
from worker_svc.devices.spyre.inputs import pad
from worker_svc.devices.spyre.limits import CompiledSizes
from worker_svc.devices.timing import lone_row
from worker_svc.loading import load_model
from worker_svc.settings import WorkerSettings

WARM_UP_TOKENS = 42
# Ranks wait for each other this long, since compiling is slow. A rank's death is noticed at once, by other means.
GROUP_TIMEOUT = timedelta(minutes=60)


class _Float32Logits(torch.nn.Module):
    """The cast is part of the compiled graph; after it, the logits would cross from the card in 16 bits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
        logits, cache = self.model(input_ids, **arguments)
        return logits.float(), cache


def weight_dtype(settings: WorkerSettings) -> torch.dtype:
    if settings.device == "spyre" and settings.dtype not in ("auto", "float16"):
        raise StartupError(f"a card takes float16 weights, not --dtype {settings.dtype}")
    default = "float16" if settings.device == "spyre" else "float32"
    dtype: torch.dtype = getattr(torch, default if settings.dtype == "auto" else settings.dtype)
    return dtype


class Rank:
    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint, shapes: CompiledSizes, rank: int = 0) -> None:
        self._shapes, self._dtype = shapes, weight_dtype(settings)
        self._runtime = SpyreRuntime(shapes, rank) if settings.device == "spyre" else None
        self.attention_name = "spyre_paged_attn" if self._runtime else fast_attention.NAME
        sharding = {"distributed_strategy": "tp", "group": _join_group(rank, shapes.ranks)} if shapes.ranks > 1 else {}
        module = _Float32Logits(load_model(checkpoint, self._dtype, shapes.compiled_len, **sharding))
        if self._dtype == torch.float32 and use_tuned_kernels(settings.cpu_kernels):
            from worker_svc.devices.spyre.fast_linear import pack_linears

            pack_linears(module.model, checkpoint.dtype("auto"))
        self._model = self._runtime.compile(module) if self._runtime else module
        config = checkpoint.config
        self._vocab_size, self._num_layers = config.vocab_size, config.num_hidden_layers
        self._block_shape = BLOCK_SIZE, max(1, config.num_key_value_heads // shapes.ranks), checkpoint.head_dim
        self.cache: list[tuple[Tensor, Tensor]] = []

    @property
    def block_bytes(self) -> int:
        return int(2 * self._num_layers * np.prod(self._block_shape) * self._dtype.itemsize)

    def allocate_cache(self, num_blocks: int) -> None:
        def zeros() -> Tensor:
            # numpy's zeros take no memory until they are written, and on a card they never are.
            words = np.zeros((num_blocks, *self._block_shape), f"i{self._dtype.itemsize}")
            return torch.from_numpy(words).view(self._dtype)

        self.cache = [(zeros(), zeros()) for _ in range(self._num_layers)]

    def warm_up(self) -> list[TimedStep]:
        if self._runtime:
            with self._runtime.tracing():
                self._prefill_and_decode(seed=0)
        steps = self._prefill_and_decode(seed=1)  # On a card, this loads the two programs.
        self.allocate_cache(len(self.cache[0][0]))
        return steps

    @torch.no_grad()  # Not inference_mode, which the card does not support.
    def forward(self, batch: Batch) -> Tensor:
        inputs = pad(batch, self._shapes)
        if self._runtime:
            mark(inputs)
        logits: Tensor
        logits, self.cache = self._model(
            inputs.input_ids,
            position_ids=inputs.position_ids,
            slot_mapping=inputs.slot_mapping,
            block_table=inputs.block_table,
            left_padded_prompt_mask=inputs.left_padded_prompt_mask,
            current_tkv_mask=inputs.current_tkv_mask,
            last_n_tokens=1 if inputs.is_decode else BLOCK_SIZE,
            past_key_value_states=self.cache,
            mask=None,
            use_cache=True,
            attn_name=self.attention_name,
        )
        return logits[:0, 0] if inputs.logits_column is None else logits[:, inputs.logits_column].contiguous()

    def _prefill_and_decode(self, seed: int) -> list[TimedStep]:
        length = min(WARM_UP_TOKENS, self._shapes.max_model_len - 1)
        tokens = random.Random(seed).choices(range(1, self._vocab_size), k=length + 1)
        steps = []
        for size, batch in (self._shapes.chunk, lone_row(tokens[:-1])), (1, lone_row(tokens[-1:], length, length)):
            started = perf_counter()
            self.forward(batch)
            steps.append(TimedStep(num_tokens=size, seconds=perf_counter() - started))
        return steps


def _join_group(rank: int, size: int) -> Any:
    dist.init_process_group("gloo", "env://", GROUP_TIMEOUT, world_size=size, rank=rank)
    group = dist.group.WORLD
    assert group is not None
    # The name in fms's compiled collectives.
    torch._C._distributed_c10d._register_process_group("default", group)  # type: ignore[arg-type, unused-ignore]
    dist.all_reduce(torch.zeros(1))
    return group

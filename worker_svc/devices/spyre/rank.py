"""One rank's share of the model and the cache. Every rank runs every step, on the same inputs."""

import random
from dataclasses import replace
from math import prod
from time import perf_counter
from typing import Any, cast

import fms.utils.spyre.paged  # noqa: F401  Registers spyre_paged_attn.
import numpy as np
import torch
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE
from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import TimedStep
from worker_svc.devices.cpu import use_tuned_kernels
from worker_svc.devices.group import join_group
from worker_svc.devices.spyre import fast_attention, fp8, image_models
from worker_svc.devices.spyre.compiler import DecoderCompiler, mark
from worker_svc.devices.spyre.fms_model import load_model
from worker_svc.devices.spyre.inputs import embed, pad
from worker_svc.devices.spyre.limits import CompiledSizes, block_shape
from worker_svc.devices.spyre.staggering import staggered
from worker_svc.devices.timing import lone_row
from worker_svc.host.followers import Rendezvous
from worker_svc.host.spyre import log_stdout
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.checkpoint.opening import open_checkpoint
from worker_svc.models.spec import Shard
from worker_svc.settings import WorkerSettings
from worker_svc.step.batch import Batch

WARM_UP_TOKENS = 42


class _Float32Logits(torch.nn.Module):
    """The cast is part of the compiled graph; after it, the logits would cross from the card in 16 bits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:  # A graph's inputs are named after these.
        logits, cache = self.model(*args, **kwargs)
        return logits.float(), cache


def weight_dtype(settings: WorkerSettings) -> torch.dtype:
    if settings.device == "spyre" and settings.dtype not in ("auto", "float16"):
        raise StartupError(f"a card takes float16 weights, not --dtype {settings.dtype}")
    default = "float16" if settings.device == "spyre" else "float32"
    dtype: torch.dtype = getattr(torch, default if settings.dtype == "auto" else settings.dtype)
    return dtype


class SpyreRank:
    def __init__(
        self,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        shapes: CompiledSizes,
        rank: int = 0,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        self._shapes = shapes
        self._compiler = DecoderCompiler(shapes, rank, settings) if settings.device == "spyre" else None
        # Granite SWA's layers turn spyre_paged_attn into spyre_paged_attn_with_sinks themselves, and add their windows.
        card_attention = fp8.ATTENTION_NAME if shapes.is_fp8 else "spyre_paged_attn"
        self.attention_name = card_attention if self._compiler else fast_attention.NAME
        sharding = _join(Shard(rank, shapes.ranks), rendezvous) if rendezvous else {}
        with staggered(settings, rank, "loading"):
            model = _load(settings, checkpoint, shapes, sharding)
        # Every rank has the whole table, so each looks tokens up for itself.
        self._embedding: Tensor | None = model.base_model.embedding.weight if shapes.takes_images else None
        module = _Float32Logits(image_models.wrap(model, checkpoint) if shapes.takes_images else model)
        self._model = self._compiler.compile(module) if self._compiler else module
        self._vocab_size = checkpoint.spec.vocab_size
        self._num_layers = len(checkpoint.spec.layers)
        self._block_shape = block_shape(shapes, checkpoint)
        self._cache_dtype = fp8.DTYPE if shapes.is_fp8 else weight_dtype(settings)
        self.block_bytes = 2 * self._num_layers * prod(self._block_shape) * self._cache_dtype.itemsize
        self.cache: list[tuple[Tensor, Tensor]] = []

    def allocate_cache(self, num_blocks: int) -> None:
        def zeros() -> Tensor:
            # numpy's zeros take no memory until they are written, and on a card they never are.
            words = np.zeros((num_blocks, *self._block_shape), f"i{self._cache_dtype.itemsize}")
            return torch.from_numpy(words).view(self._cache_dtype)

        self.cache = [(zeros(), zeros()) for _ in range(self._num_layers)]

    def warm_up(self) -> list[TimedStep]:
        if self._compiler:
            with self._compiler.tracing():
                self._prefill_and_decode(num_prompts=2 if self._shapes.is_fp8 else 1, seed=0)
        steps = self._prefill_and_decode(num_prompts=1, seed=1)  # On a card, this loads the two programs.
        self.allocate_cache(self.cache[0][0].shape[0])
        if self._shapes.ranks > 1:
            torch.distributed.barrier()  # Rank 0 may report ready, or end, only once all have come this far.
        return steps

    @torch.no_grad()  # Not inference_mode, which the card does not support.
    def forward(self, batch: Batch) -> Tensor:
        inputs = pad(batch, self._shapes)
        first = inputs.input_ids if self._embedding is None else embed(inputs, self._embedding, batch.images)
        if self._compiler:
            mark(first, inputs)
        if self._shapes.is_fp8:
            self.cache = fp8.with_scales(self.cache, rows=len(inputs.input_ids))
        output, self.cache = self._model(  # In the order of IBM's plugin, which is that of the graph's inputs.
            first,
            position_ids=inputs.position_ids,
            mask=None,
            past_key_value_states=self.cache,
            use_cache=True,
            last_n_tokens=1 if inputs.is_decode else BLOCK_SIZE,
            current_tkv_mask=inputs.current_tkv_mask,
            left_padded_prompt_mask=inputs.left_padded_prompt_mask,
            block_table=inputs.block_table,
            slot_mapping=inputs.slot_mapping,
            attn_name=self.attention_name,
        )
        logits = cast(Tensor, output)
        if inputs.logits_column is None:
            return logits[:0, 0]
        return logits[: len(batch.seq_lens), inputs.logits_column].contiguous()

    def _prefill_and_decode(self, num_prompts: int, seed: int) -> list[TimedStep]:
        """Each prompt has one block, from block 1 on, and they decode together."""
        length = min(WARM_UP_TOKENS, self._shapes.max_model_len - 1)
        generator = random.Random(seed)
        tokens = np.array([generator.choices(range(1, self._vocab_size), k=length + 1) for _ in range(num_prompts)])
        blocks = np.arange(1, num_prompts + 1)[:, None]
        ones = np.ones(num_prompts, int)
        chunks = [replace(lone_row(list(tokens[n, :-1])), block_table=blocks[[n]]) for n in range(num_prompts)]
        starts = np.arange(num_prompts + 1)
        decode = Batch(tokens[:, -1], ones > 0, starts, ones * (length + 1), ones * length, ones * 0, blocks)
        steps = []
        for batch in *chunks, decode:
            started = perf_counter()
            self.forward(batch)
            size = num_prompts if batch is decode else self._shapes.chunk
            steps.append(TimedStep(num_tokens=size, seconds=perf_counter() - started))
        return steps


def open_follower(
    settings: WorkerSettings, shapes: CompiledSizes, threads: int, rank: int, rendezvous: Rendezvous
) -> SpyreRank:
    log_stdout()
    torch.set_num_threads(threads)
    return SpyreRank(settings, open_checkpoint(settings), shapes, rank, rendezvous)


def _join(shard: Shard, rendezvous: Rendezvous) -> dict[str, Any]:
    """Returns what makes fms shard a model."""
    group = join_group(shard, rendezvous, "gloo").process_group
    # The name in fms's compiled collectives.
    torch._C._distributed_c10d._register_process_group("default", group)  # type: ignore[arg-type, unused-ignore]
    torch.distributed.all_reduce(torch.zeros(1))
    return {"distributed_strategy": "tp", "group": group}


def _load(settings: WorkerSettings, checkpoint: Checkpoint, shapes: CompiledSizes, sharding: dict[str, Any]) -> Any:
    load = fp8.load_fp8_model if shapes.is_fp8 else load_model
    dtype = weight_dtype(settings)
    if settings.device != "spyre":
        model = load(checkpoint, dtype, shapes.compiled_len, takes_images=shapes.takes_images, **sharding)
        if dtype == torch.float32 and use_tuned_kernels(settings.cpu_kernels):
            from worker_svc.devices.spyre.fast_linear import pack_linears

            pack_linears(model, checkpoint)
        return model
    # The length of RoPE's table and requires_grad change no result, but they are part of a graph. With the values that
    # IBM's plugin has, programs that were compiled for it can be found in a cache.
    positions = max(checkpoint.config.max_position_embeddings, shapes.max_model_len)
    model = load(checkpoint, dtype, positions, takes_images=shapes.takes_images, **sharding).requires_grad_(True)
    for module in model.modules():
        if sharding and hasattr(module, "weight_scale"):
            module.weight.requires_grad = module.weight_scale.requires_grad = False
    return model

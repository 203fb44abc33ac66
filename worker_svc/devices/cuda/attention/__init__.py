"""Launches attention for the layers of one geometry, with tiles that suit their heads."""

from math import e, log2
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from steeple.common.blocks import BLOCK_SIZE
from steeple.common.settings import StartupError
from worker_svc.devices.cuda import elementwise
from worker_svc.devices.cuda.attention import kernels
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.kv_splits import SPLIT_WORDS, Tiling
from worker_svc.devices.cuda.layout import AttentionLayout, Layout
from worker_svc.models.decoder.ops import AttentionWeights, Pair
from worker_svc.models.kv_cache import head_bytes
from worker_svc.models.spec import Attention, Geometry
from worker_svc.weights.matrix import FP8

# tl.dot takes no side shorter than this.
MIN_DOT = 16
PROGRAMS_PER_PROCESSOR = 4
MIN_PREFILL_PAGES = 8
# A page's address is itself loaded, which takes two of the stages. With fewer, keys and values get only one buffer.
NUM_STAGES = 5
MERGING_PROGRAMS = 64
# The most partial results that a program merges at once, and the most elements in them.
MERGED_AT_ONCE = 32
MERGED_ELEMENTS = 4096


class Tile(NamedTuple):
    height: int  # A prefill's queries: its tokens times the heads of a group.
    num_keys: int  # Those that are read at once.
    num_warps: int  # A prefill's.


def _tile(head_dim: int, gpu: Gpu) -> Tile:
    """Wider heads get smaller tiles, to stay within the registers and the shared memory."""
    if head_dim <= 128:
        return Tile(128, BLOCK_SIZE, 8)
    if head_dim <= 256:
        return Tile(128, 32, 8) if gpu.has_large_shared_memory else Tile(32, 32, 4)
    if head_dim <= 512:
        return Tile(32, 16, 8)
    raise StartupError(f"--device cuda takes a head_dim of up to 512, and this model has {head_dim}; use --device cpu")


def allocate_layer(spec: Attention, num_blocks: int, dtype: torch.dtype, device: torch.device) -> Pair[Tensor]:
    """In FP8 they are plain bytes, since a page ends with its scales."""
    if dtype == FP8:
        page: tuple[int, ...] = (BLOCK_SIZE * head_bytes(spec.head_dim, dtype),)
        dtype = torch.uint8
    else:
        page = BLOCK_SIZE, spec.head_dim
    keys, values = torch.empty(2, num_blocks, spec.num_kv_heads, *page, dtype=dtype, device=device)
    return keys, values


class PagedAttention:
    def __init__(self, geometry: Geometry, norm_eps: float, gpu: Gpu) -> None:
        self._geometry = geometry
        self._eps = norm_eps
        num_heads, num_kv_heads, head_dim, _ = geometry
        group = num_heads // num_kv_heads
        self._padded_group = next_power_of_2(group)
        self._padded_dim = max(MIN_DOT, next_power_of_2(head_dim))
        self._sizes = {"KV_HEADS": num_kv_heads, "GROUP": group, "DIM": head_dim, "PADDED_DIM": self._padded_dim}
        tile = _tile(head_dim, gpu)
        self._tile = tile._replace(height=max(tile.height, self._padded_group))
        num_splits = cdiv(PROGRAMS_PER_PROCESSOR * gpu.num_processors, num_kv_heads)
        self.tiling = Tiling(num_splits, self._tile.height // group, MIN_PREFILL_PAGES)
        # Partial result 0 stands for none. The decodes' come next, and then the prefills'.
        self._log_weights = torch.empty(1 + num_splits + self.tiling.num_partials, num_heads, device=gpu.device)
        self._partials = torch.empty(*self._log_weights.shape, head_dim, device=gpu.device)

    def run(
        self,
        qkv: Tensor,
        spec: Attention,
        weights: AttentionWeights[Tensor],
        cache: Pair[Tensor],
        layout: Layout[Tensor],
    ) -> Tensor:
        work = layout.attention[self._geometry]
        # The result replaces the queries, so a padding token, which has no attention, still gets defined values.
        queries = qkv.new_empty(len(qkv), spec.num_heads * spec.head_dim)
        elementwise.rotate_and_store[len(qkv), spec.num_kv_heads](
            qkv,
            weights.q_norm,
            weights.k_norm,
            weights.rotation,
            weights.axes,
            layout.positions,
            work.places,
            queries,
            *(cache if spec.kv_source is None else (None, None)),
            self._eps,
            QKV_STRIDE=qkv.stride(0),
            PADDED_GROUP=self._padded_group,
            **self._sizes,
            num_warps=min(8, cdiv(self._padded_group * self._padded_dim, 1024)),
        )
        decodes = {"PREFILL": False, "HEIGHT": max(MIN_DOT, self._padded_group), "num_warps": 4}
        prefills = {"PREFILL": True, "HEIGHT": self._tile.height, "num_warps": self._tile.num_warps}
        for splits, options in ((work.decode_splits, decodes), (work.prefill_splits, prefills)):
            if len(splits):
                kernels.attend[(len(splits) // SPLIT_WORDS * spec.num_kv_heads,)](
                    queries,
                    *cache,
                    weights.sinks,
                    layout.tables,
                    splits,
                    self._partials,
                    self._log_weights,
                    spec.scale * log2(e),
                    WINDOW=spec.window,
                    KEYS=self._tile.num_keys,
                    **options,
                    **self._sizes,
                    num_stages=NUM_STAGES,
                )
        self._merge(queries, work)
        return queries

    def _merge(self, out: Tensor, work: AttentionLayout[Tensor]) -> None:
        num_heads, _, head_dim, _ = self._geometry
        kernels.merge[min(len(out), MERGING_PROGRAMS), num_heads](
            self._partials,
            self._log_weights,
            work.merges,
            work.num_merges,
            out,
            HEADS=num_heads,
            DIM=head_dim,
            PADDED_DIM=self._padded_dim,
            AT_ONCE=min(MERGED_AT_ONCE, MERGED_ELEMENTS // self._padded_dim),
        )

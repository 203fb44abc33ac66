"""A batch as integers at fixed addresses, so that a captured graph can run any batch that fits its bucket.

Zeros are padding in every array: token 0 at position 0, written to block 0, no image, adapter, attention work or scan.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steeple.common.blocks import blocks_for
from steeple.v1.scheduler_pb2 import WorkerLimits
from worker_svc.devices import MAX_SCORED_TOKENS
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.kv_splits import MERGE_WORDS, SPLIT_WORDS, Tiling, cut, tables
from worker_svc.models.spec import Geometry
from worker_svc.step.adapter import Adapter
from worker_svc.step.batch import Batch, Ints
from worker_svc.step.states import StateSizes

Words = TypeVar("Words", Tensor, NDArray[np.int32])
# Fewer tokens than this cost no less, since such a step is all reading of weights.
MIN_PREFILL_BUCKET = 16
# A row of a `Scan`, then its first and end token, and its first and end move.
ROW_WORDS = 9
LORA_TILE_TOKENS = 16


@dataclass(frozen=True, slots=True, eq=False)
class AttentionLayout(Generic[Words]):
    """What the layers of one geometry share. kv_splits.py describes the work lists."""

    places: Words
    decode_splits: Words
    prefill_splits: Words
    merges: Words
    num_merges: Words


@dataclass(frozen=True, slots=True, eq=False)
class ScanLayout(Generic[Words]):
    """What the recurrent layers share: the tables of a `Scan`."""

    num_steps: Words
    num_rows: Words
    taps: Words
    rows: Words
    saves: Words
    moves: Words


class ScanShape(NamedTuple):
    conv_width: int
    max_drafts: int

    def table_sizes(self, tokens: int, rows: int) -> list[int]:
        """Those of a `ScanLayout` in which every row replays a full backlog, and every step has a snapshot."""
        steps = tokens + rows * self.max_drafts
        saves = steps + rows
        # A draft takes one move, which is no more than the snapshot that its step cannot have.
        moves = saves * max(1, self.conv_width - 1)
        return [1, 1, steps * self.conv_width, rows * ROW_WORDS, 2 * saves, 2 * moves]

    def fill(self, layout: ScanLayout[NDArray[np.int32]], batch: Batch, sizes: StateSizes) -> None:
        scan = batch.scan(self.conv_width, sizes)
        _, end_steps, _, _, end_saves = scan.rows.T
        # Rows make their moves side by side. A row has those of its saves, and one for each step after the last.
        num_drafts = end_steps - 1 - scan.saves[end_saves - 1, 0]
        move_starts = np.append(0, end_saves * (self.conv_width - 1) + num_drafts.cumsum())
        ranges = batch.query_start[:-1], batch.query_start[1:], move_starts[:-1], move_starts[1:]
        layout.num_steps[0] = len(scan.taps)
        layout.num_rows[0] = len(scan.rows)
        _write(layout.taps, scan.taps)
        _write(layout.rows, np.column_stack([scan.rows, *ranges]))
        _write(layout.saves, scan.saves)
        _write(layout.moves, scan.moves)


@dataclass(frozen=True, slots=True, eq=False)
class Layout(Generic[Words]):
    """Flat views of one buffer."""

    num_tokens: Words  # Those that are not padding. It is the first word in every bucket.
    token_ids: Words
    positions: Words  # With M-RoPE, three for each token.
    image_rows: Words  # For each token, its row of the image features, counted from 1. Empty in a bucket without any.
    wanted: Words  # The tokens that get logits.
    # As lora/kernels.py describes them: of all the tokens, and of those that get logits.
    lora_tiles: Words
    wanted_lora_tiles: Words
    attention: dict[Geometry, AttentionLayout[Words]]
    scan: ScanLayout[Words] | None
    tables: Words


class ImageShape(NamedTuple):
    takes_images: bool = False
    has_mrope: bool = False


TEXT_ONLY = ImageShape()


@dataclass(frozen=True)
class Bucket:
    num_tokens: int
    has_prefills: bool
    max_num_seqs: int
    prefill_tilings: dict[Geometry, Tiling]
    scan: ScanShape | None
    images: ImageShape
    max_loras: int

    @cached_property
    def num_logits(self) -> int:
        return min(self.num_tokens, max(self.max_num_seqs, MAX_SCORED_TOKENS))

    @property
    def tables_start(self) -> int:
        return int(self._spans[-1].start)

    def view(self, words: Words) -> Layout[Words]:
        arrays = (words[span] for span in self._spans)
        num_tokens, token_ids, positions, image_rows, wanted = islice(arrays, 5)
        lora_tiles = next(arrays), next(arrays)
        attention = {geometry: AttentionLayout(*islice(arrays, 5)) for geometry in self.prefill_tilings}
        scan = ScanLayout(*islice(arrays, 6)) if self.scan else None
        return Layout(num_tokens, token_ids, positions, image_rows, wanted, *lora_tiles, attention, scan, next(arrays))

    def fill(
        self,
        words: NDArray[np.int32],
        batch: Batch,
        state_sizes: StateSizes | None = None,
        lora_slots: Mapping[Adapter, int] | None = None,
    ) -> None:
        """Writes every word, so that nothing is left of an earlier step. The block tables come last."""
        words[: self.tables_start] = 0
        layout = self.view(words)
        layout.num_tokens[0] = batch.num_tokens
        _write(layout.token_ids, batch.token_ids)
        _write(layout.wanted, batch.wants_logits.nonzero()[0])
        _write(layout.tables, *tables(batch))
        num_decodes = batch.split().num_decodes
        for geometry, tiling in self.prefill_tilings.items():
            work = layout.attention[geometry]
            window = geometry.window
            positions, places = batch.addresses(bool(window))
            _write(work.places, places)
            decode_tiling = Tiling(tiling.num_splits, tile_tokens=1)
            decodes, merges = cut(batch, 0, num_decodes, decode_tiling, 1, window)
            _write(work.decode_splits, decodes)
            if self.has_prefills:
                prefills = cut(batch, num_decodes, len(batch.seq_lens), tiling, 1 + decode_tiling.num_partials, window)
                _write(work.prefill_splits, prefills.splits)
                merges = np.concatenate([merges, prefills.merges])
            _write(work.merges, merges)
            work.num_merges[0] = len(merges)
        _write(layout.positions, batch.positions_on_axes() if self.images.has_mrope else positions)
        if batch.images:
            layout.image_rows[batch.images.tokens] = 1 + np.arange(len(batch.images.tokens))
        if batch.adapters and lora_slots:
            _write(layout.lora_tiles, *_lora_tiles(batch, lora_slots, only_wanted=False))
            _write(layout.wanted_lora_tiles, *_lora_tiles(batch, lora_slots, only_wanted=True))
        if self.scan:
            assert layout.scan and state_sizes
            self.scan.fill(layout.scan, batch, state_sizes)

    @cached_property
    def _spans(self) -> list[slice]:
        tokens = self.num_tokens
        rows = min(self.num_tokens, self.max_num_seqs)
        positions = 3 * tokens if self.images.has_mrope else tokens
        # Only the graphs with prefills take images, so that decodes pay nothing for them.
        image_rows = tokens if self.images.takes_images and self.has_prefills else 0
        sizes = [1, tokens, positions, image_rows, self.num_logits]
        for count in (tokens, self.num_logits):  # Each adapter can end in a tile that is not full.
            num_tiles = min(count, count // LORA_TILE_TOKENS + self.max_loras) if self.max_loras else 0
            sizes.append(num_tiles * (1 + LORA_TILE_TOKENS))
        for tiling in self.prefill_tilings.values():
            decodes = tiling.num_splits + rows
            # Each row can end in a tile that is not full.
            prefills = tiling.num_splits + tokens // tiling.tile_tokens + rows if self.has_prefills else 0
            sizes += [tokens, SPLIT_WORDS * decodes, SPLIT_WORDS * prefills, MERGE_WORDS * tokens, 1]
        if self.scan:
            sizes += self.scan.table_sizes(tokens, rows)
        # Each starts on 16 bytes, or Triton would compile a kernel again for every other alignment.
        starts = list(accumulate((size + -size % 4 for size in sizes), initial=0))
        spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        return [*spans, slice(starts[-1], None)]


def buckets(
    max_tokens: int,
    max_num_seqs: int,
    prefill_tilings: dict[Geometry, Tiling],
    scan: ScanShape | None = None,
    images: ImageShape = TEXT_ONLY,
    max_loras: int = 0,
) -> list[Bucket]:
    """The sizes for which graphs are captured. A batch runs in the first bucket that it fits."""
    rest = max_num_seqs, prefill_tilings, scan, images, max_loras
    decodes = [Bucket(size, False, *rest) for size in _sizes(1, min(max_tokens, max_num_seqs))]
    return decodes + [Bucket(size, True, *rest) for size in _sizes(MIN_PREFILL_BUCKET, max_tokens)]


class Inputs:
    """The one buffer on the GPU from which every graph reads its batch.

    It starts as zeros, which every bucket reads as a batch of padding.
    """

    def __init__(
        self,
        gpu: Gpu,
        limits: WorkerLimits,
        max_tokens: int,
        tilings: dict[Geometry, Tiling],
        scan: ScanShape | None,
        images: ImageShape,
        max_loras: int,
    ) -> None:
        self._gpu = gpu
        self._buckets = buckets(max_tokens, limits.max_num_seqs, tilings, scan, images, max_loras)
        num_tables = 2 if any(geometry.window for geometry in tilings) else 1
        size = self._buckets[-1].tables_start + num_tables * limits.max_num_seqs * blocks_for(limits.max_model_len)
        self._words = torch.zeros(size, dtype=torch.int32, device=gpu.device)
        # The last is the widest.
        self.layouts = [bucket.view(self._words) for bucket in self._buckets]
        self.num_tokens = self.layouts[0].num_tokens

    def upload(
        self, batch: Batch, state_sizes: StateSizes | None, lora_slots: Mapping[Adapter, int] | None
    ) -> Layout[Tensor]:
        """One copy, queued behind the pass that still reads the previous batch."""
        has_prefills = batch.split().num_prefills > 0 or batch.images is not None
        for bucket, layout in zip(self._buckets, self.layouts, strict=True):
            if bucket.num_tokens >= batch.num_tokens and (bucket.has_prefills or not has_prefills):
                staged = self._gpu.staging(bucket.tables_start + sum(table.size for table in tables(batch)))
                bucket.fill(staged.numpy(), batch, state_sizes, lora_slots)
                self._words[: len(staged)].copy_(staged, non_blocking=True)
                return layout
        raise ValueError(f"a pass of {batch.num_tokens} tokens is wider than every bucket")


def _lora_tiles(batch: Batch, slots: Mapping[Adapter, int], only_wanted: bool) -> list[Ints]:
    runs = defaultdict(list)
    for adapter, first, end in batch.adapter_runs(only_wanted):
        runs[slots[adapter]].append(np.arange(first, end))
    tiles = []
    for slot, own in runs.items():
        tokens = 1 + np.concatenate(own)
        by_tile = np.pad(tokens, (0, -len(tokens) % LORA_TILE_TOKENS)).reshape(-1, LORA_TILE_TOKENS)
        tiles.append(np.insert(by_tile, 0, 1 + slot, axis=1))
    return tiles


def _write(target: NDArray[np.int32], *sources: Ints) -> None:
    start = 0
    for source in sources:
        target[start : start + source.size] = source.ravel()
        start += source.size


def _sizes(size: int, limit: int) -> list[int]:
    """Doubling up to 32, and then in steps of 32 or an eighth, since from there on padding costs arithmetic."""
    sizes = []
    while size < limit:
        sizes.append(size)
        size += min(size, max(32, 1 << size.bit_length() >> 4))
    return [*sizes, limit]

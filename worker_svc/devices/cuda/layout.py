"""A batch as integers at fixed addresses, so that a captured graph can run any batch that fits its bucket.

Zeros are padding in every array: token 0 at position 0, written to block 0, and no attention work.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE, blocks_for
from worker_svc.batch import Batch, Ints
from worker_svc.devices import MAX_SCORED_TOKENS

Words = TypeVar("Words", Tensor, NDArray[np.int32])
# Fewer tokens than this cost no less, since such a step is all reading of weights.
MIN_PREFILL_BUCKET = 16


@dataclass(frozen=True, slots=True, eq=False)
class Layout(Generic[Words]):
    """Flat views of one buffer. In a work list, `blocks` is where the request's row of `table` starts."""

    token_ids: Words
    positions: Words
    places: Words
    wanted: Words  # The tokens that get logits.
    pieces: Words  # The decodes' work list, in fours: token, blocks, first page, end position.
    piece_ranges: Words  # For each decode, its first piece and one past its last.
    tiles: Words  # The prefills' work list, in fours: first token, blocks, first position, end position.
    table: Words


class Tiling(NamedTuple):
    # Long contexts are cut so that a step has about this many pieces, which is enough to occupy the card.
    num_pieces: int
    tile_tokens: int


@dataclass(frozen=True)
class Bucket:
    num_tokens: int
    has_prefills: bool
    max_num_seqs: int
    tiling: Tiling

    @cached_property
    def num_logits(self) -> int:
        return min(self.num_tokens, max(self.max_num_seqs, MAX_SCORED_TOKENS))

    @property
    def table_start(self) -> int:
        return self._spans[-1][0]

    def view(self, words: Words) -> Layout[Words]:
        return Layout(*(words[start:end] for start, end in self._spans))

    def fill(self, words: NDArray[np.int32], batch: Batch) -> None:
        """Writes every word, so that nothing is left of an earlier step. The block table comes last."""
        words[: self.table_start] = 0
        layout, num_decodes = self.view(words), batch.split().num_decodes
        positions, places = batch.addresses()
        pieces, piece_ranges = _pieces(batch, num_decodes, self.tiling.num_pieces)
        arrays = [
            (layout.token_ids, batch.token_ids),
            (layout.positions, positions),
            (layout.places, places),
            (layout.wanted, batch.wants_logits.nonzero()[0]),
            (layout.pieces, pieces),
            (layout.piece_ranges, piece_ranges),
            (layout.table, batch.block_table),
        ]
        if self.has_prefills:
            arrays.append((layout.tiles, _tiles(batch, num_decodes, self.tiling.tile_tokens)))
        for target, source in arrays:
            target[: source.size] = source.ravel()

    @cached_property
    def _spans(self) -> list[tuple[int, int | None]]:
        tokens, rows = self.num_tokens, min(self.num_tokens, self.max_num_seqs)
        # Each row can end in one piece or tile that is not full.
        pieces = self.tiling.num_pieces + rows
        tiles = tokens // self.tiling.tile_tokens + rows if self.has_prefills else 0
        sizes = [tokens, tokens, tokens, self.num_logits, 4 * pieces, 2 * rows, 4 * tiles]
        # Each starts on 16 bytes, or Triton would compile a kernel again for every other alignment.
        starts = list(accumulate((size + -size % 4 for size in sizes), initial=0))
        return [*((start, start + size) for start, size in zip(starts, sizes, strict=False)), (starts[-1], None)]


def buckets(max_tokens: int, max_num_seqs: int, tiling: Tiling) -> list[Bucket]:
    """The first that a batch fits is the best for it."""
    decodes = [Bucket(size, False, max_num_seqs, tiling) for size in _sizes(1, min(max_tokens, max_num_seqs))]
    return decodes + [Bucket(size, True, max_num_seqs, tiling) for size in _sizes(MIN_PREFILL_BUCKET, max_tokens)]


def _sizes(size: int, limit: int) -> list[int]:
    """Doubling up to 32, and then in steps of 32 or an eighth, since from there on padding costs arithmetic."""
    sizes = []
    while size < limit:
        sizes.append(size)
        size += min(size, max(32, 1 << size.bit_length() >> 4))
    return [*sizes, limit]


def _pieces(batch: Batch, num_decodes: int, target: int) -> tuple[Ints, Ints]:
    """Cuts by the step's total context, so that one long request among short ones is spread out too."""
    lengths = batch.seq_lens[:num_decodes]
    pages = max(1, blocks_for(-(-int(lengths.sum()) // target)))
    counts = -(-lengths // (pages * BLOCK_SIZE))
    rows, ranks = _enumerate(counts)
    ends = np.minimum((ranks + 1) * pages * BLOCK_SIZE, lengths[rows])
    last = counts.cumsum()
    pieces = np.stack([rows, rows * batch.block_table.shape[1], ranks * pages, ends], axis=1)
    return pieces, np.stack([last - counts, last], axis=1)


def _tiles(batch: Batch, num_decodes: int, height: int) -> Ints:
    lengths = batch.query_lens
    rows, ranks = _enumerate(-(-lengths[num_decodes:] // height))
    rows += num_decodes
    firsts = (batch.seq_lens - lengths)[rows] + ranks * height
    ends = np.minimum(firsts + height, batch.seq_lens[rows])
    tiles = np.stack(
        [batch.query_start[rows] + ranks * height, rows * batch.block_table.shape[1], firsts, ends], axis=1
    )
    return tiles[np.argsort(-ends)]  # The slowest start first, so that none is left running alone.


def _enumerate(counts: Ints) -> tuple[Ints, Ints]:
    """With counts[i] items in row i: each item's row, and its rank within that row."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]

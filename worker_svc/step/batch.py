"""Continuous batching's layout: a step's prefill and decode tokens as one flat batch, and the ways to cut it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE
from worker_svc.step.adapter import Adapter
from worker_svc.step.states import EMPTY_STATE, RowState, Scan, StateSizes, plan_scan

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


class Split(NamedTuple):
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    num_prefill_tokens: int


class ImageRows(NamedTuple):
    """The tokens of a batch that stand for parts of images."""

    tokens: Ints  # Their places in the batch, ascending.
    # [tokens, depth, hidden]. Depth 0 replaces the embedding, and depth d is added to layer d's input (DeepStack).
    features: Tensor

    def between(self, first: int, end: int) -> "ImageRows | None":
        own = slice(*self.tokens.searchsorted([first, end]))
        return ImageRows(self.tokens[own] - first, self.features[own]) if own.start < own.stop else None


class AdapterRun(NamedTuple):
    """Tokens that follow each other in a batch, and have the same LoRA adapter."""

    adapter: Adapter
    first: int
    end: int


@dataclass(frozen=True)
class Batch:
    """Row i owns the tokens from query_start[i] to query_start[i + 1]. A row without tokens is padding."""

    token_ids: Ints  # [tokens]
    wants_logits: Bools  # [tokens]
    query_start: Ints  # [rows + 1]
    seq_lens: Ints  # [rows]: cached and new tokens
    prefill_lens: Ints  # [rows]: the tokens that the row was admitted with
    num_shared_blocks: Ints  # [rows]: leading blocks that must not be written
    block_table: Ints  # [rows, blocks], filled up with the padding block
    # As the block table, for the layers with a window if they have a pool of their own. What a row has left behind is
    # the padding block.
    window_table: Ints | None = None
    # For each row, in a model with recurrent layers. Without them, row i goes on in live state i + 1.
    states: tuple[RowState, ...] | None = None
    images: ImageRows | None = None
    # [tokens, 3]: with M-RoPE, each token's time, height and width. None if all three are its position in its request.
    rope_positions: Ints | None = None
    # For each row, if any has a LoRA adapter.
    adapters: tuple[Adapter | None, ...] | None = None

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def query_lens(self) -> Ints:
        return self.query_start[1:] - self.query_start[:-1]

    @property
    def is_prefilling(self) -> Bools:
        lengths = self.query_lens
        return (self.seq_lens - lengths < self.prefill_lens) & (lengths > 0)

    def table(self, has_window: bool) -> Ints:
        return self.window_table if has_window and self.window_table is not None else self.block_table

    def addresses(self, has_window: bool = False) -> tuple[Ints, Ints]:
        """Each token's position in its request, and its place in the KV cache (vLLM's slot_mapping)."""
        rows = np.arange(len(self.seq_lens)).repeat(self.query_lens)
        positions = np.arange(self.num_tokens) + (self.seq_lens - self.query_start[1:])[rows]
        return positions, self.table(has_window)[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE

    def positions_on_axes(self) -> Ints:
        """[tokens, 3], for M-RoPE."""
        return self.addresses()[0][:, None].repeat(3, 1) if self.rope_positions is None else self.rope_positions

    def adapter_runs(self, only_wanted: bool = False) -> Iterator[AdapterRun]:
        """With `only_wanted`, the tokens that want no logits are not counted."""
        if not self.adapters:
            return
        starts = np.append(0, self.wants_logits.cumsum())[self.query_start] if only_wanted else self.query_start
        row = 0
        for adapter, rows in groupby(self.adapters):
            first = int(starts[row])
            row += len(list(rows))
            if adapter and first < starts[row]:
                yield AdapterRun(adapter, first, int(starts[row]))

    def scan(self, conv_width: int, sizes: StateSizes) -> Scan:
        starts = (self.seq_lens - self.query_lens).tolist()
        states = self.states or tuple(RowState(live, live if at else EMPTY_STATE) for live, at in enumerate(starts, 1))
        return plan_scan(states, self.query_start, self.seq_lens, conv_width, sizes)

    def split(self, threshold: int = 1, uniform: bool = False, short_extends_decode: bool = True) -> Split:
        """The leading rows of at most `threshold` tokens go to the decode kernel, and all the rest are prefills.

        `uniform` also requires equal lengths of the decodes, as a captured graph does.
        """
        lengths = self.query_lens
        prefill = lengths > threshold
        if uniform:
            prefill |= (lengths != lengths[:1]) & (lengths > 0)
        if not short_extends_decode:
            prefill |= self.is_prefilling
        first = int(prefill.argmax()) if prefill.any() else len(lengths)
        tokens = int(self.query_start[first]) if first < len(lengths) else self.num_tokens
        return Split(first, len(lengths) - first, tokens, self.num_tokens - tokens)

    def rows(self, first: int, end: int) -> "Batch":
        return self._slice(first, end, int(self.query_start[first]), int(self.query_start[end]))

    def tokens(self, first: int, end: int) -> "Batch":
        """The cuts may fall inside a row, which then sees its context and its tokens up to `end`."""
        first_row = int(self.query_start.searchsorted(first, "right")) - 1
        return self._slice(first_row, int(self.query_start.searchsorted(end, "left")), first, end)

    def micro_batches(self, max_tokens: int) -> Iterator["Batch"]:
        """Of about equal size, since a small last one would pay for reading all the weights again."""
        count = -(-self.num_tokens // max_tokens)
        for index in range(count):
            first = self.num_tokens * index // count
            end = self.num_tokens * (index + 1) // count
            yield self if count == 1 else self.tokens(first, end)

    def adapter_passes(self, max_adapters: int) -> Iterator["Batch"]:
        """Runs of whole rows, each with no more than that many different adapters."""
        first = 0
        seen: set[Adapter] = set()
        for row, adapter in enumerate(self.adapters or ()):
            if adapter and adapter not in seen and len(seen) == max_adapters:
                yield self.rows(first, row)
                first = row
                seen = set()
            if adapter:
                seen.add(adapter)
        yield self.rows(first, len(self.seq_lens)) if first else self

    def _slice(self, first_row: int, end_row: int, first: int, end: int) -> "Batch":
        starts = self.query_start[first_row : end_row + 1]
        rows = slice(first_row, end_row)
        query_start = starts.clip(first, end) - first
        seq_lens = self.seq_lens[rows] - np.maximum(starts[1:] - end, 0)
        states = None
        if self.states:
            parts = (seq_lens - np.diff(query_start), seq_lens, starts[:-1] >= first, starts[1:] <= end)
            states = tuple(map(RowState.cut, self.states[rows], *(part.tolist() for part in parts)))
        return Batch(
            self.token_ids[first:end],
            self.wants_logits[first:end],
            query_start,
            seq_lens,
            self.prefill_lens[rows],
            self.num_shared_blocks[rows],
            self.block_table[rows],
            None if self.window_table is None else self.window_table[rows],
            states,
            self.images and self.images.between(first, end),
            None if self.rope_positions is None else self.rope_positions[first:end],
            self.adapters and self.adapters[rows],
        )

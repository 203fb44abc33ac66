"""The forward pass: lays a step's rows out as one batch, and runs it on the device in micro-batches."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE, PADDING_BLOCK, blocks_for
from steeple.v1.scheduler_pb2 import WorkerLimits
from worker_svc.devices import MAX_SCORED_TOKENS, Device
from worker_svc.sampling.sampler import logprobs
from worker_svc.step.adapter import Adapter
from worker_svc.step.batch import Batch, ImageRows, Ints
from worker_svc.step.slot import Slot
from worker_svc.step.slot_images import SlotImages
from worker_svc.step.states import RowState


class Row(NamedTuple):
    """The tokens that a step computes for one request: a prefill chunk, or a decode with any drafts."""

    slot: Slot
    start: int
    token_ids: list[int]
    # How many of its last tokens get logits: 1 to sample, and 1 more for each of them that is a draft.
    num_logits: int
    scores_prompt: bool = False
    # Those of its slot, unless it is for a draft model, which sees only token ids.
    images: SlotImages | None = None
    adapter: Adapter | None = None

    @classmethod
    def decode(cls, slot: Slot, drafts: Sequence[int] = ()) -> "Row":
        token_ids = [slot.tokens[-1], *drafts]
        return cls(slot, len(slot.tokens) - 1, token_ids, len(token_ids), False, slot.images, slot.adapter)

    @property
    def drafts(self) -> list[int]:
        return self.token_ids[len(self.token_ids) + 1 - self.num_logits :]


def forward(device: Device, rows: Sequence[Row]) -> Tensor:
    """The rows' logits, one row after another. A prompt that is scored leaves its logprobs in its slot."""
    batch, scored = _lay_out(rows, device.limits)
    width = device.max_microbatch_tokens
    parts = []
    done = 0
    for micro in batch.micro_batches(min(width, MAX_SCORED_TOKENS) if any(scored) else width):
        logits = device.forward(micro)
        owners = scored[done : done + len(logits)]
        done += len(logits)
        if any(owners):
            _score_prompts(logits, owners)
            logits = logits[[row for row, owner in enumerate(owners) if owner is None]]
        parts.append(logits)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _lay_out(rows: Sequence[Row], limits: WorkerLimits) -> tuple[Batch, list[Slot | None]]:
    """Also, for each row of logits: the slot whose prompt logprobs it gives, or None if it samples."""
    token_ids: list[int] = []
    wants_logits: list[bool] = []
    scored: list[Slot | None] = []
    query_start = [0]
    per_row = []
    width = blocks_for(max(row.start + len(row.token_ids) for row in rows))
    table = np.full((len(rows), width), PADDING_BLOCK)
    for index, (slot, start, tokens, num_logits, scores_prompt, _, _) in enumerate(rows):
        token_ids += tokens
        # Each earlier position scores the prompt's next token.
        wants_logits += [scores_prompt] * (len(tokens) - num_logits) + [True] * num_logits
        if scores_prompt:
            scored += [slot] * (len(tokens) - num_logits)
        scored += [None] * num_logits
        query_start.append(len(token_ids))
        per_row.append((start + len(tokens), slot.prefill_len, slot.num_shared_blocks))
        table[index, : len(slot.blocks)] = slot.blocks[:width]
    lengths, prefill_lens, shared = np.array(per_row).T
    batch = Batch(
        np.array(token_ids),
        np.array(wants_logits),
        np.array(query_start),
        lengths,
        prefill_lens,
        shared,
        table,
        _window_table(rows, limits.window, width) if limits.window else None,
        # A draft model shares the slots, but has no recurrent layers.
        tuple(map(_advance_state, rows)) if limits.is_recurrent else None,
    )
    if any(row.images for row in rows):
        batch = replace(batch, images=_image_rows(rows, query_start), rope_positions=_rope_positions(rows, batch))
    if any(row.adapter for row in rows):
        batch = replace(batch, adapters=tuple(row.adapter for row in rows))
    return batch, scored


def _image_rows(rows: Sequence[Row], query_start: list[int]) -> ImageRows | None:
    tokens = []
    features = []
    for row, first in zip(rows, query_start, strict=False):
        for own in row.images.features_between(row.start, row.start + len(row.token_ids)) if row.images else ():
            tokens.append(first + own.tokens)
            features.append(own.features)
    return ImageRows(np.concatenate(tokens), torch.cat(features)) if tokens else None


def _rope_positions(rows: Sequence[Row], batch: Batch) -> Ints | None:
    if not any(row.images and row.images.has_grids for row in rows):
        return None
    positions = batch.positions_on_axes()
    for row, first in zip(rows, batch.query_start.tolist(), strict=False):
        if row.images:
            row.images.move_positions(positions[first : first + len(row.token_ids)])
    return positions


def _advance_state(row: Row) -> RowState:
    assert row.slot.state
    return row.slot.state.advance(row.start, row.start + len(row.token_ids), len(row.drafts))


def _window_table(rows: Sequence[Row], window: int, width: int) -> Ints:
    table = np.full((len(rows), width), PADDING_BLOCK)
    for index, row in enumerate(rows):
        first = max(0, row.start + 1 - window) // BLOCK_SIZE
        blocks = row.slot.window_blocks[first:width]
        table[index, first : first + len(blocks)] = blocks
    return table


def _score_prompts(logits: Tensor, owners: list[Slot | None]) -> None:
    row = 0
    for slot, run in groupby(owners):
        count = len(list(run))
        if slot is not None:
            following = slot.tokens[len(slot.prompt_logprobs) + 1 :][:count]
            num_top = [slot.sampling.prompt_logprobs] * count
            slot.prompt_logprobs += logprobs(logits[row : row + count], following, num_top)
        row += count

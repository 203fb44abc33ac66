"""Runs one plan: update the slots, lay out the batch, compute, sample."""

from itertools import groupby
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE, PADDING_BLOCK
from steeple.v1.worker_pb2 import ExecuteRequest, ExecuteResponse
from worker_svc.batch import Batch
from worker_svc.devices import MAX_SCORED_TOKENS, Device, PlanError, QueuingDevice
from worker_svc.queued_step import QueuedStep
from worker_svc.sampling.sampler import Sampler, logprobs
from worker_svc.slot import Slot
from worker_svc.slot_table import SlotTable

# With nothing to run, the scheduler asks after grammars with empty plans. A new request waits this long at most.
GRAMMAR_WAIT_SECONDS = 0.01


class Runner:
    """Lives as long as one scheduler's stream."""

    def __init__(self, device: Device, sampler: Sampler) -> None:
        self._table = SlotTable(device.limits.max_num_seqs, sampler.grammars)
        self.slots = self._table.admitted
        self._device, self._sampler = device, sampler
        self._queuing = device if isinstance(device, QueuingDevice) else None
        self._queued: QueuedStep | None = None

    def run(self, plan: ExecuteRequest) -> ExecuteResponse:
        outcome = self.launch(plan)
        return outcome.result() if isinstance(outcome, QueuedStep) else outcome

    @torch.no_grad()
    def launch(self, plan: ExecuteRequest) -> ExecuteResponse | QueuedStep:
        """Does not wait for a device that queues its work, unless a row needs its tokens on the host."""
        started = perf_counter()
        if self._queued:
            self._queued.read_previous()  # The device holds the tokens of one step only.
        self._table.update(plan)
        self._check_bounds(plan)
        if not plan.slots:
            self._table.wait_for_a_grammar(GRAMMAR_WAIT_SECONDS)
            return ExecuteResponse(step=plan.step, compiling=self._table.compiling)
        slots = [self.slots[index] for index in plan.slots]
        batch, scored = _lay_out(plan, slots)
        logits = self._forward(batch, scored)
        sampled = [slot for slot, samples in zip(slots, plan.samples, strict=True) if samples]
        if self._queuing and not any(self._sampler.needs_host(slot) for slot in sampled):
            drawn = self._sampler.choose(logits, sampled)[:2] if sampled else ()
            if drawn:
                self._queuing.feed(drawn[0])
            copy = self._queuing.read_back(drawn)
            self._queued = QueuedStep(plan.step, sampled, copy, started, self._queued, self._table.compiling)
            return self._queued
        if self._queued:
            started, self._queued = max(started, self._queued.wait()), None
        tokens, details = self._sampler.sample(logits, sampled) if sampled else ([], {})
        response = ExecuteResponse(step=plan.step, token_ids=tokens, details=details, compiling=self._table.compiling)
        for position, (slot, token) in enumerate(zip(sampled, tokens, strict=True)):
            slot.tokens.append(token)
            if slot.prompt_logprobs:
                response.details[position].prompt_logprobs.extend(slot.prompt_logprobs)
                slot.prompt_logprobs.clear()
        response.seconds = perf_counter() - started
        return response

    def _check_bounds(self, plan: ExecuteRequest) -> None:
        """The kernels check none."""
        limits = self._device.limits
        for block in (*plan.new_blocks, *(block for new in plan.admissions for block in new.shared_blocks)):
            if not PADDING_BLOCK < block < limits.num_blocks:
                raise PlanError(f"block {block} is outside the pool of {limits.num_blocks}")
        for index, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            slot = self.slots[index]
            room = min(len(slot.tokens), len(slot.blocks) * BLOCK_SIZE, limits.max_model_len)
            if not 0 <= start < start + count <= room:
                raise PlanError(f"slot {index} has tokens, blocks and context for {room} tokens, not {start + count}")
            # With fixed shapes, a chunk recomputes shared blocks and sends those writes to the padding block.
            if start < slot.num_shared_blocks * BLOCK_SIZE and not limits.fixed_shapes:
                raise PlanError(f"slot {index} would write to a shared block")

    def _forward(self, batch: Batch, scored: list[Slot | None]) -> Tensor:
        """The logits of the rows that sample. `scored` names, for each row of logits, any prompt that it scores."""
        width = self._device.max_microbatch_tokens
        parts, done = [], 0
        for micro in batch.micro_batches(min(width, MAX_SCORED_TOKENS) if any(scored) else width):
            logits = self._device.forward(micro)
            owners, done = scored[done : done + len(logits)], done + len(logits)
            if any(owners):
                _score_prompts(logits, owners)
                logits = logits[[row for row, owner in enumerate(owners) if owner is None]]
            parts.append(logits)
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _lay_out(plan: ExecuteRequest, slots: list[Slot]) -> tuple[Batch, list[Slot | None]]:
    token_ids: list[int] = []
    wants_logits: list[bool] = []
    scored: list[Slot | None] = []
    query_start, seq_lens = [0], []
    table = np.full((len(slots), max(len(slot.blocks) for slot in slots)), PADDING_BLOCK)
    rows = zip(slots, plan.starts, plan.counts, plan.samples, strict=True)
    for row, (slot, start, count, samples) in enumerate(rows):
        token_ids += slot.tokens[start : start + count]
        if slot.wants_prompt_logprobs:
            # Each position scores the prompt's next token, apart from the last, which has none to score.
            wants_logits += [True] * count
            scored += [slot] * (count - 1 if samples else count)
        else:
            wants_logits += [False] * (count - 1) + [samples]
        if samples:
            scored.append(None)
        query_start.append(len(token_ids))
        seq_lens.append(start + count)
        table[row, : len(slot.blocks)] = slot.blocks
    per_row = seq_lens, [slot.prefill_len for slot in slots], [slot.num_shared_blocks for slot in slots]
    lengths, prefill_lens, shared = np.array(per_row)
    batch = Batch(
        np.array(token_ids), np.array(wants_logits), np.array(query_start), lengths, prefill_lens, shared, table
    )
    return batch, scored


def _score_prompts(logits: Tensor, owners: list[Slot | None]) -> None:
    row = 0
    for slot, run in groupby(owners):
        count = len(list(run))
        if slot is not None:
            following = slot.tokens[len(slot.prompt_logprobs) + 1 :][:count]
            num_top = [slot.sampling.prompt_logprobs] * count
            slot.prompt_logprobs += logprobs(logits[row : row + count], following, num_top)
        row += count

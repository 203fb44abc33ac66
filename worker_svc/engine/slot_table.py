"""Which request is in which slot. This is the one place that reads a plan's slots, blocks and rows."""

import weakref
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import starmap, zip_longest

import structlog
from llguidance import LLMatcher

from steeple.common.blocks import BLOCK_SIZE, PADDING_BLOCK, blocks_for
from steeple.v1.scheduler_pb2 import WorkerLimits
from steeple.v1.worker_pb2 import Admission, ExecuteRequest, Preparation, Sampling
from worker_svc.devices import PlanError
from worker_svc.engine.image_table import ImageTable
from worker_svc.kv.kept_cache import KeptCache
from worker_svc.rows import Row
from worker_svc.sampling.grammar import Grammars
from worker_svc.step.live_state import LiveState
from worker_svc.step.slot import Slot
from worker_svc.step.states import EMPTY_STATE

log = structlog.get_logger()


class SlotTable:
    def __init__(self, limits: WorkerLimits, grammars: Grammars, images: ImageTable, cache: KeptCache) -> None:
        self.admitted: dict[int, Slot] = {}
        self._limits = limits
        self._grammars = grammars
        self._images = images
        self._cache = cache
        # For every slot in use. The choices of a call share one object.
        self._options: dict[int, Sampling] = {}
        # For the slots that are prepared and not yet admitted.
        self._matchers: dict[int, Future[LLMatcher]] = {}
        # When the stream ends, grammars that nobody wants must not hold up the next stream's, nor the exit.
        weakref.finalize(self, _cancel, self._matchers)

    @property
    def compiling(self) -> list[int]:
        return [index for index, matcher in self._matchers.items() if not matcher.done()]

    def wait_for_a_grammar(self, timeout: float) -> None:
        if compiling := self.compiling:
            wait([self._matchers[index] for index in compiling], timeout, FIRST_COMPLETED)

    def apply(self, plan: ExecuteRequest) -> tuple[list[Slot], list[Row]]:
        """Returns the plan's decoding slots and its prefill chunks. Checks the bounds, since the kernels check none."""
        released = []
        for index in plan.releases:
            if slot := self.admitted.pop(index, None):
                released.append(slot.blocks)
            self._options.pop(index, None)
            if matcher := self._matchers.pop(index, None):
                matcher.cancel()
        self._images.apply(plan)
        for preparation in plan.preparations:
            options = self._occupy(preparation)
            self._matchers[preparation.slot] = self._grammars.prepare(options, list(preparation.output_ids))
        for admission in plan.admissions:
            self._admit(admission)
        if unknown := {*plan.slots, *plan.new_block_slots} - self.admitted.keys():
            raise PlanError(f"slot {min(unknown)} is empty")
        self._add_blocks(plan)
        self._cache.apply(plan, released, self.admitted)
        split = plan.num_decodes
        decoding = [self._computable(index, len(self.admitted[index].tokens) - 1, 1) for index in plan.slots[:split]]
        chunks = zip(plan.slots[split:], plan.starts[split:], plan.counts[split:], plan.samples[split:], strict=True)
        return decoding, list(starmap(self._chunk, chunks))

    def _add_blocks(self, plan: ExecuteRequest) -> None:
        new = zip(plan.new_block_slots, plan.new_blocks, strict=True)
        for (index, block), snapshot in zip_longest(new, plan.new_snapshots):
            slot = self.admitted[index]
            slot.blocks.append(block)
            if snapshot and slot.state:
                slot.state.snapshots.append((len(slot.blocks) * BLOCK_SIZE, self._state_of(snapshot)))
        _check_blocks(plan.new_blocks, self._limits.num_blocks)
        if self._limits.num_window_blocks:
            for index, block in zip(plan.new_block_slots, plan.new_window_blocks, strict=True):
                self.admitted[index].window_blocks.append(block)
            _check_blocks(plan.new_window_blocks, self._limits.num_window_blocks)

    def _chunk(self, index: int, start: int, count: int, samples: bool) -> Row:
        slot = self._computable(index, start, count)
        room = min(len(slot.tokens), len(slot.blocks) * BLOCK_SIZE, self._limits.max_model_len)
        if not 0 <= start < start + count <= room:
            raise PlanError(f"slot {index} has tokens, blocks and context for {room} tokens, not {start + count}")
        if slot.state and start != slot.state.num_tokens:
            raise PlanError(f"slot {index} has a recurrent state of {slot.state.num_tokens} tokens, not {start}")
        tokens = slot.tokens[start : start + count]
        return Row(slot, start, tokens, 1 if samples else 0, slot.wants_prompt_logprobs, slot.images, slot.adapter)

    def _computable(self, index: int, start: int, count: int) -> Slot:
        slot = self.admitted[index]
        # With fixed shapes, a chunk recomputes shared blocks and sends those writes to the padding block.
        if start < slot.num_shared_blocks * BLOCK_SIZE and not self._limits.fixed_shapes:
            raise PlanError(f"slot {index} would write to a shared block")
        if slot.images:
            self._images.check_encoded(index, slot, start, start + count)
        return slot

    def _admit(self, admission: Admission) -> None:
        _check_blocks(admission.shared_blocks, self._limits.num_blocks)
        _check_blocks(admission.shared_window_blocks, self._limits.num_window_blocks)
        num_in_window = min(len(admission.shared_blocks), blocks_for(self._limits.window))
        if len(admission.shared_window_blocks) != num_in_window:
            raise PlanError(f"slot {admission.slot} needs {num_in_window} shared blocks of the window pool")
        if matcher := self._matchers.pop(admission.slot, None):
            slot = Slot.admit(admission, self._options[admission.slot])
            slot.matcher = matcher.result()
            slot.num_matched = slot.num_generated
        else:
            slot = Slot.admit(admission, self._occupy(admission))
        slot.max_len = min(slot.max_len, self._limits.max_model_len + 1)
        if self._limits.is_recurrent:
            num_cached = slot.num_shared_blocks * BLOCK_SIZE + admission.num_partial_tokens
            source = self._state_of(admission.snapshot) if num_cached else EMPTY_STATE
            slot.state = LiveState(1 + admission.slot, source, num_cached)
        if admission.adapter:
            slot.adapter = self._cache.adapters.get(admission.adapter)
            if slot.adapter is None:
                raise PlanError(f"slot {admission.slot} needs the adapter {admission.adapter}, which is not held")
        if admission.images:
            slot.images = self._images.admit(admission, slot.tokens)
        self.admitted[admission.slot] = slot
        log.info(
            "request_admitted",
            request_id=admission.request_id,
            trace_id=admission.trace_id or None,
            num_tokens=len(admission.token_ids),
            shared_blocks=len(admission.shared_blocks),
        )

    def _state_of(self, snapshot: int) -> int:
        """A device's snapshots follow its live states."""
        if not 0 < snapshot <= self._limits.num_snapshots:
            raise PlanError(f"snapshot {snapshot} is outside the pool of {self._limits.num_snapshots}")
        return self._limits.max_num_seqs + snapshot

    def _occupy(self, newcomer: Preparation | Admission) -> Sampling:
        if newcomer.slot in self._options or not 0 <= newcomer.slot < self._limits.max_num_seqs:
            raise PlanError(f"slot {newcomer.slot} is not free")
        if not newcomer.HasField("same_as_slot"):
            options = Sampling()
            options.CopyFrom(newcomer.sampling)  # A reference would keep the whole plan alive.
        elif newcomer.same_as_slot in self._options:
            options = self._options[newcomer.same_as_slot]
        else:
            raise PlanError(f"slot {newcomer.same_as_slot} is empty")
        self._options[newcomer.slot] = options
        return options


def _check_blocks(blocks: Iterable[int], pool_size: int) -> None:
    for block in blocks:
        if not PADDING_BLOCK < block < pool_size:
            raise PlanError(f"block {block} is outside the pool of {pool_size}")


def _cancel(matchers: dict[int, Future[LLMatcher]]) -> None:
    for matcher in matchers.values():
        matcher.cancel()

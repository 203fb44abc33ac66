"""Continuous batching and chunked prefill on Spyre: a step is one fixed-width chunk, or one decode batch."""

from collections.abc import Iterator
from math import inf

from scheduler_svc.core.config import Config
from scheduler_svc.core.plan import Plan
from scheduler_svc.core.policies.itl_budget import ItlBudget
from scheduler_svc.core.replicas.admission import Offers, admit_next
from scheduler_svc.core.replicas.decoder import Replica
from scheduler_svc.core.request import Request, Sequence
from scheduler_svc.core.step_cost import Work
from steeple.common.blocks import BLOCK_SIZE
from steeple.common.spyre_shapes import batch_tkv, chunk_span


class FixedShapeReplica(Replica):
    """A worker whose programs are compiled for fixed shapes."""

    def work(self, plan: Plan) -> Work:
        """A padded chunk costs its full width."""
        work = plan.work()
        return work._replace(prefill_tokens=self.limits.max_num_batched_tokens) if work.prefill_tokens else work

    def can_serve(self, request: Request) -> bool:
        return super().can_serve(request) and not request.needs_every_position

    def first_to_compute(self, request: Request, num_cached: int) -> int:
        """Memory is shared by block, but work is skipped only by whole chunks."""
        return chunk_span(len(request.tokens), self.limits.max_num_batched_tokens, num_cached)[0]


class InterleavedPolicy:
    def __init__(self, replica: Replica, config: Config) -> None:
        self._replica = replica
        self._config = config
        self._decoders: list[Sequence] = []  # In the order that settles ties between them.
        self._after_chunk = False

    def fill(self, plan: Plan, offers: Offers) -> None:
        self._decoders = [s for s in self._decoders if s.request.sequence is s and not s.is_spent]
        # A row that yielded nothing, for want of a block, is not spent after all.
        if self._config.burst_seconds:
            known = set(self._decoders)
            self._decoders += [s for s in self._replica.sequences if s.decoding and not s.is_spent and s not in known]
        has_decoders = bool(self._decoders)
        follows_chunk = self._after_chunk
        if sequence := self._next_to_prefill(plan, offers(inf)):
            self._chunk(plan, sequence)
        elif has_decoders:
            self._decode(plan)
        # While anyone decodes, images get one turn between two tokens.
        if self._replica.images.pending and (plan.num_decodes or not has_decoders):
            plan.encode_seconds = self._encode_seconds(plan, follows_chunk)

    def _encode_seconds(self, plan: Plan, follows_chunk: bool) -> float:
        replica = self._replica
        work = replica.work(plan)
        row_seconds = replica.cost.predict(work)
        if work.decodes and follows_chunk:
            row_seconds += replica.cost.predict(Work(prefill_tokens=replica.limits.max_num_batched_tokens))
        decodes = Work(work.decodes, work.decode_context)
        return ItlBudget(replica.cost, decodes, self._config.target_itl_seconds).encode_seconds(row_seconds)

    def _next_to_prefill(self, plan: Plan, offers: Iterator[Request]) -> Sequence | None:
        """One prompt at a time: the one that has begun, or else a new one. None leaves the step to the decoders."""
        for sequence in self._replica.sequences:
            if not sequence.decoding:
                return None if self._decoders_go_first() else sequence
        # With only paused requests left, one prompt may start, but not two in a row: that could starve them.
        only_paused_left = all(sequence.num_missed for sequence in self._decoders)
        if only_paused_left and not self._after_chunk:
            return admit_next(self._replica, plan, offers)
        return None if self._decoders_go_first() else admit_next(self._replica, plan, offers)

    def _decoders_go_first(self) -> bool:
        if not self._decoders:
            return False
        if any(sequence.num_missed for sequence in self._decoders):
            return True
        return self._config.interleave and self._after_chunk

    def _chunk(self, plan: Plan, sequence: Sequence) -> None:
        start, end = chunk_span(sequence.num_known, self._replica.limits.max_num_batched_tokens, sequence.num_computed)
        self._replica.cache.allocate(plan, sequence, end)
        plan.add_chunk(sequence, end - start)
        if sequence.decoding:
            self._decoders.insert(0, sequence)
        self._after_chunk = True

    def _decode(self, plan: Plan) -> None:
        limit = self._replica.limits.max_batch_tkv
        batch = sorted(self._decoders, key=lambda s: (-s.num_missed, s.num_known - s.request.prompt_len))
        if any(earlier.burst_seconds for earlier in self._replica.in_flight) and not self._may_run_ahead():
            return  # Near the limit, the exact lengths are needed.
        if limit and _volume(batch) > limit:
            ranked = batch
            batch = []
            for sequence in ranked:
                if _volume([*batch, sequence]) <= limit:
                    batch.append(sequence)
        self._decoders = [s for s in self._decoders if not (s.num_missed and s in batch)]
        self._decoders += [s for s in batch if s.num_missed]  # Resumed requests go to the back.
        for sequence in self._decoders:
            sequence.num_missed = 0 if sequence in batch else sequence.num_missed + 1
        for sequence in self._replica.cache.short_of_room(batch):
            self._replica.cache.allocate(plan, sequence, sequence.num_known)
        plan.add_decodes(batch)
        self._after_chunk = False
        # A burst would only hold up a prompt between its chunks, an image, or the news that a grammar is ready.
        is_awaited = self._replica.preparations.computing or not all(s.decoding for s in self._replica.sequences)
        if self._config.burst_seconds and not is_awaited and self._may_run_ahead():
            plan.burst_seconds = self._config.burst_seconds
            self._replica.cache.allocate_lookahead(plan)

    def _may_run_ahead(self) -> bool:
        """Whether every step is within the limit, wherever in its blocks each row is, and with one more block."""
        widest = max(map(self._replica.cache.num_allocated_tokens, self._decoders)) + BLOCK_SIZE
        return len(self._decoders) * widest <= (self._replica.limits.max_batch_tkv or inf)


def _volume(batch: list[Sequence]) -> int:
    """What --max-batch-tkv limits: the rows times the padded length of the longest."""
    return len(batch) * batch_tkv(sequence.num_known for sequence in batch)

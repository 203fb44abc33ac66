"""Continuous batching with chunked prefill, for cpu and cuda.

A step's token budget goes to decodes, then unfinished prefills, then new prompts. When the cache is full, preemption
takes a request's blocks. The inter-token latency (ITL) target bounds what prefills and images add to a step.
"""

from collections.abc import Callable, Iterator
from math import inf

from scheduler_svc.core.config import Config, Role
from scheduler_svc.core.plan import Plan
from scheduler_svc.core.policies.itl_budget import ItlBudget
from scheduler_svc.core.replicas.admission import Offers, admit_next
from scheduler_svc.core.replicas.decoder import Replica, least_deserving
from scheduler_svc.core.request import Sequence
from scheduler_svc.core.step_cost import Work

# Most of what the services cost is paid once a plan, so a long burst aims at 6 steps. The half allows for a slow one.
LONG_BURST_STEPS = 6.5


class MixedPolicy:
    def __init__(self, replica: Replica, config: Config, preempt: Callable[[Sequence], None]) -> None:
        self._replica = replica
        self._config = config
        self._preempt = preempt

    def fill(self, plan: Plan, offers: Offers) -> None:
        replica = self._replica
        before = replica.num_requests
        plan.add_decodes(self._decodes(plan))
        replica.is_short_of_blocks |= replica.num_requests < before
        self._prefills(plan, offers)
        if not (plan.sequences or replica.in_flight or replica.has_transfers) and len(replica.sequences) > 1:
            # Half-finished prefills hold every block between them.
            self._preempt(replica.sequences[-1])
            replica.is_short_of_blocks = True
            self.fill(plan, offers)
            return
        if replica.images.pending:
            plan.encode_seconds = self._itl_budget(plan).encode_seconds(replica.cost.predict(plan.work()))
        if 0 < plan.num_decodes == len(plan.sequences):
            # A burst would delay a request that is about to be ready, and take the images' time.
            preparations = replica.preparations
            plan.burst_seconds = 0 if preparations.computing or preparations.loading else self._burst_seconds(plan)
            if plan.burst_seconds or replica.limits.speculates:
                replica.cache.allocate_lookahead(plan)

    def _itl_budget(self, plan: Plan) -> ItlBudget:
        replica = self._replica
        decodes = Work(plan.num_decodes, sum(plan.starts[: plan.num_decodes]))
        return ItlBudget(replica.cost, decodes, self._config.target_itl_seconds, bool(replica.images.pending))

    def _burst_seconds(self, plan: Plan) -> float:
        if self._replica.limits.role == Role.DECODE:  # It is there to keep streams even.
            return self._config.burst_seconds
        wanted = LONG_BURST_STEPS * self._replica.cost.predict(plan.work())
        return max(self._config.burst_seconds, min(wanted, self._config.long_burst_seconds))

    def _decodes(self, plan: Plan) -> list[Sequence]:
        replica = self._replica
        cache = replica.cache
        rows = [s for s in replica.sequences if s.decoding and s.num_known < s.max_len and not s.is_leaving]
        del rows[replica.limits.max_num_batched_tokens :]
        left_out = set()
        for sequence in cache.short_of_room(rows):
            while sequence not in left_out and cache.num_allocatable_tokens(sequence) < sequence.num_known:
                if any(s.is_spent for s in replica.sequences) or cache.will_release():
                    # Waiting for a result that ends a sequence, or moves a window on, costs less than a recompute.
                    left_out.add(sequence)
                elif replica.preparations.loading:  # Its request is newer than any that runs.
                    newest = replica.preparations.loading[-1]
                    newest.request.timeline.end_wait(plan.issued)
                    replica.give_back(newest)
                else:
                    # A plan cannot both give a slot blocks and release it.
                    victim = least_deserving([s for s in replica.sequences if s.slot not in plan.new_block_slots])
                    left_out.add(victim)
                    self._preempt(victim)
            if sequence not in left_out:
                cache.allocate(plan, sequence, sequence.num_known)
        return [s for s in rows if s not in left_out] if left_out else rows

    def _prefills(self, plan: Plan, offers: Offers) -> None:
        """Adds chunks until the tokens, the blocks or the seconds of the ITL target run out."""
        replica = self._replica
        in_order = self._to_prefill(plan, offers)
        budget = replica.limits.max_num_batched_tokens - plan.num_decodes
        itl_budget = None
        while budget > 0 and (sequence := next(in_order, None)):
            start = sequence.num_computed
            count = min(sequence.num_known - start, budget, self._config.long_prefill_token_threshold or budget)
            room = replica.cache.num_allocatable_tokens(sequence) - start
            if count > room:
                count = room
                replica.is_short_of_blocks = True
            if not count:
                continue
            # Worked out only now, since most steps have no prefill.
            itl_budget = itl_budget or self._itl_budget(plan)
            count = itl_budget.spend(start, count)
            replica.cache.allocate(plan, sequence, start + count)
            plan.add_chunk(sequence, count)
            budget -= count
            if itl_budget.seconds_left <= 0:
                return

    def _to_prefill(self, plan: Plan, offers: Offers) -> Iterator[Sequence]:
        """Unfinished prefills, and then new prompts. A tenant's long prompt holds up no tenant that is behind it."""
        unfinished = [sequence for sequence in self._replica.sequences if not sequence.decoding]
        for sequence in sorted(unfinished, key=lambda each: each.request.share.counter):
            yield from self._admit(plan, offers, below=sequence.request.share.counter)
            yield sequence
        yield from self._admit(plan, offers, below=inf)

    def _admit(self, plan: Plan, offers: Offers, below: float) -> Iterator[Sequence]:
        requests = offers(below)
        while not self._replica.is_short_of_blocks and (sequence := admit_next(self._replica, plan, requests)):
            yield sequence

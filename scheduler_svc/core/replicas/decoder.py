"""The scheduler's exact picture of a worker that generates: its slots, its sequences and its plans in flight."""

from collections import deque
from collections.abc import Collection
from math import inf

from scheduler_svc.core.cache.history import History
from scheduler_svc.core.cache.image_cache import Images
from scheduler_svc.core.cache.kv_cache_manager import KvCacheManager
from scheduler_svc.core.config import Limits, Role
from scheduler_svc.core.plan import Handoff, Plan, Result
from scheduler_svc.core.replicas.base import BaseReplica
from scheduler_svc.core.replicas.preparations import Preparations
from scheduler_svc.core.replicas.suspects import may_join
from scheduler_svc.core.request import Preparation, Request, Sequence
from scheduler_svc.core.tenants import Share
from scheduler_svc.core.timeline import Clocks

# While requests end at least once in this many steps, their slots even out the tenants' shares with no preemption.
TURNOVER_STEPS = 32


class Replica(BaseReplica[Request, Plan]):
    def __init__(self, worker_id: str, limits: Limits, prefix_caching: bool, history: History) -> None:
        super().__init__(worker_id, limits, limits.capacity, KvCacheManager(limits, prefix_caching))
        self.sequences: list[Sequence] = []  # Oldest first.
        self.preparations = Preparations()
        self.history = history
        # The fingerprints of the LoRA adapters that it holds.
        self.adapters: set[str] = set()
        # Its last plan admitted no more, for want of blocks.
        self.is_short_of_blocks = False
        self.releases: list[int] = []
        # Those that have their first token and are being stored for a decode worker, or will be with the next plan.
        self.handoffs: list[Sequence] = []
        # For the scheduler to move once a plan is filled: those that it took from the queue, and those that go back.
        self.taken: list[Request] = []
        self.returned: list[Request] = []
        # Prompt tokens that it has yet to compute, in flight or not.
        self.backlog = 0
        self.clocks = Clocks()
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._num_requests = 0
        # For its last sequences to end: its count of steps then, and their tenants' shares.
        self._recent_ends: deque[tuple[int, Share]] = deque(maxlen=TURNOVER_STEPS)
        # Those of its requests that another worker was running when it died. Nearly always none.
        self._struck: set[Request] = set()

    @property
    def requests(self) -> list[Request]:
        return [s.request for s in self.sequences] + [p.request for p in self.preparations]

    @property
    def num_requests(self) -> int:
        return self._num_requests

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    @property
    def num_free_slots(self) -> int:
        return len(self._free_slots)

    @property
    def num_spare_slots(self) -> int:
        """The free ones, less those that the requests which it has taken are waiting for. It may be negative."""
        return len(self._free_slots) - sum(preparation.slot is None for preparation in self.preparations.ready)

    @property
    def is_full(self) -> bool:
        """It has no slot or no blocks for another request, and none of its own is about to end."""
        has_room = self.num_spare_slots > 0 and not self.is_short_of_blocks
        return not (has_room or any(sequence.is_spent for sequence in self.sequences))

    @property
    def awaits_first_token(self) -> bool:
        """Whether its last plan ends a prefill that is to be handed off. A plan queued behind would delay that."""
        return bool(self.in_flight) and any(s.is_leaving and s.decoding for s in self.in_flight[-1].sequences)

    @property
    def is_idle(self) -> bool:
        return not (self.in_flight or self._num_requests or self.releases or self.images.releases)

    @property
    def has_transfers(self) -> bool:
        """Each ends by itself, and the worker then says so."""
        return bool(self.preparations.loading or self.handoffs)

    @property
    def expected_seconds(self) -> float:
        return super().expected_seconds + self.in_flight[0].encode_seconds

    @property
    def num_paused(self) -> int:
        return sum(1 for sequence in self.sequences if sequence.num_missed)

    def end_step(self, now: float, result: Result) -> Plan:
        """Retires the oldest plan and records its time. A mixed step is split by what its decodes alone would take."""
        elapsed = now - self.step_started
        plan = self.in_flight.popleft()
        self.last_result = now
        self.totals.num_steps += result.num_steps
        self.backlog -= sum(plan.counts[plan.num_decodes :])
        if result.encode_seconds:  # To those that decode, it is an interruption like a prefill.
            for preparation in self.preparations.encoding:
                preparation.request.timeline.worker_seconds += result.encode_seconds / len(self.preparations.encoding)
            encoding = min(result.encode_seconds, elapsed)
            self.clocks = Clocks(self.clocks.prefill + encoding, self.clocks.decode)
            elapsed -= encoding
        if plan.sequences:
            work = self.work(plan)
            decode = elapsed
            if work.prefill_tokens:
                decode = min(elapsed, self.cost.predict_decodes(work)) if work.decodes else 0.0
            self.clocks = Clocks(self.clocks.prefill + (elapsed - decode), self.clocks.decode + decode)
            # Fitting costs as much as planning does, and plain decode steps say little that is new.
            worth_fitting = work.prefill_tokens or plan.step % 4 == 0
            # Drafts make a step wider than its plan says.
            if worth_fitting and result.num_steps and not result.drafted:
                self.cost.observe(work, result.seconds / result.num_steps)
        return plan

    def accepts(self, request: Request) -> bool:
        return super().accepts(request) and (not request.adapter or request.adapter in self.adapters)

    def is_meant_for(self, request: Request) -> bool:
        """For one in the queue."""
        role = self.limits.role
        return self.accepts(request) and (role == request.role or Role.BOTH in (role, request.role))

    def has_room_for(self, request: Request, without: Collection[Sequence] = ()) -> bool:
        return self.cache.can_admit(request, self.cache.get_computed_blocks(request), self.capacity, without)

    def can_start(self, request: Request, without: Collection[Sequence] = ()) -> bool:
        """Whether there are a slot and blocks for it, once those in `without` are preempted."""
        if preparation := request.preparation:
            num_slots = self.num_free_slots + (preparation.slot is not None)
        else:
            num_slots = self.num_spare_slots
        return num_slots + len(without) > 0 and self.has_room_for(request, without)

    def has_freed_slots_for(self, share: Share) -> bool:
        """Whether other tenants' requests have been ending lately."""
        since = self.totals.num_steps - TURNOVER_STEPS
        return any(step > since and owner is not share for step, owner in self._recent_ends)

    def count_reusable(self, hashes: list[bytes], num_cached: int) -> int:
        """How many tokens of the prefix with these hashes it has, or can probably load."""
        return max(num_cached, self.history.count_computed(hashes)) if self.limits.store_identity else num_cached

    def may_take_now(self, request: Request) -> bool:
        """False while it has enough to prepare, or while its crash could be blamed on the wrong request."""
        if request.grammar and not self.preparations.has_room_for_grammar(request):
            return False
        if request.images and not self._may_take_images(request):
            return False
        if not (self._struck or request.strikes):
            return True
        self._struck = {member for member in self._struck if member.has_strikes}
        return may_join(request, self._struck)

    def may_go_on_with(self, preparation: Preparation) -> bool:
        """Whether a ready one has a slot or can get one, and whether its grammar is compiled or can be."""
        request = preparation.request
        if preparation.slot is None and not self.has_free_slot:
            return False
        return bool(preparation.grammar_step) or not request.grammar or self.preparations.has_room_for_grammar(request)

    def needed_images(self, request: Request) -> Images:
        """If it were admitted now."""
        return request.images_after(self.cache.get_computed_blocks(request).num_tokens)

    def first_to_compute(self, request: Request, num_cached: int) -> int:
        """The position at which its prefill begins."""
        return num_cached

    def add_news(self, plan: Plan) -> None:
        """Completes a plan that is sure to be sent."""
        plan.releases = self.releases
        self.releases = []
        if self.cache.full.pool.news:
            self.history.add(self.cache.full.pool.news.values())
        plan.published = self.cache.take_news()

    def order_handoffs(self, plan: Plan) -> None:
        orders = []
        for sequence in self.handoffs:
            if not sequence.handoff_step:
                sequence.handoff_step = plan.step
                seconds = self.cost.chunk_seconds(0, sequence.num_computed)
                orders.append(Handoff(sequence.slot, sequence.request.computed_hashes(), seconds))
        plan.handoffs = orders

    def confirm(self, sequence: Sequence, num_new: int, num_unreplayed: int, before: Clocks, now: float) -> None:
        """Records the tokens that its request has just gained. `before` is the clocks as their plan began."""
        request = sequence.request
        mark = sequence.clocks
        if mark is None:  # Any earlier token came before a preemption or a move.
            request.timeline.add_token(now, 0.0, inf)
            self.images.free(request)  # Its prefill is done.
        else:  # Others' prefills interrupted it, and decode steps that it was not in stalled it.
            request.timeline.add_token(now, self.clocks.prefill - mark.prefill, before.decode - mark.decode)
        sequence.clocks = self.clocks
        self.totals.generated_tokens += num_new
        request.share.charge(num_new)
        # The last token is not in the cache yet, and its place may hold a rejected draft.
        self.cache.cache_blocks(sequence, len(request.tokens) - 1, num_unreplayed)

    def count_chunk(self, request: Request, end: int) -> None:
        """Its tenant pays for each prompt token once, and not for those that were cached."""
        timeline = request.timeline
        num_new = max(0, min(end, request.prompt_len) - timeline.num_prefilled_tokens)
        timeline.num_prefill_chunks += 1
        timeline.num_prefilled_tokens += num_new
        request.share.charge(num_new)

    def count_drafts(self, request: Request, drafted: int, accepted: int) -> None:
        request.timeline.num_draft_tokens += drafted
        request.timeline.num_accepted_tokens += accepted
        self.totals.draft_tokens += drafted
        self.totals.accepted_tokens += accepted

    def release(self, sequence: Sequence) -> None:
        if not sequence.decoding:
            self.backlog -= sequence.num_known - sequence.num_computed
        if sequence.request.end:
            self._recent_ends.append((self.totals.num_steps, sequence.request.share))
        sequence.request.sequence = None
        self.cache.free(sequence)
        self.sequences.remove(sequence)
        if sequence in self.handoffs:
            self.handoffs.remove(sequence)
        self._let_go(sequence.request, sequence.slot)

    def abandon(self, preparation: Preparation) -> None:
        request = preparation.request
        if request.preparation:
            self.preparations.remove(preparation)
        if request in self.cache.loads:
            self.cache.end_load(request)
        self._let_go(request, preparation.slot)

    def give_back(self, preparation: Preparation) -> None:
        """To the queue, once the plan is filled."""
        self.abandon(preparation)
        self.returned.append(preparation.request)

    def take(self, request: Request) -> Preparation:
        """From the queue. Most requests need nothing, and are admitted at once."""
        if request.has_strikes:
            self._struck.add(request)
        self._num_requests += 1
        request.count_running(1)
        self.taken.append(request)
        request.timeline.worker = self.id
        request.timeline.has_store = bool(self.limits.store_identity)
        return Preparation(request, self.id)

    def slot_for(self, preparation: Preparation) -> int:
        if preparation.slot is None:
            preparation.slot = self._free_slots.pop()
        return preparation.slot

    def free_slot_of(self, preparation: Preparation) -> None:
        self._free(preparation.slot)
        preparation.slot = None

    def _may_take_images(self, request: Request) -> bool:
        needed = self.needed_images(request)
        if not self.images.has_room(needed):
            return False
        if self.images.are_encoded(needed):
            return True
        return len(self.preparations) < self.limits.max_num_seqs and self.images.may_encode(needed)

    def _let_go(self, request: Request, slot: int | None) -> None:
        self._struck.discard(request)
        self._num_requests -= 1
        request.count_running(-1)
        self.images.free(request)
        self._free(slot)

    def _free(self, slot: int | None) -> None:
        if slot is not None:
            self._free_slots.append(slot)
            self.releases.append(slot)


def least_deserving(sequences: list[Sequence]) -> Sequence:
    """Whom to preempt: of the tenant that is furthest ahead, the worst priority, the widest call, and the newest."""

    def rank(sequence: Sequence) -> tuple[float, int, int]:
        request = sequence.request
        return request.share.counter, request.priority, request.call.num_running

    return max(reversed(sequences), key=rank)

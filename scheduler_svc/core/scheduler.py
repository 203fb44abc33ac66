"""The decoders' scheduler, and its continuous batching: requests join and leave a worker's batch at every step."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from heapq import nsmallest
from itertools import islice
from typing import Protocol

from scheduler_svc.core.base_scheduler import BaseScheduler
from scheduler_svc.core.cache.history import History
from scheduler_svc.core.config import Config, Limits, Role
from scheduler_svc.core.plan import Plan, RequestOutput, Result, TransferEnd
from scheduler_svc.core.policies.interleaved import FixedShapeReplica, InterleavedPolicy
from scheduler_svc.core.policies.mixed import MixedPolicy
from scheduler_svc.core.queue.preemption import next_claim
from scheduler_svc.core.queue.roles import can_hand_off
from scheduler_svc.core.queue.routing import LOOKAHEAD, offers
from scheduler_svc.core.queue.waiting import Lane, WaitingQueue
from scheduler_svc.core.replicas.admission import Offers, confirm_image, end_load
from scheduler_svc.core.replicas.decoder import Replica
from scheduler_svc.core.replicas.suspects import blame
from scheduler_svc.core.request import End, Request, Sequence
from scheduler_svc.core.timeline import Clocks


class Policy(Protocol):
    def fill(self, plan: Plan, offers: Offers) -> None:
        """Adds rows to the plan, admitting from `offers`."""


class Scheduler(BaseScheduler[Request, Replica]):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.waiting: WaitingQueue = WaitingQueue()
        self._policies: dict[Replica, Policy] = {}
        self._histories: dict[str, History] = defaultdict(History)  # By store identity.
        # Lanes from which an idle worker took nothing. Until something changes, others like it need not look.
        self._declined: set[tuple[Lane, ...]] = set()

    def add_worker(self, worker_id: str, limits: Limits) -> Replica:
        history = self._histories[limits.store_identity]
        if limits.fixed_shapes:
            replica: Replica = FixedShapeReplica(worker_id, limits, self.config.prefix_caching, history)
            self._policies[replica] = InterleavedPolicy(replica, self.config)
        else:
            replica = Replica(worker_id, limits, self.config.prefix_caching, history)
            self._policies[replica] = MixedPolicy(replica, self.config, self._preempt)
        self.replicas[worker_id] = replica
        self._fleet_changed()
        return replica

    def drain(self, replica: Replica) -> None:
        super().drain(replica)
        self._fleet_changed()

    def set_adapters(self, replica: Replica, fingerprints: Collection[str]) -> None:
        replica.adapters = set(fingerprints)
        self._fleet_changed()

    def remove_worker(self, replica: Replica, now: float) -> list[Request]:
        del self.replicas[replica.id], self._policies[replica]
        self._fleet_changed()
        for request in replica.requests:
            request.sequence = request.preparation = None
            request.count_running(-1)
            request.displaced = True
            request.timeline.num_migrations += 1
            request.timeline.end_wait(now)
            self.waiting.add(request)
        if replica.draining and not replica.in_flight:
            return []  # It was handed over, not lost.
        # Either plan may have been the fatal one, since a result can be lost with its worker. So may a preparation.
        running = {s.request for plan in replica.in_flight for s in plan.sequences if not s.request.end}
        culprit = blame(running | {preparation.request for preparation in replica.preparations.computing})
        if culprit is None:
            return []
        error = f"{culprit.strikes} workers in a row were lost while running this request"
        self.finish(culprit, End.FAILED, now, error)
        return [culprit]

    def submit(self, requests: Collection[Request]) -> None:
        super().submit(requests)
        self._declined.clear()
        for request in requests:
            request.displaced = request.timeline.num_migrations > 0

    def plan(self, replica: Replica, now: float) -> Plan | None:
        """vLLM's schedule(): the worker's next plan, if it can take one and there is anything to say."""
        if len(replica.in_flight) >= self.config.plans_in_flight or self.can_hand_over(replica):
            return None
        if replica.limits.role == Role.PREFILL and replica.awaits_first_token:
            return None
        if replica.in_flight and not replica.has_free_slot and replica.step_seconds >= self.config.long_step_seconds:
            return None
        if replica.is_idle and not self._worth_asking(replica):
            return None
        if replica.backlog and replica.cache.needs_hints:
            # A long prefill may move far past the prefix that it shares with a request that has yet to start.
            replica.cache.keep_prefixes(islice(self.waiting, LOOKAHEAD))
            replica.cache.keep_prefixes(preparation.request for preparation in replica.preparations)
        plan = Plan(replica.num_plans + 1, now)
        self._preempt_for_fairness(replica)
        replica.is_short_of_blocks = False
        self._policies[replica].fill(plan, partial(offers, replica, self.replicas.values(), self.waiting))
        for request in replica.taken:
            self.waiting.remove(request, admitted=True)
        for request in replica.returned:
            self.waiting.add(request)
        replica.taken.clear()
        replica.returned.clear()
        if replica.images.pending or replica.images.releases:
            replica.images.fill(plan)
        if replica.handoffs:
            replica.order_handoffs(plan)
        if replica.is_idle:
            self._declined.add(self.waiting.lanes_for(replica))
        # Releases, and asking after grammars, ride along with the next step if there is going to be one.
        has_news = not replica.in_flight and (replica.releases or replica.preparations.compiling)
        has_images = plan.encode_seconds or plan.images or plan.image_releases
        if not (plan.sequences or plan.preparations or plan.loads or plan.handoffs or has_images or has_news):
            return None
        replica.add_news(plan)
        replica.in_flight.append(plan)
        replica.num_plans += 1
        return plan

    def workers_to_hurry(self, num_new: int) -> list[Replica]:
        """Those whose bursts should end now, so that new requests need not wait for them."""
        if not self.waiting:
            return []
        bursting = [r for r in self.replicas.values() if r.in_flight and r.in_flight[-1].burst_seconds]
        return nsmallest(num_new, (r for r in bursting if r.has_free_slot), key=lambda r: r.num_requests)

    def complete(self, replica: Replica, result: Result, now: float) -> list[RequestOutput]:
        """vLLM's update_from_output(): applies the result of the worker's oldest plan."""
        if not replica.in_flight or result.step != replica.in_flight[0].step:
            raise ValueError(f"the result of step {result.step} is out of order")
        num_samples = replica.in_flight[0].num_samples
        yields = result.yields or [1] * num_samples
        if len(yields) != num_samples or sum(yields) != len(result.token_ids):
            raise ValueError(f"step {result.step} sampled the wrong number of tokens")
        self._declined.clear()
        before = replica.clocks
        plan = replica.end_step(now, result)
        replica.preparations.update_grammars(plan.step, result.compiling)

        outputs = self._end_encodings(replica, result, now) if result.encoded else []
        sampled = enumerate(yields)
        places = range(0)
        seconds_per_token = result.seconds / (sum(plan.counts) or 1)
        for row, sequence in enumerate(plan.sequences):
            index, num_tokens = next(sampled) if plan.samples[row] else (-1, 0)
            places = range(places.stop, places.stop + num_tokens)
            request = sequence.request
            request.timeline.worker_seconds += seconds_per_token * plan.counts[row]
            if request.sequence is not sequence:
                continue  # It ended or was preempted after this plan left.
            if row >= plan.num_decodes:
                replica.count_chunk(request, plan.starts[row] + plan.counts[row])
            if not plan.samples[row]:
                replica.cache.cache_blocks(sequence, plan.starts[row] + plan.counts[row])
                continue
            if result.drafted:
                replica.count_drafts(request, result.drafted[index], result.accepted[index])
            # The plan had counted one token, but a burst or a draft may yield more, or none.
            sequence.num_computed += num_tokens - 1
            sequence.num_known += num_tokens - 1
            if num_tokens:
                outputs.append(self._add_tokens(replica, sequence, result, index, places, before, now))
        return outputs

    def end_transfer(self, replica: Replica, end: TransferEnd, now: float) -> None:
        """One whose slot was released meanwhile is no longer known."""
        self._declined.clear()
        for preparation in replica.preparations.loading:
            if (preparation.slot, preparation.load_step) == (end.slot, end.step):
                return end_load(replica, preparation, end, now)
        for sequence in replica.handoffs:
            if (sequence.slot, sequence.handoff_step) == (end.slot, end.step):
                return self._end_handoff(replica, sequence, is_stored=end.can_resume)

    def expire(self, now: float) -> list[Request]:
        self._declined.clear()
        return super().expire(now)

    def _release(self, request: Request) -> None:
        self._declined.clear()
        if request.sequence:
            self.replicas[request.sequence.worker].release(request.sequence)
        elif request.preparation:
            self.replicas[request.preparation.worker].abandon(request.preparation)
        else:
            self.waiting.remove(request)

    def _stranded(self) -> set[Request]:
        lanes = [lane for lane in self.waiting.lanes if not self.waiting.is_servable(lane)]
        return set(self.waiting.in_order(lanes, len(self.waiting)))

    def _fleet_changed(self) -> None:
        self.waiting.fleet_changed(self.replicas.values())
        self._declined.clear()

    def _worth_asking(self, idle: Replica) -> bool:
        """What one idle worker has passed over, another would too, unless routing left it to that very worker."""
        if not self.waiting:
            return False
        return idle in self.waiting.preferred_worker.values() or self.waiting.lanes_for(idle) not in self._declined

    def _end_encodings(self, replica: Replica, result: Result, now: float) -> list[RequestOutput]:
        """An image that failed ends the requests that were waiting for it, and no others."""
        outputs = []
        for image_hash, failure in result.encoded.items():
            if failure is None:
                confirm_image(replica, image_hash, result.step, now)
                continue
            end, reason = failure
            for request in replica.images.confirm(image_hash, result.step, has_failed=True):
                if end is End.INVALID:  # The gateway knows where the caller put it.
                    request.invalid_image = image_hash
                    self.finish(request, end, now, reason)
                else:
                    number = [image.hash for image in request.images].index(image_hash) + 1
                    self.finish(request, end, now, f"{reason} (image {number} of the request)")
                outputs.append(RequestOutput(request, (), 0))
        return outputs

    def _add_tokens(
        self,
        replica: Replica,
        sequence: Sequence,
        result: Result,
        index: int,
        places: range,
        before: Clocks,
        now: float,
    ) -> RequestOutput:
        """Appends the result's tokens at `places`, up to the request's end.

        `index` counts the rows that sample, and `before` is the clocks at the start.
        """
        request = sequence.request
        tokens = request.tokens
        num_before = len(tokens)
        for place in places:
            if failure := result.errors.get(place):
                break
            tokens.append(result.token_ids[place])
            if has_ended := tokens[-1] in request.stop_token_ids or len(tokens) == sequence.max_len:
                break
        if new := tokens[num_before:]:
            replica.confirm(sequence, len(new), result.unreplayed[index] if result.unreplayed else 0, before, now)
        if failure:
            self.finish(request, failure[0], now, failure[1])
        elif has_ended:
            self._end_sequence(replica, sequence, now)
        elif sequence.is_leaving:
            self._begin_handoff(replica, sequence)
        return RequestOutput(request, new, places.start)

    def _can_hand_off(self, replica: Replica, request: Request) -> bool:
        fleet = self.replicas.values()
        return self.config.prefix_caching and can_hand_off(request, replica, fleet, self.waiting.num_handed_off)

    def _begin_handoff(self, replica: Replica, sequence: Sequence) -> None:
        if self._can_hand_off(replica, sequence.request):
            replica.handoffs.append(sequence)
        else:
            sequence.is_leaving = False

    def _end_handoff(self, replica: Replica, sequence: Sequence, is_stored: bool) -> None:
        request = sequence.request
        if is_stored and self._can_hand_off(replica, request):
            replica.release(sequence)
            replica.totals.num_handoffs += 1
            request.handoff_len = len(request.tokens)
            self.waiting.add(request)
        else:
            replica.handoffs.remove(sequence)
            sequence.is_leaving = False

    def _end_sequence(self, replica: Replica, sequence: Sequence, now: float) -> None:
        """A request that has only outgrown this worker goes back to the queue, if a larger one can take it."""
        request = sequence.request
        if request.tokens[-1] in request.stop_token_ids:
            self.finish(request, End.STOP, now)
        elif sequence.max_len < request.max_len and self._servable(request):
            replica.release(sequence)
            self.waiting.add(request)
        else:
            self.finish(request, End.LENGTH, now)

    def _why_unservable(self, request: Request, capacity: int) -> str:
        if request.max_len <= capacity:
            return "prompt_logprobs (echo with logprobs) is not supported on Spyre, whose graph does not return them"
        return (
            f"the prompt's {request.prompt_len} tokens plus max_tokens of {request.max_tokens} exceed the {capacity} "
            "that a worker can hold"
        )

    def _preempt_for_fairness(self, replica: Replica) -> None:
        """A full worker takes the requests that should not wait for its own to end, and makes room for them."""
        if not (self.waiting or replica.preparations.ready):
            return
        while replica.is_full and (claim := next_claim(replica, self.replicas.values(), self.waiting)):
            claimant, victims = claim
            for victim in victims:
                self._preempt(victim, waits_its_turn=victim.request.call.num_running > 1)
            if not claimant.preparation:
                replica.preparations.put(replica.take(claimant), replica.preparations.ready)
                self.waiting.remove(replica.taken.pop(), admitted=True)

    def _preempt(self, sequence: Sequence, waits_its_turn: bool = False) -> None:
        """Preemption by recomputation: the request gives up its blocks, and keeps its tokens in the queue."""
        replica = self.replicas[sequence.worker]
        replica.release(sequence)
        replica.totals.num_preemptions += 1
        sequence.request.timeline.num_preemptions += 1
        self.waiting.add(sequence.request, waits_its_turn)

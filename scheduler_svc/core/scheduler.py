"""The core's front: requests and workers come and go, plans go out, results come back."""

from collections.abc import Collection, Iterator
from math import inf
from typing import Protocol

from scheduler_svc.core.config import Config, Limits
from scheduler_svc.core.interleaved import FixedShapeReplica, InterleavedPolicy
from scheduler_svc.core.mixed import MixedPolicy
from scheduler_svc.core.plan import Output, Plan, Result
from scheduler_svc.core.replica import Replica
from scheduler_svc.core.request import End, Request, Sequence
from scheduler_svc.core.routing import lanes_for, offers
from scheduler_svc.core.suspects import blame
from scheduler_svc.core.timeline import Clocks
from scheduler_svc.core.waiting import Lane, WaitingQueue
from steeple.common.blocks import BLOCK_SIZE


class Policy(Protocol):
    def fill(self, plan: Plan, offers: Iterator[Request]) -> None:
        """Adds rows to the plan, admitting from `offers` in order."""


class NeverFitsError(Exception):
    pass


class QueueFullError(Exception):
    pass


class Scheduler:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.waiting = WaitingQueue()
        self.replicas: dict[str, Replica] = {}
        self._policies: dict[Replica, Policy] = {}
        # Lanes from which an idle worker has taken nothing since the last event.
        self._declined: set[tuple[Lane, ...]] = set()

    def add_worker(self, worker_id: str, limits: Limits) -> Replica:
        if limits.fixed_shapes:
            replica: Replica = FixedShapeReplica(worker_id, limits, self.config.prefix_caching)
            self._policies[replica] = InterleavedPolicy(replica, self.config)
        else:
            replica = Replica(worker_id, limits, self.config.prefix_caching)
            self._policies[replica] = MixedPolicy(replica, self.config, self._preempt)
        self.replicas[worker_id] = replica
        self._fleet_changed()
        return replica

    def remove_worker(self, replica: Replica, now: float) -> list[Output]:
        """Its requests go back to the queue, apart from one that has proved to be what kills workers."""
        del self.replicas[replica.id], self._policies[replica]
        self._fleet_changed()
        for sequence in replica.sequences:
            sequence.request.sequence, sequence.request.displaced = None, True
            sequence.request.timeline.num_migrations += 1
            self.waiting.add(sequence.request)
        for preparation in replica.preparations:
            preparation.request.preparation = None
            self.waiting.add(preparation.request)
        # Either plan may have been the fatal one, since a result can be lost with its worker. So may a grammar.
        running = {s.request for plan in replica.in_flight for s in plan.sequences if not s.request.end}
        culprit = blame(running | {preparation.request for preparation in replica.preparations.compiling})
        if culprit is None:
            return []
        error = f"{culprit.strikes} workers in a row were lost while running this request"
        return [self.finish(culprit, End.FAILED, now, error)]

    def submit(self, requests: Collection[Request]) -> None:
        """Queues all of them or none. One that an earlier scheduler had accepted is never refused."""
        new = [request for request in requests if not request.timeline.num_migrations]
        for request in new:
            if self.replicas and not any(replica.can_serve(request) for replica in self.replicas.values()):
                raise NeverFitsError(self._why_unservable(request))
        config, queue = self.config, self.waiting
        num_tokens = sum(len(request.tokens) for request in new)
        if len(new) > config.max_waiting_requests or num_tokens > config.max_waiting_tokens:
            raise NeverFitsError(
                f"{len(new)} choices of {num_tokens} tokens in all exceed the whole queue, which holds "
                f"{config.max_waiting_requests} requests and {config.max_waiting_tokens} tokens"
            )
        if new and (
            len(queue) + len(new) > config.max_waiting_requests
            or queue.num_tokens + num_tokens > config.max_waiting_tokens
        ):
            raise QueueFullError(f"the queue is full: {len(queue)} requests of {queue.num_tokens} tokens are waiting")
        self._declined.clear()
        for request in requests:
            request.displaced = request.timeline.num_migrations > 0
            queue.add(request)

    def finish(self, request: Request, end: End, now: float, error: str = "") -> Output:
        """Ends a request in any state. Doing so again changes nothing."""
        if request.end is None:
            request.end, request.error, request.timeline.ended = end, error, now
            self._declined.clear()
            if request.sequence:
                self.replicas[request.sequence.worker].release(request.sequence)
            elif request.preparation:
                self.replicas[request.preparation.worker].abandon(request.preparation)
            else:
                self.waiting.remove(request)
        return Output(request)

    def plan(self, replica: Replica, now: float) -> Plan | None:
        """The worker's next plan, if it can take one and there is anything to say."""
        if len(replica.in_flight) >= self.config.plans_in_flight or self.can_hand_over(replica):
            return None
        if replica.is_idle and not self._worth_asking(replica):
            return None
        plan = Plan(replica.totals.num_steps + len(replica.in_flight) + 1, now)
        self._policies[replica].fill(plan, offers(replica, self.replicas.values(), self.waiting))
        for preparation in plan.preparations:
            self.waiting.remove(preparation.request, admitted=True)
        for admission in plan.admissions:
            if not admission.request.grammar:
                self.waiting.remove(admission.request, admitted=True)
        if replica.is_idle:
            self._declined.add(lanes_for(replica, self.waiting))
        # Releases, and asking after grammars, ride along with the next step if there is going to be one.
        has_errand = not replica.in_flight and (replica.releases or replica.preparations.compiling)
        if not (plan.sequences or plan.preparations or has_errand):
            return None
        plan.releases, replica.releases = replica.releases, []
        replica.in_flight.append(plan)
        return plan

    def can_hand_over(self, replica: Replica) -> bool:
        """Whether a draining worker may go: it has no requests, or others can serve them."""
        return replica.draining and all(map(self._servable, replica.requests))

    def complete(self, replica: Replica, result: Result, now: float) -> list[Output]:
        """Applies the result of the worker's oldest plan."""
        if not replica.in_flight or result.step != replica.in_flight[0].step:
            raise ValueError(f"the result of step {result.step} is out of order")
        if len(result.token_ids) != replica.in_flight[0].num_samples:
            raise ValueError(f"step {result.step} sampled the wrong number of tokens")
        self._declined.clear()
        before = replica.clocks
        plan = replica.end_step(now, result.seconds)
        replica.preparations.update(plan.step, result.compiling)

        outputs = []
        position = -1
        rows = zip(plan.sequences, plan.starts, plan.counts, plan.samples, strict=True)
        for row, (sequence, start, count, samples) in enumerate(rows):
            if samples:
                position += 1
            request = sequence.request
            if request.sequence is not sequence:
                continue  # It ended or was preempted after this plan left.
            if row >= plan.num_decodes:
                request.timeline.num_prefill_chunks += 1
            if samples and position in result.errors:
                end, error = result.errors[position]
                outputs.append(self.finish(request, end, now, error))
                continue
            if (start + count) // BLOCK_SIZE > sequence.num_published:
                replica.publish(sequence, start + count)
            if samples:
                self._add_token(replica, sequence, result.token_ids[position], before, now)
                outputs.append(Output(request, result.token_ids[position], position))
        return outputs

    def expire(self, now: float) -> list[Output]:
        """Ends the requests that are past their deadline, or have had no worker for too long."""
        self._declined.clear()
        stranded = {r for lane in self.waiting.lanes if not self._servable(lane.oldest) for r in lane.ranked}
        ended = []
        running = [request for replica in self.replicas.values() for request in replica.requests]
        for request in (*running, *self.waiting):
            if request.deadline is not None and now >= request.deadline:
                ended.append(self.finish(request, End.DEADLINE, now, "the deadline passed"))
            elif request not in stranded:
                request.unservable_since = None
            elif request.unservable_since is None:
                request.unservable_since = now
            elif now - request.unservable_since >= self.config.worker_timeout:
                error = f"no worker could take the request for {self.config.worker_timeout:g} s"
                ended.append(self.finish(request, End.NO_WORKER, now, error))
        return ended

    def _fleet_changed(self) -> None:
        self.waiting.fleet_changed(self.replicas.values())
        self._declined.clear()

    def _worth_asking(self, idle: Replica) -> bool:
        """What one idle worker has passed over, another would too, unless routing left it to that very worker."""
        if not self.waiting:
            return False
        return idle in self.waiting.left_to.values() or lanes_for(idle, self.waiting) not in self._declined

    def _add_token(self, replica: Replica, sequence: Sequence, token: int, before: Clocks, now: float) -> None:
        """`before` is the worker's clocks as the step began."""
        request, mark = sequence.request, sequence.clocks
        request.tokens.append(token)
        if mark is None:  # Any earlier token came before a preemption or a move.
            request.timeline.add_token(now, 0.0, inf)
        else:  # Others' prefills interrupted it, and decode steps that it was not in stalled it.
            request.timeline.add_token(now, replica.clocks.prefill - mark.prefill, before.decode - mark.decode)
        sequence.clocks = replica.clocks
        replica.totals.generated_tokens += 1
        if token in request.stop_token_ids:
            self.finish(request, End.STOP, now)
        elif len(request.tokens) == sequence.max_len:
            self._reach_limit(replica, sequence, now)

    def _reach_limit(self, replica: Replica, sequence: Sequence, now: float) -> None:
        request = sequence.request
        if sequence.max_len < request.max_len and self._servable(request):
            replica.release(sequence)
            self.waiting.add(request)
        else:
            self.finish(request, End.LENGTH, now)

    def _servable(self, request: Request) -> bool:
        return any(replica.accepts(request) for replica in self.replicas.values())

    def _why_unservable(self, request: Request) -> str:
        capacity = max(replica.capacity for replica in self.replicas.values())
        if request.max_len <= capacity:
            return "prompt_logprobs (echo with logprobs) is not supported on Spyre, whose graph does not return them"
        return (
            f"the prompt's {request.prompt_len} tokens plus max_tokens of {request.max_tokens} exceed the {capacity} "
            "that a worker can hold"
        )

    def _preempt(self, sequence: Sequence) -> None:
        replica = self.replicas[sequence.worker]
        replica.release(sequence)
        replica.totals.num_preemptions += 1
        sequence.request.timeline.num_preemptions += 1
        self.waiting.add(sequence.request)

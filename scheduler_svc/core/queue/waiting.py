"""A decoder's waiting queue, which all of its workers share."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from heapq import merge
from itertools import count, islice, takewhile
from typing import NamedTuple

from scheduler_svc.core.config import Role
from scheduler_svc.core.queue.ranked import RankedQueue
from scheduler_svc.core.queue.roles import role_for
from scheduler_svc.core.queue.shares import Shares, in_fair_order
from scheduler_svc.core.replicas.decoder import Replica
from scheduler_svc.core.request import Request
from scheduler_svc.core.tenants import Share


class RequestRank(NamedTuple):
    """Within a tenant: requests that a worker had begun on, then lower priority values, then calls round-robin."""

    is_new: bool
    priority: int
    round: int
    arrival: int


class Lane(NamedTuple):
    """All that `Replica.is_meant_for` looks at. Grammars and images go apart, so that they hold up no others."""

    size_class: int
    needs_every_position: bool
    role: Role
    # Empty for one that every worker holds.
    adapter: str
    has_grammar: bool
    has_images: bool


# One tenant's requests in one lane.
Line = RankedQueue[Request, RequestRank]


class WaitingQueue:
    """Split into lanes, so that a request which a worker cannot serve is never in that worker's way."""

    def __init__(self) -> None:
        self.shares = Shares()
        self.lanes: dict[Lane, dict[Share, Line]] = {}  # What is empty is deleted.
        self.num_tokens = 0
        self.tokens_by_share: Counter[Share] = Counter()
        self.num_handed_off = 0
        # No waiting request has a lower value.
        self.best_priority = 0
        # What routing has found so far: for some requests, the worker where each costs least.
        self.preferred_worker: dict[Request, Replica] = {}
        self._ranks: dict[Request, RequestRank] = {}  # Oldest first.
        # The lines that the last `in_order` came to, in that order.
        self._visited: list[tuple[Share, Line]] = []
        self._fleet: list[Replica] = []
        self._capacities: list[int] = []
        self._has_roles = False
        self._common_adapters: set[str] = set()
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Request]:
        return self.in_order(self.lanes, len(self))

    def lanes_for(self, replica: Replica) -> tuple[Lane, ...]:
        return tuple([lane for lane in self.lanes if replica.is_meant_for(self._any_request(lane))])

    def is_servable(self, lane: Lane) -> bool:
        request = self._any_request(lane)
        return any(replica.accepts(request) for replica in self._fleet)

    def lines_of(self, share: Share, lanes: Collection[Lane]) -> list[Line]:
        return [line for lane in lanes if (line := self.lanes[lane].get(share))]

    def in_order(self, lanes: Collection[Lane], depth: int) -> Iterator[Request]:
        """Tenants by their counters. Of each, its overdue requests, and then the first `depth` of each lane by rank."""
        self._visited = []
        return in_fair_order(self._shares_in(lanes), partial(self._in_own_order, lanes, depth))

    def is_overdue(self, request: Request) -> bool:
        return self.lanes[self._lane_of(request)][request.share].overdue is request

    def add(self, request: Request, waits_its_turn: bool = False) -> None:
        """One that a worker had begun on goes before its tenant's others, unless it `waits_its_turn`."""
        share = request.share = self.shares.join(request.call.tenant, self._competing_shares)
        is_new = waits_its_turn or not request.timeline.has_left_queue
        call = request.call
        if is_new:
            call.last_round = max(call.last_round, share.round) + 1
        self.best_priority = min(self.best_priority, request.priority) if self._ranks else request.priority
        rank = RequestRank(is_new, request.priority, call.last_round if is_new else 0, next(self._arrivals))
        self._ranks[request] = rank
        self._put(request)
        self._count(request, 1)

    def remove(self, request: Request, admitted: bool = False) -> None:
        share = request.share
        lane = self._lane_of(request)
        line = self.lanes[lane][share]
        if request is line.oldest:
            line.overtakes = 0
        line.remove(request)
        if not line.ranks:
            del self.lanes[lane][share]
        if not self.lanes[lane]:
            del self.lanes[lane]
        rank = self._ranks.pop(request)
        self.preferred_worker.pop(request, None)
        share.num_waiting -= 1
        self._count(request, -1)
        if admitted:
            share.round = max(share.round, rank.round)
            self._count_overtakes(share, rank)

    def fleet_changed(self, fleet: Collection[Replica]) -> None:
        self.preferred_worker.clear()
        self._fleet = list(fleet)
        capacities = sorted({replica.capacity for replica in fleet})
        has_roles = any(replica.limits.role for replica in fleet)
        common_adapters = set.intersection(*[replica.adapters for replica in fleet] or [set()])
        if (capacities, common_adapters) != (self._capacities, self._common_adapters) or has_roles or self._has_roles:
            self._capacities = capacities
            self._has_roles = has_roles
            self._common_adapters = common_adapters
            self.lanes.clear()
            for request in self._ranks:
                self._put(request)

    def _in_own_order(self, lanes: Collection[Lane], depth: int, share: Share) -> Iterator[Request]:
        lines = self.lines_of(share, lanes)
        self._visited += [(share, line) for line in lines]
        overdue = [line.overdue for line in lines if line.overdue]
        yield from overdue
        for request in merge(*(islice(line.ranked, depth) for line in lines), key=self._ranks.__getitem__):
            if request not in overdue:
                yield request

    def _count_overtakes(self, share: Share, rank: RequestRank) -> None:
        """An admitted request passes its tenant's older ones, and any tenant whose turn it was."""
        for line in self.lines_of(share, self.lanes):
            if line.ranks[line.oldest].arrival < rank.arrival:
                line.overtakes += 1
        for _, line in takewhile(lambda visit: visit[0] is not share, self._visited):
            line.overtakes += 1

    def _count(self, request: Request, sign: int) -> None:
        self.num_tokens += sign * len(request.tokens)
        self.num_handed_off += sign * request.is_handed_off
        self.tokens_by_share[request.share] += sign * len(request.tokens)
        if not request.share.num_waiting:
            del self.tokens_by_share[request.share]

    def _competing_shares(self) -> Collection[Share]:
        return self._shares_in([lane for lane in self.lanes if self.is_servable(lane)])

    def _shares_in(self, lanes: Collection[Lane]) -> Collection[Share]:
        shares: dict[Share, Line] = {}
        for lane in lanes:
            shares |= self.lanes[lane]
        return shares

    def _any_request(self, lane: Lane) -> Request:
        return next(iter(self.lanes[lane].values())).ranked[0]

    def _put(self, request: Request) -> None:
        request.role = role_for(request, self._fleet) if self._has_roles else Role.BOTH
        lines = self.lanes.setdefault(self._lane_of(request), {})
        if request.share not in lines:
            lines[request.share] = RankedQueue()
        lines[request.share].put(request, self._ranks[request])

    def _lane_of(self, request: Request) -> Lane:
        return Lane(
            bisect_left(self._capacities, request.capacity_needed),
            request.needs_every_position,
            request.role,
            "" if request.adapter in self._common_adapters else request.adapter,
            bool(request.grammar),
            bool(request.images),
        )

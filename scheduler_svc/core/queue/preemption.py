"""Preemption for fairness: which running request must give way to one that a full worker keeps waiting."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import NamedTuple

from scheduler_svc.core.queue.routing import LOOKAHEAD
from scheduler_svc.core.queue.waiting import WaitingQueue
from scheduler_svc.core.replicas.decoder import Replica, least_deserving
from scheduler_svc.core.request import Request, Sequence
from scheduler_svc.core.tenants import HORIZON_STEPS, Share

# Where slots cannot be divided by the weights, requests take turns of at least this many tokens.
TIME_SLICE_TOKENS = 256


class Claim(NamedTuple):
    request: Request
    victims: list[Sequence]


def next_claim(replica: Replica, fleet: Collection[Replica], queue: WaitingQueue) -> Claim | None:
    """A request that the worker keeps waiting, and that has a better right to run than enough of its own."""
    prepared = [each.request for each in replica.preparations.ready if not replica.can_start(each.request)]
    for request in chain(prepared, _queued_candidates(replica, queue)):
        victims = _victims_for(request, replica, queue)
        if victims is None or replica.cache.is_writing_prefix(request):
            continue
        if request.preparation:
            return Claim(request, victims)
        if not _has_enough_ready(request, replica) and not _suits_a_peer(request, replica, fleet, queue):
            return Claim(request, victims)
    return None


def _victims_for(claimant: Request, replica: Replica, queue: WaitingQueue) -> list[Sequence] | None:
    """Enough for it to start, or None. Too few would be admitted again at once, and recompute for nothing."""
    victims: list[Sequence] = []
    victim = _next_victim(claimant, replica, queue, victims)
    while victim and not replica.can_start(claimant, without=victims):
        victims.append(victim)
        # The next is chosen as if this one had gone.
        victim.request.count_running(-1)
        victim = _next_victim(claimant, replica, queue, victims)
    for each in victims:
        each.request.count_running(1)
    return victims if victim or (victims and replica.can_start(claimant, without=victims)) else None


def _next_victim(claimant: Request, replica: Replica, queue: WaitingQueue, chosen: list[Sequence]) -> Sequence | None:
    share = claimant.share
    # A handoff frees its slot by itself.
    running = [each for each in replica.sequences if not (each.is_leaving and each.decoding) and each not in chosen]
    victims = [each for each in running if each.request.share is share and _yields_to_call(each, claimant)]
    ahead = [each for each in running if each.request.share.counter > share.counter]
    num_slots = share.num_running - bool(claimant.preparation)
    if not num_slots:
        victims += _victims_for_first_slot(ahead, claimant, replica, queue)
    if not replica.has_freed_slots_for(share):
        victims += [each for each in ahead if _exceeds_share(each, share, num_slots)]
    return least_deserving(victims) if victims else None


def _queued_candidates(replica: Replica, queue: WaitingQueue) -> Iterator[Request]:
    """The next in the queue, and the first call without a slot of each tenant that might make room for its own."""
    lanes = queue.lanes_for(replica)
    if len(queue.shares.by_name) > 1:
        yield from islice(filter(replica.may_take_now, islice(queue.in_order(lanes, LOOKAHEAD), LOOKAHEAD)), 1)
    donors: defaultdict[Share, list[Sequence]] = defaultdict(list)
    for sequence in replica.sequences:
        if sequence.request.call.num_running > 1 or sequence.request.priority > queue.best_priority:
            donors[sequence.request.share].append(sequence)
    for share, own in donors.items():
        for line in queue.lines_of(share, lanes):
            first = next((each for each in line.ranked[:LOOKAHEAD] if not each.call.num_running), None)
            if first and any(_yields_to_call(each, first) for each in own) and replica.may_take_now(first):
                yield first


def _victims_for_first_slot(
    ahead: list[Sequence], claimant: Request, replica: Replica, queue: WaitingQueue
) -> list[Sequence]:
    """A tenant without a slot gets one at once, unless there are so many like it that this would help nobody."""
    others = (share for share in queue.tokens_by_share if not share.num_running and share is not claimant.share)
    num_others = len(list(islice(others, replica.limits.max_num_seqs)))
    if num_others == replica.limits.max_num_seqs:
        return []
    if not num_others and claimant.timeline.scheduled is None:
        return ahead  # Only now may a tenant lose its last slot, or two would take it from each other at every step.
    return [each for each in ahead if each.request.share.num_running > 1]


def _exceeds_share(sequence: Sequence, ours: Share, num_slots: int) -> bool:
    """Whether its tenant, which is ahead of ours, should give us its slot."""
    theirs = sequence.request.share
    if sequence.max_len - sequence.num_known <= HORIZON_STEPS:  # Waiting for its end costs less.
        return False
    lead = theirs.counter - ours.counter
    # Moving a slot takes this much off the lead. With less, it would win the slot back as soon as one is free.
    swing = HORIZON_STEPS * (1 / ours.weight + 1 / theirs.weight)
    if (num_slots + 1) / ours.weight <= (theirs.num_running - 1) / theirs.weight:
        return lead >= swing
    # A turn is no shorter than what may have to be recomputed, and ends only at a lead that one slot cannot undo.
    num_generated = len(sequence.request.tokens) - sequence.admitted_len
    has_had_turn = num_generated >= max(TIME_SLICE_TOKENS, sequence.admitted_len)
    return has_had_turn and lead >= 2 * swing


def _yields_to_call(sequence: Sequence, claimant: Request) -> bool:
    request = sequence.request
    if claimant.call.num_running > bool(claimant.preparation) or request.priority < claimant.priority:
        return False
    if request.call.num_running > 1:
        return True
    # A call loses its last slot only once, or a stream of better priorities would freeze it for good.
    return request.priority > claimant.priority and not request.timeline.num_preemptions


def _has_enough_ready(request: Request, replica: Replica) -> bool:
    """Slots that were cleared for more than a step's prefill would only stand empty."""
    ready = [each.request for each in replica.preparations.ready if each.request.share is request.share]
    return sum(len(each.tokens) for each in ready) >= replica.limits.max_num_batched_tokens


def _suits_a_peer(request: Request, replica: Replica, fleet: Collection[Replica], queue: WaitingQueue) -> bool:
    """Whether another worker will take it without preempting, or would preempt too but has more of its prefix."""
    hashes = request.reusable_hashes()
    num_cached = replica.cache.count_cached(hashes)
    is_routed_here = queue.preferred_worker.get(request) is replica
    for peer in fleet:
        if peer is replica or not (peer.is_meant_for(request) and peer.may_take_now(request)):
            continue
        gain = peer.cache.count_cached(hashes) - num_cached
        if peer.can_start(request) and (gain >= 0 or not is_routed_here):
            return True
        if gain > 0 and _victims_for(request, peer, queue):
            return True
    return False

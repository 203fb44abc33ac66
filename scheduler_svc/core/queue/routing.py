"""Cache-aware routing: which waiting requests a worker should take. Asked only when it has room for one."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from math import inf

from scheduler_svc.core.queue.waiting import WaitingQueue
from scheduler_svc.core.replicas.decoder import Replica
from scheduler_svc.core.request import Request

LOOKAHEAD = 64
# What a request costs a worker apart from its prefill, in prefill tokens.
BASE_COST = 64
# This many prompt tokens still to compute load a worker like one more request.
BACKLOG_PER_REQUEST = 2048
# An idle worker recomputes a prefix rather than let its owner go beyond this many requests.
SPILL_AT = 4
# What encoding costs for each of an image's tokens, in prefill tokens. It is more for a small decoder than a large one.
ENCODE_COST = 4
# What loading a token from the KV store costs, likewise.
LOAD_COST = 1 / 16


def offers(replica: Replica, fleet: Collection[Replica], queue: WaitingQueue, below: float = inf) -> Iterator[Request]:
    """Requests for the worker: those that it has prepared, then the queue's while it has slots.

    They are only of tenants whose counters are `below` that value.
    """
    for preparation in sorted(replica.preparations.ready, key=lambda each: each.request.share.counter):
        request = preparation.request
        if request.share.counter >= below:
            continue
        if replica.may_go_on_with(preparation) and not replica.cache.is_writing_prefix(request):
            yield request
    from_queue = _from_queue(replica, fleet, queue, below)
    while replica.has_free_slot and (queued := next(from_queue, None)):
        yield queued


def _from_queue(replica: Replica, fleet: Collection[Replica], queue: WaitingQueue, below: float) -> Iterator[Request]:
    """In order, leaving out requests that would cost less elsewhere or a moment later."""
    # Requests ahead in the queue that each worker is expected to take.
    num_ahead: Counter[Replica] = Counter()
    in_order = takewhile(lambda each: each.share.counter < below, queue.in_order(queue.lanes_for(replica), LOOKAHEAD))
    for request in islice(_takeable(in_order, replica, queue), LOOKAHEAD):
        if queue.is_overdue(request):
            yield request
            continue
        best = queue.preferred_worker[request] = _choose(
            request, replica, fleet, queue.preferred_worker.get(request), num_ahead
        )
        if best is replica and not replica.cache.is_writing_prefix(request):
            yield request
        else:
            num_ahead[best] += 1


def _takeable(requests: Iterator[Request], replica: Replica, queue: WaitingQueue) -> Iterator[Request]:
    """The image cache has to empty for an overdue request, which it never would if smaller ones kept passing."""
    is_emptying = False
    for request in requests:
        if request in replica.taken:
            continue
        if request.images and (needed := replica.needed_images(request)):
            if queue.is_overdue(request):
                is_emptying |= not replica.images.has_room(needed)
            elif is_emptying:
                continue
        if replica.may_take_now(request):
            yield request


def _choose(
    request: Request, asker: Replica, fleet: Collection[Replica], earlier: Replica | None, num_ahead: Counter[Replica]
) -> Replica:
    """Looking at every worker is costly, so an earlier choice stands unless the asker now beats it."""
    if earlier is asker or len(fleet) == 1:
        return asker
    if earlier and _cheapest(request, asker, [earlier], num_ahead) is earlier:
        return earlier
    return _cheapest(request, asker, fleet, num_ahead)


def _cheapest(request: Request, asker: Replica, peers: Collection[Replica], num_ahead: Counter[Replica]) -> Replica:
    hashes = request.reusable_hashes()

    def cost(replica: Replica) -> tuple[float, int, int]:
        """A product, because a prefill delays every request on its worker. Then the tokens to prefill and encode."""
        num_cached = replica.cache.count_cached(hashes)
        num_reusable = replica.count_reusable(hashes, num_cached)
        to_prefill = len(request.tokens) - num_reusable
        to_encode = replica.images.count_missing(request.images_after(num_reusable)) if request.images else 0
        work = to_prefill + LOAD_COST * (num_reusable - num_cached) + ENCODE_COST * to_encode
        backlog = replica.backlog + ENCODE_COST * replica.images.num_pending_tokens
        load = replica.num_requests + num_ahead.get(replica, 0) + backlog / BACKLOG_PER_REQUEST
        return (work + BASE_COST) * (1 + load), to_prefill, to_encode

    best = asker
    lowest, to_prefill_here, to_encode_here = cost(asker)
    for peer in peers:
        peer_cost, to_prefill, to_encode = cost(peer)
        if peer_cost >= lowest or not (peer.is_meant_for(request) and peer.may_take_now(request)):
            continue
        saves_encoding = to_encode < to_encode_here
        count = peer.num_requests + num_ahead[peer]
        full = count >= peer.limits.max_num_seqs or peer.num_paused or not peer.has_room_for(request)
        if full and to_prefill >= to_prefill_here and not saves_encoding:
            continue  # Only what no other worker can get is worth waiting for.
        if asker.num_requests or not (full or (count >= SPILL_AT and not saves_encoding)):
            best = peer
            lowest = peer_cost
    return best

"""Disaggregated prefill: which workers a request is for, in a fleet that has prefill and decode workers."""

from collections.abc import Collection

from scheduler_svc.core.config import Role
from scheduler_svc.core.replicas.decoder import Replica
from scheduler_svc.core.request import Request

# A prompt with more tokens than this to compute goes to a prefill worker. A shorter one is not worth a handoff.
LONG_PREFILL_TOKENS = 256


def role_for(request: Request, fleet: Collection[Replica]) -> Role:
    """BOTH leaves it to any worker, which is how one role does the job of another that has no worker."""
    able = [replica for replica in fleet if replica.accepts(request)]
    decoders = [replica for replica in able if replica.limits.role != Role.PREFILL]
    if not decoders:
        return Role.BOTH
    if request.is_handed_off or all(replica.limits.role == Role.DECODE for replica in able):
        return Role.DECODE
    hashes = request.reusable_hashes()
    num_reusable = max(each.count_reusable(hashes, each.cache.count_cached(hashes)) for each in decoders)
    return Role.PREFILL if len(request.tokens) - num_reusable > LONG_PREFILL_TOKENS else Role.DECODE


def can_hand_off(request: Request, source: Replica, fleet: Collection[Replica], num_ahead: int) -> bool:
    """Whether a worker could go on with it at once, after earlier handoffs. Otherwise its stream would stand still."""
    return num_ahead < sum(
        peer.num_free_slots
        for peer in fleet
        if peer.limits.role != Role.PREFILL
        and peer.limits.store_identity == source.limits.store_identity
        and (peer.limits.num_snapshots or not peer.limits.is_recurrent)
        and peer.accepts(request)
        and peer.has_room_for(request)
    )

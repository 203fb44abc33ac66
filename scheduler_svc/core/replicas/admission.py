"""A request's way from the queue into a worker's batch: stored blocks, images and a grammar first, then admission."""

from collections.abc import Callable, Iterator

from scheduler_svc.core.cache.kv_cache_manager import CacheHit
from scheduler_svc.core.config import Role
from scheduler_svc.core.plan import Admission, GrammarSlot, Load, Plan, TransferEnd
from scheduler_svc.core.replicas.decoder import Replica
from scheduler_svc.core.request import Preparation, Request, Sequence
from scheduler_svc.core.timeline import Phase
from steeple.common.blocks import BLOCK_SIZE

# A plan takes no further request once it carries this many, or n choices of a long cached prompt would make it huge.
MAX_TOKEN_IDS_PER_PLAN = 1 << 18
# A worker takes nothing from the queue while its loads are likely to leave this many steps of prefill. A request that
# it has taken can no longer be passed by an urgent one, nor go to a worker that is free sooner.
MAX_STEPS_BEHIND_LOADS = 2

# Gives the requests that routing has for a worker, in order, of the tenants whose counters are below a value.
Offers = Callable[[float], Iterator[Request]]


def admit_next(replica: Replica, plan: Plan, offers: Iterator[Request]) -> Sequence | None:
    """Admits the next offer that can start, if its blocks fit. Those that need something first are prepared."""
    while plan.num_token_ids < MAX_TOKEN_IDS_PER_PLAN and (request := next(offers, None)):
        if not request.preparation and _has_enough_loads(replica):
            return None
        hit = replica.cache.get_computed_blocks(request)
        if not replica.cache.can_admit(request, hit, replica.capacity):
            replica.is_short_of_blocks = True
            return None
        preparation = request.preparation or replica.take(request)
        may_load = replica.limits.store_identity and not preparation.load_step
        if may_load and _begin_load(replica, plan, preparation, hit):
            continue
        if request.images and not _prepare_images(replica, plan, preparation, hit):
            continue
        if request.grammar and not preparation.grammar_step:
            _prepare_grammar(replica, plan, preparation)
            continue
        return _admit(replica, plan, preparation, hit)
    return None


def _has_enough_loads(replica: Replica) -> bool:
    num_unstored = sum(preparation.num_unstored for preparation in replica.preparations.loading)
    return num_unstored >= MAX_STEPS_BEHIND_LOADS * replica.limits.max_num_batched_tokens


def _begin_load(replica: Replica, plan: Plan, preparation: Preparation, hit: CacheHit) -> bool:
    request = preparation.request
    load = replica.cache.begin_load(request, hit)
    if load is None:
        return False
    preparation.load_step = plan.step
    num_reusable = replica.count_reusable(request.reusable_hashes(), hit.num_tokens)
    preparation.num_unstored = len(request.tokens) - num_reusable
    replica.preparations.put(preparation, replica.preparations.loading)
    request.timeline.begin_wait(Phase.RESTORE, plan.issued)
    seconds = replica.cost.chunk_seconds(hit.num_tokens, len(load.hashes) * BLOCK_SIZE)
    slot = replica.slot_for(preparation)
    plan.loads.append(Load(slot, load.hashes, load.blocks, load.window_blocks, load.snapshot, seconds))
    plan.num_token_ids += len(request.tokens)
    return True


def end_load(replica: Replica, preparation: Preparation, end: TransferEnd, now: float) -> None:
    request = preparation.request
    load = replica.cache.loads[request]
    replica.history.forget(load.hashes[end.num_blocks :])
    replica.cache.end_load(request, end.num_blocks, end.can_resume)
    preparation.restored = range(load.num_cached * BLOCK_SIZE, (load.num_cached + end.num_blocks) * BLOCK_SIZE)
    replica.preparations.put(preparation, replica.preparations.ready)
    request.timeline.end_wait(now)


def _prepare_images(replica: Replica, plan: Plan, preparation: Preparation, hit: CacheHit) -> bool:
    """Whether those after the hit are encoded. It is asked at every try, since the hit may have shrunk."""
    request = preparation.request
    needed = request.images_after(hit.num_tokens)
    if not replica.images.has_room(needed):
        # If it waited here with those that it holds, two such requests could wait for each other.
        replica.give_back(preparation)
        return False
    replica.images.hold(request, needed)
    if replica.images.are_encoded(needed):
        return True
    replica.preparations.put(preparation, replica.preparations.encoding)
    request.timeline.begin_wait(Phase.IMAGE_ENCODE, plan.issued)
    if not preparation.grammar_step:
        replica.free_slot_of(preparation)
    return False


def _prepare_grammar(replica: Replica, plan: Plan, preparation: Preparation) -> None:
    preparation.grammar_step = plan.step
    replica.preparations.put(preparation, replica.preparations.compiling)
    plan.preparations.append(GrammarSlot(replica.slot_for(preparation), preparation.request))
    plan.num_token_ids += preparation.request.num_generated


def confirm_image(replica: Replica, image_hash: bytes, step: int, now: float) -> None:
    for request in replica.images.confirm(image_hash, step, has_failed=False):
        if request.preparation and not replica.images.is_awaited_by(request):
            replica.preparations.put(request.preparation, replica.preparations.ready)
            request.timeline.end_wait(now)


def _admit(replica: Replica, plan: Plan, preparation: Preparation, hit: CacheHit) -> Sequence:
    request = preparation.request
    slot = replica.slot_for(preparation)
    if request.preparation:
        replica.preparations.remove(preparation)
    start = replica.first_to_compute(request, hit.num_tokens)
    max_len = min(request.max_len, replica.capacity)
    sequence = Sequence(request, replica.id, slot, start, len(request.tokens), max_len, len(request.tokens))
    sequence.is_leaving = replica.limits.role == Role.PREFILL
    replica.cache.admit(plan, sequence, hit)
    request.sequence = sequence
    replica.sequences.append(sequence)
    replica.backlog += len(request.tokens) - start
    plan.num_token_ids += len(request.tokens)
    tokens = request.tokens.tolist()
    num_partial = hit.num_tokens % BLOCK_SIZE
    plan.admissions.append(Admission(slot, request, tokens, max_len, hit.snapshot, num_partial, *hit.blocks))
    _count_admission(replica, preparation, hit, start, plan.issued)
    return sequence


def _count_admission(replica: Replica, preparation: Preparation, hit: CacheHit, start: int, now: float) -> None:
    request = preparation.request
    timeline = request.timeline
    num_restored = max(0, min(start, preparation.restored.stop) - preparation.restored.start)
    replica.totals.restored_tokens += num_restored
    hashes = request.reusable_hashes()
    timeline.num_recomputed_tokens += max(0, replica.history.count_computed(hashes) - hit.num_tokens)
    replica.history.add(hashes[: hit.num_tokens // BLOCK_SIZE])
    timeline.num_prefilled_tokens = max(timeline.num_prefilled_tokens, min(start, request.prompt_len))
    if timeline.scheduled is None:
        timeline.scheduled = now
        timeline.num_cached_tokens = start
        timeline.num_restored_tokens = num_restored
        replica.totals.prompt_tokens += request.prompt_len
        replica.totals.cached_tokens += start
    elif request.displaced:
        replica.totals.num_migrations += 1
    request.displaced = False

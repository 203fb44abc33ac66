"""The block manager: which KV blocks each sequence on one worker holds, and prefix caching.

Its callers count in tokens, and know nothing of the cache's groups.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from scheduler_svc.core.cache.block_pool import BlockPool
from scheduler_svc.core.cache.groups import CacheGroup, WindowGroup
from scheduler_svc.core.cache.loads import Reservation
from scheduler_svc.core.cache.snapshots import SnapshotGroup
from scheduler_svc.core.cache.turn_starts import TurnStarts
from scheduler_svc.core.config import Limits
from scheduler_svc.core.plan import CachedBlocks, Plan
from scheduler_svc.core.request import Request, Sequence
from steeple.common.blocks import BLOCK_SIZE, NO_SNAPSHOT, Pool, blocks_for

# Room for the tokens that two plans in flight may yield. Under a block, so that a sequence gains one block at a time.
LOOKAHEAD_TOKENS = 48


class CacheHit(NamedTuple):
    # For each group, the blocks that it needs to resume.
    blocks: list[list[int]]
    num_tokens: int
    snapshot: int = NO_SNAPSHOT
    # After a handoff, the hash of a partial block that follows those, and whose tokens count too.
    partial: bytes = b""


class Usage(NamedTuple):
    """Named as in the WorkerStatus message."""

    used_blocks: int
    total_blocks: int
    used_window_blocks: int = 0
    total_window_blocks: int = 0
    used_snapshots: int = 0
    total_snapshots: int = 0


class KvCacheManager:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        # Even where no layer keeps every position, this group's blocks say which prefixes the worker has seen.
        self.full = CacheGroup(BlockPool(limits.num_blocks))
        self._forgetful: list[CacheGroup] = []
        if limits.num_window_blocks:
            self._forgetful.append(WindowGroup(limits.num_window_blocks, limits.window, limits.max_num_batched_tokens))
        self.groups = [self.full, *self._forgetful]
        # The group of the recurrent layers holds no blocks, so it never limits a sequence's room.
        self.snapshots = SnapshotGroup(limits.num_snapshots) if limits.is_recurrent and prefix_caching else None
        self._pools = {name: group.pool for name, group in zip(Pool, self.groups, strict=False)}
        if self.snapshots:
            self._pools[Pool.SNAPSHOT] = self.snapshots.pool
        self._window_blocks = blocks_for(limits.window)
        self._prefix_caching = prefix_caching
        # A group that forgets has to be told where requests are likely to resume.
        self.needs_hints = prefix_caching and bool(self._forgetful or self.snapshots)
        self._turn_starts = TurnStarts(max_ended=limits.num_window_blocks + limits.num_snapshots)
        # With fixed shapes, a request is admitted with room for its whole output, and so is never preempted.
        self._reserves_output = limits.fixed_shapes
        # Any group's would do, for their lengths.
        self._tables = self.full.tables
        # By hash, the blocks that an admitted sequence is about to compute.
        self._promised: dict[bytes, Sequence] = {}
        self.loads: dict[Request, Reservation] = {}

    @property
    def usage(self) -> Usage:
        usage = Usage(*(count for group in self.groups for count in (group.pool.num_used, group.pool.num_usable)))
        if self.snapshots is None:
            return usage
        pool = self.snapshots.pool
        return usage._replace(used_snapshots=pool.num_used, total_snapshots=pool.num_usable)

    def adopt(self, kept: Iterable[CachedBlocks]) -> None:
        """Takes over the prefix cache that the worker had under an earlier scheduler."""
        for pool, blocks, hashes in kept if self._prefix_caching else ():
            if pool in self._pools:
                self._pools[pool].adopt(blocks, hashes)

    def take_news(self) -> list[CachedBlocks]:
        """What has entered the prefix cache since the last call, and is still there."""
        news = []
        for name, pool in self._pools.items():
            if pool.news:
                news.append(CachedBlocks(name, list(pool.news), list(pool.news.values())))
                pool.news.clear()
        return news

    def get_computed_blocks(self, request: Request) -> CacheHit:
        """The request's longest prefix after which every group can resume now."""
        if request.is_handed_off and (hit := self._hit_with_partial_block(request)):
            return hit
        hashes = request.reusable_hashes() if self._prefix_caching else []
        prefix = hashes[: self._longest_prefix(hashes, with_promised=False)]
        snapshot = self.snapshots.match(prefix) if self.snapshots else NO_SNAPSHOT
        return CacheHit([group.match(prefix) for group in self.groups], len(prefix) * BLOCK_SIZE, snapshot)

    def count_cached(self, hashes: list[bytes]) -> int:
        """How many tokens of the prefix with these hashes are in the cache, or are about to be."""
        if not hashes or not (hashes[0] in self.full.pool or hashes[0] in self._promised):  # The usual case.
            return 0
        return self._longest_prefix(hashes, with_promised=True) * BLOCK_SIZE

    def is_writing_prefix(self, request: Request) -> bool:
        """Whether the request would find more in the cache a moment later."""
        if self.loads and self._is_loading_prefix(request):
            return True
        if not (self._promised or (self.snapshots and self.snapshots.promised)):
            return False
        hashes = request.reusable_hashes()
        if self.needs_hints:
            return self._longest_prefix(hashes, with_promised=True) > self._longest_prefix(hashes, with_promised=False)
        return next(self.full.pool.missing(hashes), None) in self._promised  # The same, but quicker.

    def keep_prefixes(self, requests: Iterable[Request]) -> None:
        """Asks every group to stay able to resume where these requests fork from what the worker has seen."""
        for request in requests:
            hashes = request.reusable_hashes()
            self._keep_prefix(hashes[: self.full.longest_prefix(hashes, self._promised)])

    def can_admit(self, request: Request, hit: CacheHit, capacity: int, without: Collection[Sequence] = ()) -> bool:
        """Whether its blocks fit beside those that others have yet to take, once those in `without` are preempted.

        `capacity` is the worker's, in tokens.
        """
        # The whole prompt, or it would be preempted half-way, again and again. One that was preempted for want of its
        # next block needs that too.
        needed = len(request.tokens) + (1 if request.timeline.num_preemptions else 0)
        if self._reserves_output:
            needed = min(request.max_len, capacity)
        num_new = blocks_for(needed) - hit.num_tokens // BLOCK_SIZE
        # Reservations are derived from the live sequences, so that no way of ending can leak one.
        owed = {
            sequence: count
            for sequence, table in self._tables.items()
            if (count := blocks_for(self._reserved(sequence)) - len(table.blocks)) > 0 and sequence not in without
        }
        return all(
            group.has_room(own, num_new, owed, group.count_freed(without, own) if without else 0)
            for group, own in zip(self.groups, hit.blocks, strict=True)
        )

    def begin_load(self, request: Request, hit: CacheHit) -> Reservation | None:
        """Reserves blocks for what follows the hit, if there is room and anything that a store could have."""
        if hit.partial or not self._prefix_caching:
            return None
        num_cached = hit.num_tokens // BLOCK_SIZE
        hashes = request.loadable_hashes()[num_cached:]
        if not hashes:
            return None
        is_partial = num_cached + len(hashes) > (len(request.tokens) - 1) // BLOCK_SIZE
        load = Reservation(self._pools, num_cached, hashes)
        for pool, blocks in zip(Pool, hit.blocks, strict=False):
            load.hold(pool, blocks)
        if hit.snapshot:
            load.hold(Pool.SNAPSHOT, [hit.snapshot])
        num_blocks = blocks_for(len(request.tokens)) - num_cached
        if not load.allocate(num_blocks, min(self._window_blocks + is_partial, len(hashes)), is_partial):
            load.release()
            return None
        self.loads[request] = load
        return load

    def end_load(self, request: Request, num_loaded: int = 0, can_resume: bool = False) -> None:
        """Safe while the load runs, if its slot is released too: the worker ends it before it reuses the blocks."""
        load = self.loads.pop(request)
        load.publish(num_loaded, can_resume)
        if can_resume:
            self._keep_prefix(request.block_hashes()[: load.num_cached + num_loaded])
        load.release()

    def admit(self, plan: Plan, sequence: Sequence, hit: CacheHit) -> None:
        request = sequence.request
        num_cached = hit.num_tokens // BLOCK_SIZE
        for group, matched in zip(self.groups, hit.blocks, strict=True):
            group.admit(sequence, matched, num_cached)
        if not self._prefix_caching:
            return
        hashes = request.block_hashes()
        if self.needs_hints:
            turn_start = self._turn_starts.admit(sequence)
            if self.snapshots:
                self.snapshots.admit(sequence, hit.snapshot, num_cached, turn_start)
            self._keep_prompt(hashes[:turn_start])
            self._keep_prompt(hashes)
            self.keep_prefixes([request])
            if request.images:  # Another question about them forks here, however long this one is.
                self._keep_prefix(hashes[: request.images[-1].end // BLOCK_SIZE])
        for block_hash in hashes[num_cached:]:
            self._promised.setdefault(block_hash, sequence)
        if hit.partial:
            self._add_blocks(plan, sequence, [[group.pool.take(hit.partial)] for group in self.groups])

    def num_allocated_tokens(self, sequence: Sequence) -> int:
        return len(self._tables[sequence].blocks) * BLOCK_SIZE

    def num_allocatable_tokens(self, sequence: Sequence) -> int:
        """How long the sequence could grow now, if it took every free block."""
        return (len(self._tables[sequence].blocks) + self._num_free()) * BLOCK_SIZE

    def will_release(self) -> bool:
        """Whether the results in flight will move a window past a block."""
        return any(group.will_release() for group in self.groups)

    def short_of_room(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those whose blocks cannot hold their known tokens."""
        return [s for s in sequences if s.num_known > len(self._tables[s].blocks) * BLOCK_SIZE]

    def allocate(self, plan: Plan, sequence: Sequence, num_tokens: int) -> None:
        """vLLM's allocate_slots: gives it blocks for `num_tokens` in all, and lists the new ones in the plan."""
        count = blocks_for(num_tokens) - len(self._tables[sequence].blocks)
        if count > 0:
            self._add_blocks(plan, sequence, [[group.pool.allocate() for _ in range(count)] for group in self.groups])

    def allocate_lookahead(self, plan: Plan) -> None:
        """Gives the decodes room for bursts and drafts, as far as that leaves a free block for every sequence."""
        for sequence in plan.sequences:
            if sequence.num_known + LOOKAHEAD_TOKENS > len(self._tables[sequence].blocks) * BLOCK_SIZE:
                if self._num_free() <= len(self._tables):
                    return
                self.allocate(plan, sequence, min(sequence.num_known + LOOKAHEAD_TOKENS, sequence.max_len - 1))

    def cache_blocks(self, sequence: Sequence, num_written: int, num_unreplayed: int = 0) -> None:
        """Offers its full blocks to the prefix cache, and moves its window on. The worker has confirmed the tokens.

        The last `num_unreplayed` of them have yet to enter its recurrent state.
        """
        if self.snapshots:
            self.snapshots.confirm(sequence, (num_written - num_unreplayed) // BLOCK_SIZE)
        first = self._tables[sequence].num_confirmed
        end = num_written // BLOCK_SIZE
        if end <= first:
            return
        hashes = sequence.request.block_hashes() if self._prefix_caching else []
        for group in self.groups:
            group.confirm(sequence, end, hashes)
        for block_hash in hashes[first:end]:
            self._promised.pop(block_hash, None)

    def free(self, sequence: Sequence) -> None:
        """Safe while a plan still uses the blocks: the worker runs that plan before any that reuses them."""
        num_confirmed = self._tables[sequence].num_confirmed
        if self._promised:
            for block_hash in sequence.request.block_hashes()[num_confirmed:]:
                if self._promised.get(block_hash) is sequence:
                    del self._promised[block_hash]
        if self.needs_hints:
            if self.snapshots:
                self.snapshots.free(sequence)
            self._keep_prompt(sequence.request.block_hashes()[: self._turn_starts.free(sequence)])
        for group in self.groups:
            group.free(sequence)

    def _add_blocks(self, plan: Plan, sequence: Sequence, by_group: list[list[int]]) -> None:
        count = len(by_group[0])
        plan.new_block_slots += [sequence.slot] * count
        for group, blocks in zip(self.groups, by_group, strict=True):
            group.add_blocks(plan, sequence, blocks)
        if self.snapshots:
            self.snapshots.add_blocks(plan, sequence, count)

    def _hit_with_partial_block(self, request: Request) -> CacheHit | None:
        prefix = request.reusable_hashes()
        partial = request.computed_hashes()[len(prefix) :]
        if not (partial and all(partial[0] in pool for pool in self._pools.values())):
            return None
        if any(group.longest_prefix(prefix, ()) < len(prefix) for group in self.groups):
            return None
        snapshot = self.snapshots.match(partial) if self.snapshots else NO_SNAPSHOT
        return CacheHit([group.match(prefix) for group in self.groups], len(request.tokens) - 1, snapshot, partial[0])

    def _is_loading_prefix(self, request: Request) -> bool:
        """The cache holds one block for a hash, so those that each need the same partial one load it in turn."""
        hashes = request.loadable_hashes()
        return any(hashes[load.num_cached : load.num_cached + 1] == load.hashes[:1] for load in self.loads.values())

    def _longest_prefix(self, hashes: list[bytes], with_promised: bool) -> int:
        """In blocks. The full group can resume anywhere in its prefix. The others shorten it until they all agree."""
        promised = self._promised if with_promised else ()
        count = self.full.longest_prefix(hashes, promised)
        while self.needs_hints:
            shortest = self.snapshots.longest_prefix(hashes[:count], with_promised) if self.snapshots else count
            for group in self._forgetful:
                shortest = group.longest_prefix(hashes[:shortest], promised)
            if shortest == count:
                break
            count = shortest
        return count

    def _keep_prompt(self, hashes: list[bytes]) -> None:
        """Another choice resumes at a prompt's end. A chat's next turn may rewrite the last few tokens before it."""
        self._keep_prefix(hashes[:-1])
        self._keep_prefix(hashes)

    def _keep_prefix(self, hashes: list[bytes]) -> None:
        for group in self._forgetful:
            group.keep_prefix(hashes)
        if self.snapshots:
            self.snapshots.keep_prefix(hashes)

    def _num_free(self) -> int:
        num_free = self.full.pool.num_free
        for group in self._forgetful:
            num_free = min(num_free, group.pool.num_free)
        return num_free

    def _reserved(self, sequence: Sequence) -> int:
        if self._reserves_output:
            return sequence.max_len
        return 0 if sequence.is_spent else sequence.num_known

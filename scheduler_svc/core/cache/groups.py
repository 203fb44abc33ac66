"""The KV cache's groups. Each stands for the layers of one kind, and has a pool of blocks to itself.

Everything here counts in blocks. A sequence's tables have the same length in every group.
"""

from collections import Counter
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from itertools import filterfalse

from scheduler_svc.core.cache.block_pool import BlockPool, WindowPool
from scheduler_svc.core.plan import Plan
from scheduler_svc.core.request import Sequence
from steeple.common.blocks import BLOCK_SIZE, PADDING_BLOCK, blocks_for


@dataclass(slots=True)
class BlockTable:
    blocks: list[int]
    # The leading blocks that are full: they came from the prefix cache, or the worker has confirmed writing them.
    num_confirmed: int


class CacheGroup:
    """The layers that keep every position. The other groups are this one, less what they can forget."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.tables: dict[Sequence, BlockTable] = {}

    def longest_prefix(self, hashes: list[bytes], promised: Container[bytes]) -> int:
        """After how many of these blocks its layers could resume, once the promised ones are written."""
        gap = next(filterfalse(promised.__contains__, self.pool.missing(hashes)), None)
        return len(hashes) if gap is None else hashes.index(gap)

    def match(self, hashes: list[bytes]) -> list[int]:
        """The blocks that its layers need to resume after this prefix."""
        return self.pool.blocks_of(hashes)

    def keep_prefix(self, hashes: list[bytes]) -> None:
        """A request is likely to resume after this prefix. That matters only to a group that forgets."""

    def count_freed(self, leaving: Collection[Sequence], matched: list[int]) -> int:
        """The blocks that only these sequences hold, apart from those that a newcomer has matched."""
        held = Counter(block for sequence in leaving for block in self.tables[sequence].blocks)
        others = held.keys() - {PADDING_BLOCK, *matched}
        return sum(held[block] == self.pool.references[block] for block in others)

    def has_room(self, matched: list[int], num_new: int, owed: Mapping[Sequence, int], num_freed: int) -> bool:
        """For a newcomer that adds `num_new` blocks to its match, beside those that others have yet to add."""
        return num_new + self.pool.count_free(matched) <= self.pool.num_free + num_freed - sum(owed.values())

    def admit(self, sequence: Sequence, matched: list[int], num_cached: int) -> None:
        self.pool.share(matched)
        self.tables[sequence] = BlockTable([PADDING_BLOCK] * (num_cached - len(matched)) + matched, num_cached)

    def add_blocks(self, plan: Plan, sequence: Sequence, blocks: list[int]) -> None:
        self.tables[sequence].blocks += blocks
        self._new_blocks(plan).extend(blocks)

    def confirm(self, sequence: Sequence, num_confirmed: int, hashes: list[bytes]) -> None:
        """`hashes` are the sequence's, or none without prefix caching."""
        table = self.tables[sequence]
        new = slice(table.num_confirmed, num_confirmed)
        for block, block_hash in zip(table.blocks[new], hashes[new], strict=False):
            self.pool.publish(block, block_hash)
        table.num_confirmed = num_confirmed

    def will_release(self) -> bool:
        """Whether a sequence that goes on will give back a block once the plans in flight are confirmed."""
        return False

    def free(self, sequence: Sequence) -> None:
        self.pool.release(self.tables.pop(sequence).blocks)

    def _new_blocks(self, plan: Plan) -> list[int]:
        return plan.new_blocks


class WindowGroup(CacheGroup):
    """The layers with a sliding window. A sequence holds the window before its last confirmed block's end, and on."""

    pool: WindowPool

    def __init__(self, num_blocks: int, window: int, step_tokens: int) -> None:
        super().__init__(WindowPool(num_blocks))
        self._window_blocks = blocks_for(window)
        # What a prefill needs to advance by a whole step. It takes more only while there are more.
        self._most_reserved = min(self._window_blocks + blocks_for(step_tokens) + 1, self.pool.num_usable)

    def longest_prefix(self, hashes: list[bytes], promised: Container[bytes]) -> int:
        end = len(hashes)
        for index in reversed(range(len(hashes))):
            if hashes[index] not in self.pool and hashes[index] not in promised:
                end = index
            elif end - index == self._window_blocks:
                break
        return end

    def match(self, hashes: list[bytes]) -> list[int]:
        return self.pool.blocks_of(hashes[-self._window_blocks :])

    def keep_prefix(self, hashes: list[bytes]) -> None:
        self.pool.favour(hashes[-self._window_blocks :])

    def has_room(self, matched: list[int], num_new: int, owed: Mapping[Sequence, int], num_freed: int) -> bool:
        """However far a sequence has to go, it then lives on the blocks that it gives back."""
        needed = min(num_new + self.pool.count_free(matched), self._most_reserved)
        reserved = sum(min(count, max(0, self._most_reserved - self._count_own(s))) for s, count in owed.items())
        return needed <= self.pool.num_free + num_freed - reserved

    def confirm(self, sequence: Sequence, num_confirmed: int, hashes: list[bytes]) -> None:
        """A plan in flight starts at or after the confirmed tokens, so it reads none of the blocks that go back."""
        table = self.tables[sequence]
        behind = slice(self._first_held(table.num_confirmed), self._first_held(num_confirmed))
        super().confirm(sequence, num_confirmed, hashes)
        passed = table.blocks[behind]
        self.pool.release(passed)
        table.blocks[behind] = [PADDING_BLOCK] * len(passed)

    def will_release(self) -> bool:
        return any(
            self._first_held(sequence.num_computed // BLOCK_SIZE) > self._first_held(table.num_confirmed)
            for sequence, table in self.tables.items()
        )

    def free(self, sequence: Sequence) -> None:
        held = self._held(sequence)
        self.pool.favour(self.pool.hashes_of(held))  # Its next turn resumes here, and so does a preempted request.
        self.pool.release(held)
        del self.tables[sequence]

    def _new_blocks(self, plan: Plan) -> list[int]:
        return plan.new_window_blocks

    def _first_held(self, num_confirmed: int) -> int:
        return max(0, num_confirmed - self._window_blocks)

    def _held(self, sequence: Sequence) -> list[int]:
        table = self.tables[sequence]
        return table.blocks[self._first_held(table.num_confirmed) :]

    def _count_own(self, sequence: Sequence) -> int:
        """The blocks that it shares with nobody. Only those come free as its window moves on."""
        return sum(1 for block in self._held(sequence) if self.pool.references[block] == 1)

"""A worker without a model. It knows only the plans, and keeps a real paged cache of prefix checksums.

A token depends on what the cache holds for the whole context, so any wrong, stale or unwritten block changes it.
"""

from dataclasses import dataclass

from steeple.common.blocks import BLOCK_SIZE

MODULUS = 1_000_003


def _extend(checksum, token):
    return (checksum * 7919 + token + 1) % MODULUS


def _token(checksum):
    return 32 + checksum % 95


def expected_output(prompt, count, stop_ids=()):
    checksum, output = 0, []
    for token in prompt:
        checksum = _extend(checksum, token)
    while len(output) < count and not (output and output[-1] in stop_ids):
        output.append(_token(checksum))
        checksum = _extend(checksum, output[-1])
    return output


@dataclass
class Slot:
    admission: object
    tokens: list
    blocks: list
    num_shared: int
    computed: int | None = None


class ModelFreeWorker:
    def __init__(self, limits):
        self.limits, self.slots, self.cache = limits, {}, {}
        # For each prepared slot, the steps until its grammar is ready.
        self.prepared, self.compile_steps = {}, 0

    @property
    def compiling(self):
        return [index for index, steps in self.prepared.items() if steps > 0]

    def choose(self, slot, checksum):
        return _token(checksum)

    def run(self, plan):
        """Takes a core Plan or an ExecuteRequest, and returns the sampled tokens."""
        for index in plan.releases:
            del (self.prepared if index in self.prepared else self.slots)[index]
        for new in plan.admissions:
            assert self.prepared.pop(new.slot, 0) <= 0, "a grammar would be compiled inside a step"
            assert new.slot not in self.slots and new.slot < self.limits.max_num_seqs
            self.slots[new.slot] = Slot(new, list(new.token_ids), list(new.shared_blocks), len(new.shared_blocks))
        self.prepared = {index: steps - 1 for index, steps in self.prepared.items()}
        for new in plan.preparations:
            assert new.slot not in (*self.slots, *self.prepared) and new.slot < self.limits.max_num_seqs
            self.prepared[new.slot] = self.compile_steps
        for index, block in zip(plan.new_block_slots, plan.new_blocks, strict=True):
            assert 0 < block < self.limits.num_blocks
            assert not any(block in slot.blocks for slot in self.slots.values()), "a block in use was handed out"
            self.slots[index].blocks.append(block)
            self.cache[block] = []
        rows = zip(plan.slots, plan.starts, plan.counts, plan.samples, strict=True)
        tokens = [self._run_row(self.slots[index], *row) for index, *row in rows]
        return [token for token in tokens if token is not None]

    def _run_row(self, slot, start, count, samples):
        assert count > 0 and samples == (start + count == len(slot.tokens))
        if slot.computed is None:
            self._check_context(slot, slot.num_shared * BLOCK_SIZE)
            assert start <= slot.num_shared * BLOCK_SIZE
        assert slot.computed in (None, start)
        slot.computed = start + count
        checksum = self.cache[slot.blocks[(start - 1) // BLOCK_SIZE]][(start - 1) % BLOCK_SIZE] if start else 0
        for position in range(start, start + count):
            checksum = _extend(checksum, slot.tokens[position])
            if position // BLOCK_SIZE < slot.num_shared:
                assert self.limits.fixed_shapes, "only Spyre recomputes shared blocks"
                continue
            block = slot.blocks[position // BLOCK_SIZE]
            if position == start or position % BLOCK_SIZE == 0:
                assert sum(block in other.blocks for other in self.slots.values()) == 1, "a shared block was written"
                assert len(self.cache[block]) == position % BLOCK_SIZE, "a written slot was written again"
            self.cache[block].append(checksum)
        if samples:
            slot.tokens.append(self.choose(slot, checksum))
            return slot.tokens[-1]
        return None

    def _check_context(self, slot, length):
        checksum = 0
        for position, token in enumerate(slot.tokens[:length]):
            checksum = _extend(checksum, token)
            assert self.cache[slot.blocks[position // BLOCK_SIZE]][position % BLOCK_SIZE] == checksum

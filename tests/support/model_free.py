"""A worker without a model. It knows only the plans, and keeps a real paged cache of prefix checksums.

A token depends on what the cache holds for the whole context, so any wrong, stale or unwritten block changes it.
A window pool gets the same checksums, and every row checks that all of its window holds them.
A recurrent state is a checksum too, and so is each snapshot of one. The tokens then come from the state.
An image's file enters the checksums of its span, and an adapter's fingerprint all of them.
"""

from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from zlib import crc32

from steeple.common.blocks import BLOCK_SIZE, blocks_for
from steeple.common.spyre_shapes import batch_tkv
from tests.support.model_free_images import ModelFreeTower, embed
from worker_svc.kv.directory import Directory

MODULUS = 1_000_003
REJECTED = -1


def _extend(checksum, token):
    return (checksum * 7919 + token + 1) % MODULUS


def _token(checksum, weights):
    """`weights` is a number that tells one revision of a model from another."""
    return 32 + (checksum + weights) % 95


def _inputs(tokens, images, adapter):
    first, *rest = embed(tokens, images)
    return [first + crc32(adapter.encode()), *rest]


def expected_output(prompt, count, stop_ids=(), weights=0, images=(), adapter=""):
    checksum, output = 0, []
    for token in _inputs(prompt, images, adapter):
        checksum = _extend(checksum, token)
    while len(output) < count and not (output and output[-1] in stop_ids):
        output.append(_token(checksum, weights))
        checksum = _extend(checksum, output[-1])
    return output


def num_new_tokens(prompt, earlier):
    """Those after its longest common prefix with any of the earlier lists of tokens."""
    return len(prompt) - max((sum(takewhile(bool, map(eq, prompt, tokens))) for tokens in earlier), default=0)


def expected_vector(token_ids, dimensions, second_start=0, prompt_len=0, weights=0):
    """What a model-free encoder gives for an input. Small whole numbers, which float32 keeps exactly."""
    return [float(value) for value in expected_output([*token_ids, second_start, prompt_len], dimensions, (), weights)]


@dataclass
class Slot:
    admission: object
    tokens: list
    blocks: list
    num_shared: int
    window_blocks: list
    computed: int | None = None
    # The recurrent state, the tokens in it, and the snapshot that is due at each position.
    state: int | None = None
    num_in_state: int = 0
    snapshots: dict = field(default_factory=dict)

    @property
    def num_cached(self):
        return self.num_shared * BLOCK_SIZE + self.admission.num_partial_tokens

    @property
    def needed_images(self):
        """Those that end after its cached tokens, until its prefill is done."""
        if len(self.tokens) > len(self.admission.token_ids):
            return []
        return [image for image in self.admission.images if image.end > self.num_cached]


class ModelFreeWorker:
    def __init__(self, limits, weights=0):
        self.limits, self.weights, self.slots, self.cache = limits, weights, {}, {}
        self.window_cache, self.snapshots = {}, {}
        # For each prepared slot, the steps until its grammar is ready.
        self.prepared, self.compile_steps = {}, 0
        self.tower = ModelFreeTower()
        self.directory = Directory()
        self.connector = None  # With a KV store.
        self.holds = lambda adapter: False

    @property
    def compiling(self):
        return [index for index, steps in self.prepared.items() if steps > 0]

    def draft(self):
        """How many right draft tokens a row has, and how many wrong ones after those."""
        return 0, 0

    def choose(self, slot, checksum):
        return _token(checksum, self.weights)

    def run(self, plan, may_go_on=lambda: False):
        """Takes a core Plan or an ExecuteRequest, and returns the sampled tokens."""
        released = [self.slots[index].blocks for index in plan.releases if index in self.slots]
        for index in plan.releases:
            has_transfer = self.connector and self.connector.release(index)
            assert index in (*self.slots, *self.prepared) or has_transfer, "an empty slot was released"
            self.prepared.pop(index, None)
            self.slots.pop(index, None)
        if plan.image_releases or plan.images:
            self.tower.update(plan, {image.hash for slot in self.slots.values() for image in slot.needed_images})
        for new in plan.admissions:
            assert self.prepared.pop(new.slot, 0) <= 0, "a grammar would be compiled inside a step"
            assert new.slot not in self.slots and new.slot < self.limits.max_num_seqs
            shared, in_window = list(new.shared_blocks), list(new.shared_window_blocks)
            behind = [None] * (len(shared) - len(in_window))
            assert not new.adapter or self.holds(new.adapter), "a request came to a worker without its adapter"
            inputs = _inputs(new.token_ids, new.images, new.adapter)
            self.slots[new.slot] = Slot(new, inputs, shared, len(shared), behind + in_window)
            needed = {image.hash for image in self.slots[new.slot].needed_images}
            assert needed <= self.tower.features, "a prefill would run over an image that is not encoded"
        self.prepared = {index: steps - 1 for index, steps in self.prepared.items()}
        for new in plan.preparations:
            assert new.slot not in (*self.slots, *self.prepared) and new.slot < self.limits.max_num_seqs
            self.prepared[new.slot] = self.compile_steps
        snapshots = plan.new_snapshots or [0] * len(plan.new_blocks)
        for index, block, snapshot in zip(plan.new_block_slots, plan.new_blocks, snapshots, strict=True):
            assert 0 < block < self.limits.num_blocks
            assert not any(block in slot.blocks for slot in self.slots.values()), "a block in use was handed out"
            if len(self.slots[index].blocks) * BLOCK_SIZE >= self.slots[index].num_cached:
                self.cache[block] = []
            self.slots[index].blocks.append(block)
            if snapshot:
                self._order_snapshot(self.slots[index], snapshot)
        for index, block in zip(plan.new_block_slots, plan.new_window_blocks, strict=bool(self.limits.window)):
            assert 0 < block < self.limits.num_window_blocks
            if len(self.slots[index].window_blocks) * BLOCK_SIZE >= self.slots[index].num_cached:
                self.window_cache[block] = []
            self.slots[index].window_blocks.append(block)
        published = self.directory.apply(plan)
        for blocks in released:
            published += self.directory.touch(blocks)
        if self.connector:
            self.connector.apply(plan, published)
        slots, split = [self.slots[index] for index in plan.slots], plan.num_decodes
        made = [[] for _ in slots[:split]]
        self.num_steps, self.drafted, self.accepted = 0, [0] * split, [0] * split
        while self.num_steps == 0 or (plan.burst_seconds and may_go_on() and any(map(self._room, slots))):
            self.num_steps += 1
            going = [(row, slot) for row, slot in enumerate(slots[:split]) if self._room(slot)]
            if self.limits.max_batch_tkv:
                assert len(going) * batch_tkv(len(slot.tokens) for _, slot in going) <= self.limits.max_batch_tkv
            for row, slot in going:
                made[row] += self._decode(row, slot, may_draft=split == len(slots))
        for slot, *row in list(zip(slots, plan.starts, plan.counts, plan.samples, strict=True))[split:]:
            if (token := self._run_row(slot, *row)) is not None:
                made.append([token])
        self.yields = list(map(len, made))
        sampling = [slot for slot, samples in zip(slots, plan.samples, strict=True) if samples]
        self.unreplayed = [len(slot.tokens) - 1 - slot.num_in_state for slot in sampling if self.limits.is_recurrent]
        if not any(self.drafted):
            self.drafted = self.accepted = []
        self.encode_seconds, self.encoded = self.tower.encode(plan.encode_seconds)
        return [token for tokens in made for token in tokens]

    def _room(self, slot):
        return min(slot.admission.max_len, len(slot.blocks) * BLOCK_SIZE + 1) - len(slot.tokens)

    def _decode(self, row, slot, may_draft):
        """Wrong drafts leave rubbish in the cache after the tokens that count, as they do in a real one."""
        right, wrong = self.draft() if may_draft and self.limits.speculates else (0, 0)
        right = min(right, self._room(slot) - 1)
        wrong = min(wrong, self._room(slot) - 1 - right)
        tokens = [self._run_row(slot, len(slot.tokens) - 1, 1, True, is_draft=step > 0) for step in range(1 + right)]
        for position in range(slot.computed, slot.computed + wrong):
            self._own_block(slot, position)[position % BLOCK_SIZE :] = [REJECTED]
        self._write_window(slot, slot.computed, slot.computed + wrong)
        self.drafted[row] += right + wrong
        self.accepted[row] += right
        return tokens

    def _own_block(self, slot, position):
        block = slot.blocks[position // BLOCK_SIZE]
        assert sum(block in other.blocks for other in self.slots.values()) == 1, "a shared block was written"
        return self.cache[block]

    def _run_row(self, slot, start, count, samples, is_draft=False):
        assert count > 0 and samples == (start + count == len(slot.tokens))
        if slot.computed is None:
            self._check_context(slot, slot.num_cached)
            assert start <= slot.num_cached
        assert slot.computed in (None, start)
        self._check_window(slot, start)
        slot.computed = start + count
        checksum = self.cache[slot.blocks[(start - 1) // BLOCK_SIZE]][(start - 1) % BLOCK_SIZE] if start else 0
        for position in range(start, start + count):
            checksum = _extend(checksum, slot.tokens[position])
            if position // BLOCK_SIZE < slot.num_shared:
                assert self.limits.fixed_shapes, "only Spyre recomputes shared blocks"
                continue
            if position == start or position % BLOCK_SIZE == 0:
                cells = self._own_block(slot, position)
                assert set(cells[position % BLOCK_SIZE :]) <= {REJECTED}, "a written slot was written again"
                del cells[position % BLOCK_SIZE :]
                assert len(cells) == position % BLOCK_SIZE
            self.cache[slot.blocks[position // BLOCK_SIZE]].append(checksum)
        self._write_window(slot, start, start + count)
        if self.limits.is_recurrent and not is_draft:
            checksum = self._advance_state(slot, start + count)
        if samples:
            slot.tokens.append(self.choose(slot, checksum))
            return slot.tokens[-1]
        return None

    def _order_snapshot(self, slot, snapshot):
        assert 0 < snapshot <= self.limits.num_snapshots
        for other in self.slots.values():
            unread = other.admission.snapshot if other.state is None else None
            assert snapshot not in (unread, *other.snapshots.values()), "a snapshot in use was handed out"
        slot.snapshots[len(slot.blocks) * BLOCK_SIZE] = snapshot
        self.snapshots[snapshot] = REJECTED

    def _advance_state(self, slot, end):
        """Through the drafts that its last step accepted, and then the row's own tokens."""
        if slot.state is None:
            slot.state = self.snapshots[slot.admission.snapshot] if slot.num_cached else 0
            slot.num_in_state = slot.num_cached
        for position in range(slot.num_in_state, end):
            slot.state = _extend(slot.state, slot.tokens[position])
            if position + 1 in slot.snapshots:
                self.snapshots[slot.snapshots.pop(position + 1)] = slot.state
        slot.num_in_state = end
        return slot.state

    def _check_window(self, slot, start):
        if self.limits.window:
            for index in range(max(0, start + 1 - self.limits.window) // BLOCK_SIZE, blocks_for(start)):
                found = self.window_cache[slot.window_blocks[index]]
                assert found == self.cache[slot.blocks[index]], "a block within the window was lost"

    def _write_window(self, slot, start, end):
        if self.limits.window and start < end:
            for index in range(start // BLOCK_SIZE, blocks_for(end)):
                self.window_cache[slot.window_blocks[index]] = list(self.cache[slot.blocks[index]])

    def _check_context(self, slot, length):
        checksum = 0
        for position, token in enumerate(slot.tokens[:length]):
            checksum = _extend(checksum, token)
            assert self.cache[slot.blocks[position // BLOCK_SIZE]][position % BLOCK_SIZE] == checksum

"""A plan, which tells a worker what to compute (vLLM's SchedulerOutput), and the result that comes back."""

from collections.abc import Collection, Mapping
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler_svc.core.request import End, ImageSpan, Request, Sequence
from scheduler_svc.core.step_cost import Work, attention_pairs
from steeple.common.blocks import Pool


class Admission(NamedTuple):
    slot: int
    request: Request
    token_ids: list[int]
    max_len: int
    snapshot: int
    num_partial_tokens: int
    # One field for each of the cache's groups of blocks, in their order.
    shared_blocks: SequenceOf[int]
    shared_window_blocks: SequenceOf[int] = ()

    @property
    def images(self) -> tuple[ImageSpan, ...]:
        return self.request.images

    @property
    def adapter(self) -> str:
        return self.request.adapter


class GrammarSlot(NamedTuple):
    """Mirrors the Preparation message."""

    slot: int
    request: Request


class ImageFile(NamedTuple):
    hash: bytes
    data: bytes
    num_tokens: int


class CachedBlocks(NamedTuple):
    """This and the next three mirror their messages."""

    pool: Pool
    blocks: SequenceOf[int]
    hashes: SequenceOf[bytes]


class Load(NamedTuple):
    slot: int
    hashes: list[bytes]
    blocks: list[int]
    window_blocks: list[int]
    snapshot: int
    compute_seconds: float


class Handoff(NamedTuple):
    slot: int
    hashes: list[bytes]
    compute_seconds: float


class TransferEnd(NamedTuple):
    slot: int
    step: int
    num_blocks: int
    can_resume: bool


@dataclass(slots=True)
class Plan:
    """Mirrors the ExecuteRequest message. Rows are parallel lists, decodes first.

    A decode may yield as many tokens as its blocks and its request allow, so its start is only an estimate.
    """

    step: int
    issued: float
    releases: list[int] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    samples: list[bool] = field(default_factory=list)
    num_decodes: int = 0
    new_block_slots: list[int] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)
    new_window_blocks: list[int] = field(default_factory=list)
    new_snapshots: list[int] = field(default_factory=list)
    preparations: list[GrammarSlot] = field(default_factory=list)
    # In its admissions and preparations together.
    num_token_ids: int = 0
    burst_seconds: float = 0
    image_releases: SequenceOf[bytes] = ()
    images: SequenceOf[ImageFile] = ()
    encode_seconds: float = 0
    published: SequenceOf[CachedBlocks] = ()
    loads: list[Load] = field(default_factory=list)
    handoffs: SequenceOf[Handoff] = ()

    @property
    def slots(self) -> list[int]:
        return [sequence.slot for sequence in self.sequences]

    @property
    def num_samples(self) -> int:
        return self.samples.count(True)

    def add_decodes(self, sequences: list[Sequence]) -> None:
        self.num_decodes = len(sequences)
        self.sequences = list(sequences)
        self.starts = [sequence.num_computed for sequence in sequences]
        self.counts = [1] * len(sequences)
        self.samples = [True] * len(sequences)
        for sequence in sequences:
            sequence.num_computed += 1
            sequence.num_known += 1

    def add_chunk(self, sequence: Sequence, count: int) -> None:
        self.sequences.append(sequence)
        self.starts.append(sequence.num_computed)
        self.counts.append(count)
        sequence.num_computed += count
        sequence.decoding = sequence.num_computed == sequence.num_known
        if sequence.decoding:
            sequence.num_known += 1  # The token that this row samples.
        self.samples.append(sequence.decoding)

    def work(self) -> Work:
        split = self.num_decodes
        pairs = sum(map(attention_pairs, self.starts[split:], self.counts[split:]))
        return Work(split, sum(self.starts[:split]), sum(self.counts[split:]), pairs, sum(self.starts[split:]))


@dataclass(frozen=True, slots=True)
class Result:
    step: int
    # Those of each row that samples, one row after another.
    token_ids: SequenceOf[int]
    seconds: float = 0.0
    # By index into token_ids.
    errors: Mapping[int, tuple[End, str]] = field(default_factory=dict)
    # Slots whose grammars are not ready yet.
    compiling: Collection[int] = ()
    # How many tokens each of those rows made. Empty means one each.
    yields: SequenceOf[int] = ()
    num_steps: int = 1
    # For the same rows, the draft tokens that were checked, and those that proved right. Empty means none.
    drafted: SequenceOf[int] = ()
    accepted: SequenceOf[int] = ()
    # For the same rows, the accepted drafts that have yet to enter a recurrent state. Empty means none.
    unreplayed: SequenceOf[int] = ()
    # The images whose encoding has ended, by hash, each with its error if it failed.
    encoded: Mapping[bytes, tuple[End, str] | None] = field(default_factory=dict)
    # The time for images, which is no part of `seconds`.
    encode_seconds: float = 0.0


class RequestOutput(NamedTuple):
    """A request's new tokens, from `position` on in their result, or its end, or both."""

    request: Request
    token_ids: SequenceOf[int]
    position: int

"""A request, which outlives any worker, and its state on one: perhaps a preparation, and then a sequence."""

import hashlib
import struct
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from scheduler_svc.core.config import Role
from scheduler_svc.core.timeline import Clocks, Timeline
from steeple.common.blocks import BLOCK_SIZE

# A request gets a strike when a worker dies while running it, and loses them all by making a few more tokens.
SUSPECT_STRIKES = 2
FATAL_STRIKES = 4
TOKENS_TO_CLEAR_STRIKES = 8


class End(Enum):
    STOP = auto()
    LENGTH = auto()
    ABORT = auto()
    DEADLINE = auto()
    NO_WORKER = auto()
    INVALID = auto()
    FAILED = auto()


class ImageSpan(NamedTuple):
    """Where an image stands in a prompt. Mirrors the message."""

    hash: bytes
    start: int
    end: int
    num_tokens: int
    columns: int = 0


@dataclass(slots=True, eq=False, kw_only=True)
class BaseRequest:
    """What a decoder's request and an encoder's job have in common."""

    priority: int = 0
    deadline: float | None = None
    end: End | None = None
    error: str = ""
    # Since when no worker could take it.
    unservable_since: float | None = None
    images: tuple[ImageSpan, ...] = ()
    # Their bytes by hash, until it ends.
    image_files: dict[bytes, bytes] = field(default_factory=dict)
    # The hash of the one whose file its error is about.
    invalid_image: bytes = b""


@dataclass(slots=True, eq=False)
class Request(BaseRequest):
    id: str
    tokens: "array[int]"  # The prompt, then the confirmed output.
    prompt_len: int
    max_tokens: int
    timeline: Timeline
    stop_token_ids: frozenset[int] = frozenset()
    # It runs as far as its worker can hold, and then moves to a larger one if there is any.
    open_ended: bool = False
    cache_salt: str = ""
    # The fingerprint of its LoRA adapter. Empty for the base model.
    adapter: str = ""
    # Prompt logprobs need every position computed.
    wants_prompt_logprobs: bool = False

    sequence: "Sequence | None" = None
    strikes: int = 0
    struck_at_len: int = 0
    # While it is a suspect: the most requests with strikes, itself included, that its worker may have.
    group_size: int = 1
    # It lost its worker, and no other has taken it over yet.
    displaced: bool = False
    # A worker must compile this before it can start the request. The choices of a call share the string.
    grammar: str = ""
    preparation: "Preparation | None" = None
    # The workers that it waits for. The queue decides.
    role: Role = Role.BOTH
    # Its length when a prefill worker last stored it for another.
    handoff_len: int = 0
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def max_len(self) -> int:
        return self.prompt_len + self.max_tokens

    @property
    def needs_every_position(self) -> bool:
        return self.wants_prompt_logprobs and not self.num_generated

    @property
    def capacity_needed(self) -> int:
        """The least that a worker must be able to hold, in tokens, to take it."""
        return len(self.tokens) + 1 if self.open_ended else self.max_len

    @property
    def is_handed_off(self) -> bool:
        """It has gained no token since, so all but its last one are stored."""
        return self.handoff_len == len(self.tokens)

    @property
    def has_strikes(self) -> bool:
        return self.strikes > 0 and len(self.tokens) < self.struck_at_len + TOKENS_TO_CLEAR_STRIKES

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= SUSPECT_STRIKES and self.has_strikes

    def strike(self) -> None:
        self.strikes = self.strikes + 1 if self.has_strikes else 1
        self.struck_at_len = len(self.tokens)

    def block_hashes(self) -> list[bytes]:
        """Prefix caching's keys, one for each full block. Each covers the salt, and every token and image so far."""
        hashes = self._hashes
        for start in range(len(hashes) * BLOCK_SIZE, len(self.tokens) - BLOCK_SIZE + 1, BLOCK_SIZE):
            hashes.append(self._hash(b"block:", start, start + BLOCK_SIZE))
        return hashes

    def computed_hashes(self) -> list[bytes]:
        """Those of all its tokens but the last, for a handoff. They may end with that of a partial block."""
        hashes = self.reusable_hashes()
        start = len(hashes) * BLOCK_SIZE
        end = len(self.tokens) - 1
        return [*hashes, self._hash(b"partial %d:" % (end - start), start, end)] if start < end else hashes

    def reusable_hashes(self) -> list[bytes]:
        """Those that the prefix cache may supply. The last token must be computed, for its logits."""
        return [] if self.needs_every_position else self.block_hashes()[: (len(self.tokens) - 1) // BLOCK_SIZE]

    def loadable_hashes(self) -> list[bytes]:
        """Those that a KV store may supply."""
        return self.computed_hashes() if self.is_handed_off else self.reusable_hashes()

    def images_after(self, num_cached: int) -> dict[bytes, int]:
        """By hash and in order, the sizes in tokens of the images that a prefill from there runs over."""
        return {image.hash: image.num_tokens for image in self.images if image.end > num_cached}

    def _hash(self, tag: bytes, start: int, end: int) -> bytes:
        if start:
            parent = self._hashes[start // BLOCK_SIZE - 1]
        else:
            parent = hashlib.sha256(b"salt:" + self.cache_salt.encode()).digest()
            if self.adapter:
                parent = hashlib.sha256(_tagged(b"adapter", self.adapter.encode()) + parent).digest()
        block = self.tokens[start:end].tobytes()
        if self.images:
            block += self._extra_keys(start)
        return hashlib.sha256(tag + parent + block).digest()

    def _extra_keys(self, start: int) -> bytes:
        """What the block from `start` depends on besides its tokens: the images that begin in it, and where."""
        own = (image for image in self.images if start <= image.start < start + BLOCK_SIZE)
        return b"".join(_tagged(b"image", bytes([image.start - start]) + image.hash) for image in own)


def _tagged(tag: bytes, value: bytes) -> bytes:
    """The tag and the length keep one extra key from passing for another, or for two."""
    return tag + b":" + struct.pack("<I", len(value)) + value


@dataclass(slots=True, eq=False)
class Preparation:
    """A request for which its worker, beside its steps, loads blocks, encodes images or compiles a grammar."""

    request: Request
    worker: str
    # A load and a grammar need one. It has none while its images are encoded, so that a long wait keeps nobody out.
    slot: int | None = None
    # The plans that asked for its load and for its grammar. Each is asked for once.
    load_step: int = 0
    grammar_step: int = 0
    # The tokens that its load is likely to leave to compute.
    num_unstored: int = 0
    # The positions of the tokens that its load brought.
    restored: range = range(0)


@dataclass(slots=True, eq=False)
class Sequence:
    """Its counters run ahead of the worker: they count one token for each row in flight, until a result says more."""

    request: Request
    worker: str
    slot: int
    num_computed: int  # Tokens that have keys and values.
    num_known: int  # Tokens of the prompt and the output.
    max_len: int
    # Its prefill is planned in full.
    decoding: bool = False
    # On a prefill worker: it gets no decodes, since it is to go on at another worker after its first token.
    is_leaving: bool = False
    # The plan that asked for its handoff.
    handoff_step: int = 0
    # On Spyre, the consecutive decode steps that had no room for it. Above 0 it counts as paused.
    num_missed: int = 0
    # The worker's clocks at this sequence's last token.
    clocks: Clocks | None = None

    @property
    def is_spent(self) -> bool:
        """Its last token is already planned."""
        return self.num_known >= self.max_len

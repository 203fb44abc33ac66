"""When things happened to one request, all by the scheduler's clock."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Clocks(NamedTuple):
    """The seconds that a worker has spent on prefills, images included, and on decodes, in all."""

    prefill: float = 0.0
    decode: float = 0.0


class Phase(StrEnum):
    """What a request may wait for on its worker, before it is scheduled."""

    RESTORE = "restore"
    IMAGE_ENCODE = "image_encode"


class Wait(NamedTuple):
    phase: Phase
    start: float
    end: float


@dataclass(slots=True)
class Timeline:
    arrived: float
    queued: float
    scheduled: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    ended: float | None = None
    interrupted: float = 0.0
    stalled: float = 0.0
    # Its part of its workers' steps.
    worker_seconds: float = 0.0
    worker: str | None = None
    has_store: bool = False
    # How far into its prompt any worker has come.
    num_prefilled_tokens: int = 0
    num_cached_tokens: int = 0
    num_restored_tokens: int = 0
    num_recomputed_tokens: int = 0
    num_prefill_chunks: int = 0
    num_preemptions: int = 0
    num_migrations: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    # Before it was first scheduled: the waits that are over, and the phase and the start of any other.
    waits: tuple[Wait, ...] = ()
    waiting_for: tuple[Phase, float] | None = None

    @property
    def has_left_queue(self) -> bool:
        """Whether a worker has ever begun on it."""
        return self.scheduled is not None or bool(self.waits)

    def seconds_in(self, *phases: Phase) -> float:
        return sum((end - start for phase, start, end in self.waits if phase in phases), 0.0)

    def begin_wait(self, phase: Phase, now: float) -> None:
        if self.scheduled is None:
            self.waiting_for = phase, now

    def end_wait(self, now: float) -> None:
        if self.waiting_for:
            self.waits += (Wait(*self.waiting_for, now),)
            self.waiting_for = None

    def add_token(self, now: float, interrupted: float, stalled: float) -> None:
        """Records one token, or several that came together. The parts of the inter-token latency never exceed it."""
        if self.last_token is None:
            self.first_token = now
        else:
            gap = now - self.last_token
            interrupted = min(interrupted, gap)
            self.interrupted += interrupted
            self.stalled += min(stalled, gap - interrupted)
        self.last_token = now

    def durations(self, num_generated: int) -> dict[str, float | None]:
        """The timing record's fields in seconds. A phase that was cut short lasts until the end."""
        assert self.ended is not None
        prefill = decode = None
        if self.scheduled is not None:
            prefill = (self.ended if self.first_token is None else self.first_token) - self.scheduled
        if self.first_token is not None and self.last_token is not None:
            decode = self.last_token - self.first_token
        gaps = num_generated - 1
        mean = undisturbed = None
        if decode is not None and gaps > 0:
            mean = decode / gaps
            undisturbed = max(0.0, decode - self.interrupted - self.stalled) / gaps
        waited = (self.ended if self.scheduled is None else self.scheduled) - self.queued
        return {
            "e2e_latency_seconds": self.ended - self.arrived,
            "gateway_time_seconds": self.queued - self.arrived,
            "queued_time_seconds": max(0.0, waited - self.seconds_in(*Phase)),
            "prefill_time_seconds": prefill,
            "decode_time_seconds": decode,
            "inference_time_seconds": None if prefill is None else prefill + (decode or 0.0),
            "mean_time_per_output_token_seconds": mean,
            "prefill_interrupt_seconds": None if decode is None else self.interrupted,
            "stalled_time_seconds": None if decode is None else self.stalled,
            "decode_only_itl_seconds": undisturbed,
        }

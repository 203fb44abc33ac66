"""What the core is told: the operator's settings, and each worker's limits."""

from dataclasses import dataclass
from enum import StrEnum
from math import inf

from steeple.common.blocks import BLOCK_SIZE, blocks_for


class Role(StrEnum):
    BOTH = ""
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True)
class Config:
    prefix_caching: bool = True
    interleave: bool = True
    long_prefill_token_threshold: int = 0
    # The inter-token latency that prefills may cause. 0 is off; None derives it from each worker's decode step.
    target_itl_seconds: float | None = 0
    plans_in_flight: int = 2
    # On a worker with no slot left, no plan is queued behind a step as long as this. That would save a hundredth of
    # its time, and keep a request that preempts waiting for a whole step more.
    long_step_seconds: float = inf
    # A burst is several decode steps for one plan (multi-step scheduling). This bounds it; 0 is one step.
    burst_seconds: float = 0
    # On cpu and cuda, a burst that would hold only a few steps may take this long instead.
    long_burst_seconds: float = 0
    max_waiting_requests: int = 10_000
    max_waiting_tokens: int = 16_000_000
    # The files of all unfinished requests, since one that runs may need them again on another worker.
    max_waiting_image_bytes: int = 1 << 30
    worker_timeout: float = 300.0


@dataclass(frozen=True)
class Limits:
    """The fields of the WorkerLimits message."""

    device: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    fixed_shapes: bool = False
    max_batch_tkv: int = 0
    speculates: bool = False
    window: int = 0
    num_window_blocks: int = 0
    is_recurrent: bool = False
    num_snapshots: int = 0
    image_cache_tokens: int = 0
    store_identity: str = ""
    role: str = Role.BOTH

    @property
    def capacity(self) -> int:
        """The most tokens, prompt plus output, that a request can hold even when it runs alone."""
        num_usable = self.num_blocks - 1
        if 0 < self.num_window_blocks - 1 <= blocks_for(self.window):  # The window has no block to move on to.
            num_usable = min(num_usable, self.num_window_blocks - 1)
        return min(self.max_model_len, num_usable * BLOCK_SIZE, self.max_batch_tkv or self.max_model_len)

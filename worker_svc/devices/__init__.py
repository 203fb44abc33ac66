"""The small interface that every device implements."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from steeple.common.blocks import Pool
from steeple.v1.scheduler_pb2 import TimedStep, WorkerLimits
from worker_svc.adapters.lora import LoraWeights
from worker_svc.devices.precision import Precision
from worker_svc.step.adapter import Adapter
from worker_svc.step.batch import Batch
from worker_svc.step.pending import Pending

# Prompt logprobs need a vocabulary's worth of floats for each token, so their passes are narrower.
MAX_SCORED_TOKENS = 128


class PlanError(Exception):
    """The scheduler asked for something that would corrupt the cache or break a limit of the device."""


class Device(Protocol):
    limits: WorkerLimits
    max_microbatch_tokens: int
    precision: Precision

    def warm_up(self) -> list[TimedStep]:
        """Compiles whatever needs it. Runs before any request, so it may write to any block."""

    def forward(self, batch: Batch) -> Tensor:
        """Writes the batch's keys and values, and returns float32 logits for the tokens that want them."""


@runtime_checkable
class LoraDevice(Protocol):
    """A device whose batches may have LoRA adapters."""

    def pack_adapter(self, weights: LoraWeights) -> Adapter:
        """For any thread, while steps run. It compiles nothing."""


class CacheView(NamedTuple):
    # Each pool's arrays, indexed by block. Those of the snapshots are indexed by state.
    arrays: dict[Pool, list[Tensor]]
    # All that decides their bits, apart from the model, its types and the code.
    kernels: str
    # On a GPU: gives that many pinned bytes. Copies queued inside it run beside the steps, and are done at its end.
    copying: Callable[[int], AbstractContextManager[Tensor]] | None = None
    # For any thread, before its first copy: waits for the steps that are queued now, which may use the same blocks.
    wait_for_steps: Callable[[], None] = lambda: None


@runtime_checkable
class ReadableDevice(Protocol):
    """A device whose cache the host can read and write, as a KV store must."""

    def view_cache(self) -> CacheView: ...


@runtime_checkable
class QueuingDevice(Protocol):
    """A device whose calls only queue work, which runs in order, so the host can prepare a step while one runs."""

    def feed(self, tokens: Tensor) -> None:
        """Keeps a step's sampled tokens. From now on, the token id ~r in a batch stands for tokens[r]."""

    def read_back(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """Copies on the host, which are done once everything queued so far is."""

"""Hands the decoder its weights a slab at a time, so that the peak is the packed model and not a second copy of it."""

import errno
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, repeat
from math import isfinite, lcm

import structlog
import torch
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.weights.fp8 import group_peaks
from worker_svc.weights.matrix import Weight, as_floats, take_rows
from worker_svc.weights.stored import ALL, Stored

log = structlog.get_logger()

# Few enough that unpacking one stays in the processor's cache.
SLAB_ELEMENTS = 1 << 20
SLAB_ROW_MULTIPLE = 64

# The order in which to take the rows of each head, or None for that of the file.
HeadOrder = Sequence[int] | None


@dataclass(frozen=True)
class WeightReader:
    tensors: dict[str, Stored]
    dtype: torch.dtype | None  # For floats. None leaves each as it is stored.

    def matrix(self, *modules: str, head_orders: Sequence[HeadOrder] = ()) -> tuple[Iterator[Weight], Tensor | None]:
        """The arguments of `Ops.matrix`, for these modules side by side. The first of them get the `head_orders`."""
        orders = list(zip(modules, chain(head_orders, repeat(None)), strict=False))
        slabs = chain.from_iterable(self._slabs(f"{module}.weight", order) for module, order in orders)
        if f"{modules[0]}.bias" not in self.tensors:
            return slabs, None
        return slabs, torch.cat([self.vector(f"{module}.bias", order) for module, order in orders])

    def stack(self, pattern: str, count: int) -> tuple[Iterator[Weight], Tensor | None]:
        """The arguments of `Ops.stack`. The pattern is a module's name, with {} for the expert's number."""
        modules = [pattern.format(expert) for expert in range(count)]
        matrices = (self._read(f"{module}.weight", ALL) for module in modules)
        if f"{modules[0]}.bias" not in self.tensors:
            return matrices, None
        return matrices, torch.stack([self.vector(f"{module}.bias") for module in modules])

    def floats(self, name: str) -> Tensor:
        """A whole tensor, in the file's order."""
        return self._cast(name, as_floats(self.tensors[name].read(ALL)))

    def exact(self, name: str) -> Tensor:
        """A small tensor in float32, whatever the matrices' type. A decay rate cannot bear rounding."""
        return replace(self, dtype=torch.float32).floats(name)

    def vector(self, name: str, head_order: HeadOrder = None) -> Tensor:
        """A norm's weight or a bias."""
        return as_floats(_reorder(self.floats(name), head_order))

    def _slabs(self, name: str, head_order: HeadOrder) -> Iterator[Weight]:
        outputs, inputs = self.tensors[name].shape
        multiple = lcm(SLAB_ROW_MULTIPLE, len(head_order or [0]))  # Whole heads, if their rows are to be reordered.
        height = max(1, SLAB_ELEMENTS // inputs // multiple) * multiple
        for first in range(0, outputs, height):
            yield _reorder(self._read(name, slice(first, min(first + height, outputs))), head_order)

    def _read(self, name: str, rows: slice) -> Weight:
        weight = self.tensors[name].read(rows)
        if isinstance(weight, Tensor):
            return self._cast(name, weight)
        if weight.is_fp8:  # For its checks. Unlike an integer, such a value can be NaN.
            self._cast(name, group_peaks(weight))
        if is_finite(weight.scales) and (weight.offsets is None or is_finite(weight.offsets)):
            return weight
        raise _damaged(name)

    def _cast(self, name: str, weight: Tensor) -> Tensor:
        if not weight.is_floating_point():
            raise StartupError(f"the weight {name} holds integers ({self.tensors[name].format}) and has no scales")
        cast = weight.to(self.dtype or weight.dtype)
        # Every value is checked, since no probe reads every row of an embedding.
        if is_finite(cast):
            return cast
        if is_finite(weight):
            dtype = str(self.dtype).removeprefix("torch.")
            raise StartupError(f"the weight {name} holds values that are too large for {dtype}; choose another --dtype")
        raise _damaged(name)


def _reorder(weight: Weight, head_order: HeadOrder) -> Weight:
    if not head_order:
        return weight
    rows = torch.arange(weight.shape[0]).view(-1, len(head_order))
    return take_rows(weight, rows[:, head_order].flatten())


def is_finite(tensor: Tensor) -> bool:
    """By its extremes, to which a NaN spreads. `Tensor.isfinite` takes fifteen times as long."""
    if tensor.itemsize == 1:  # torch finds no extremes of FP8.
        tensor = tensor.half()
    return all(map(isfinite, torch.stack(tensor.aminmax()).tolist()))


def _damaged(name: str) -> StartupError:
    return StartupError(f"the weight {name} is damaged: it holds NaN or infinity")


@contextmanager
def loading_weights(dtype: torch.dtype | None, random: bool) -> Iterator[None]:
    """Logs a load, and names a lack of memory."""
    log.info("loading_weights", dtype=str(dtype or "as stored").removeprefix("torch."), random=random)
    started = time.monotonic()
    with naming_lack_of_memory():
        yield
    log.info("loaded_weights", seconds=round(time.monotonic() - started, 1))


@contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    """Each of the host's allocators reports it in its own way."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        is_enomem = getattr(error, "errno", None) == errno.ENOMEM or "allocate memory" in str(error)
        if isinstance(error, MemoryError) or is_enomem:
            raise StartupError(f"the host ran out of memory while loading the weights: {error}") from None
        raise

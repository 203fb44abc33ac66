"""An adapter as any device gets it. All is numpy, since torch's threads would compete with those of the steps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# float32, float16, or bfloat16, which numpy lacks and for which uint16 stands.
AnyFloats = NDArray[Any]
# The most matrices that the decoder multiplies as one: a delta net's Q, K, V, dt and beta.
MAX_PARTS = 5


class Part(NamedTuple):
    """The columns from `first_column` on gain scale * shrunk[:, first_rank : first_rank + rank] @ b.T."""

    first_rank: int
    first_column: int
    b: AnyFloats  # [outputs, rank]
    scale: float


class Lora(NamedTuple):
    """What an adapter adds to one of the decoder's matmuls. Q, K and V, or gate and up, share shrunk = x @ a.T."""

    a: AnyFloats  # [the sum of the ranks, inputs]
    parts: tuple[Part, ...]


@dataclass(frozen=True, eq=False)
class LoraWeights:
    fingerprint: str
    loras: dict[int, Lora]  # By the number of a `Site`, ascending.

    @property
    def rank(self) -> int:
        return max(int(part.b.shape[1]) for lora in self.loras.values() for part in lora.parts)


def widened(values: AnyFloats) -> NDArray[np.float32]:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def narrowed(values: NDArray[np.float32]) -> AnyFloats:
    """In 16 bits where that is exact. PEFT saves float32 even if training left no more bits than that."""
    bits = values.view(np.uint32)
    used = np.bitwise_or.reduce(bits, axis=None)
    if not used & 0xFFFF:
        return (bits >> 16).astype(np.uint16)
    if used & 0x1FFF:  # float16 has 13 bits fewer after the point.
        return values
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return halves if np.array_equal(halves, values) else values

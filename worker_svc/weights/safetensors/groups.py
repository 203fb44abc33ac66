"""What the quantized formats share: integers packed into words, and a scale for each group of inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import gcd
from typing import Any

import torch
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.weights.fp8 import fp8_matrix
from worker_svc.weights.matrix import INPUT_MULTIPLE, Quantized, Weight
from worker_svc.weights.stored import ALL, Stored

# Those that divide a byte.
PACKED_BITS = (2, 4, 8)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Each row's int32 words as the values that they hold, lowest bits first."""
    packed = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


class Module:
    """Takes the tensors of one quantized layer out of a checkpoint's, and checks each against the others."""

    def __init__(self, tensors: dict[str, Stored], name: str) -> None:
        self._tensors = tensors
        self.name = name

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._tensors

    def shape(self, part: str, num_dims: int) -> tuple[int, ...]:
        shape = self.find(part).shape
        if len(shape) != num_dims:
            raise StartupError(f"{self.name}.{part} has the shape {list(shape)}, and should have {num_dims} dimensions")
        return shape

    def take(self, part: str, *shapes: tuple[int, ...], formats: tuple[str, ...] = ()) -> Callable[[Any], Tensor]:
        """What reads it, once it is known to have one of these shapes and formats."""
        stored = self.find(part)
        name = f"{self.name}.{part}"
        if stored.shape not in shapes:
            raise StartupError(
                f"{name} has the shape {list(stored.shape)}, but quantization_config calls for {list(shapes[0])}"
            )
        if formats and stored.format not in formats:
            raise StartupError(f"{name} is of type {stored.format}, but quantization_config calls for {formats[0]}")
        return self._tensors.pop(name).read  # type: ignore[return-value]  # A safetensors file holds plain tensors.

    def find(self, part: str) -> Stored:
        if not self.has(part):
            raise StartupError(f"the checkpoint lacks {self.name}.{part}, which quantization_config calls for")
        return self._tensors[f"{self.name}.{part}"]


@dataclass(frozen=True)
class Grouping:
    """Which group each input of a matrix is in."""

    of_input: Tensor

    @staticmethod
    def consecutive(inputs: int, size: int) -> "Grouping":
        return _shared_grouping((torch.arange(inputs) // size).numpy().tobytes())

    @staticmethod
    def listed(module: Module, part: str, inputs: int, num_groups: int) -> "Grouping":
        """With act-order, a group's inputs lie anywhere."""
        of_input = module.take(part, (inputs,), formats=("I32", "I64"))(ALL).long()
        if of_input.min() < 0 or of_input.max() >= num_groups:
            raise StartupError(f"{module.name}.{part} names a group outside the {num_groups} that have scales")
        return _shared_grouping(of_input.numpy().tobytes())

    @cached_property
    def order(self) -> Tensor | None:
        return None if (self.of_input.diff() >= 0).all() else self.of_input.argsort(stable=True)

    @cached_property
    def run(self) -> int:
        """The groups may differ in size, as when the last is short. Then they are cut into equal runs."""
        common = gcd(*self.of_input.bincount().tolist())
        return common if common % 32 == 0 else gcd(common, 16)

    @cached_property
    def of_run(self) -> Tensor:
        return self.of_input.sort().values[:: self.run]

    @property
    def suits_devices(self) -> bool:
        return len(self.of_input) % INPUT_MULTIPLE == 0 and self.run % 16 == 0

    def weight(self, values: Tensor, bits: int, scales: Tensor, zeros: Tensor | None) -> Weight:
        """(values - zeros) * scales, where no zeros mean the middle of the values' range."""
        middle = 2 ** (bits - 1)
        scales = scales.float()[:, self.of_run]
        offsets = None
        if zeros is not None and (zeros != middle).any():
            offsets = (middle - zeros.float()[:, self.of_run]) * scales
        return self._for_devices(Quantized(values, bits, middle, scales, offsets))

    def fp8_weight(self, values: Tensor, scales: Tensor) -> Weight:
        return self._for_devices(fp8_matrix(values, scales.float()[:, self.of_run]))

    def _for_devices(self, unordered: Quantized) -> Weight:
        values = unordered.values.contiguous() if self.order is None else unordered.values.index_select(1, self.order)
        weight = replace(unordered, values=values, order=self.order)
        return weight if self.suits_devices else weight.floats()


@lru_cache(maxsize=16)
def _shared_grouping(of_input: bytes) -> Grouping:
    """A model has tens of thousands of matrices if it has experts, and most are grouped alike."""
    return Grouping(torch.frombuffer(bytearray(of_input), dtype=torch.int64))

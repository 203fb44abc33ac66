"""What a matrix of weights is, whatever file it came from."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """weight = (values - zero) * scales + offsets. Each group of consecutive inputs has a scale and an offset."""

    values: Tensor  # uint8 [outputs, inputs], each below 2 ** bits. The inputs are a multiple of 32.
    bits: int
    zero: int
    scales: Tensor  # float32 [outputs, groups]. A group has 16 inputs, or a multiple of 32.
    offsets: Tensor | None = None  # As the scales.
    # Column j of the values multiplies input order[j]. GPTQ's act-order needs it, to make its groups consecutive.
    order: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, values=self.values[rows], scales=self.scales[rows], offsets=offsets)

    def floats(self) -> Tensor:
        """float32 [outputs, inputs], in the inputs' own order."""
        weight = (self.values.float() - self.zero).unflatten(1, (-1, self.group_size)) * self.scales[..., None]
        if self.offsets is not None:
            weight += self.offsets[..., None]
        return weight.flatten(1) if self.order is None else weight.flatten(1)[:, self.order.argsort()]


# Plain floats are a tensor of [outputs, inputs].
Weight = Tensor | Quantized

"""What a matrix of weights is, whatever file it came from."""

from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor

# A quantized matrix's inputs are a multiple of this.
INPUT_MULTIPLE = 32
# The inputs that share the factors of their scales.
SUPERBLOCK = 256
FP8 = torch.float8_e4m3fn
# MXFP4's values are floats of 4 bits. Doubled they are whole numbers, and these are MXFP4_ZERO more than that.
MXFP4_ZERO = 12
MXFP4_LEVELS = tuple(MXFP4_ZERO + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))


@dataclass(frozen=True)
class ScaleCodes:
    """Scales and offsets as GGUF's K-quants keep them: each is (its code - zero) * its superblock's factor."""

    codes: Tensor  # uint8 [outputs, superblocks, the scales' codes and then any offsets'], each below 2 ** bits.
    factors: Tensor  # float16 [outputs, superblocks, the scales' factor and then any offsets']
    bits: int
    zero: int

    def floats(self) -> list[Tensor]:
        """The scales and any offsets, each as float32 [outputs, groups]."""
        codes = self.codes.unflatten(2, (self.factors.shape[2], -1))
        parts = zip(codes.unbind(2), self.factors.float().unbind(2), strict=True)
        return [part.float().sub_(self.zero).mul_(factor[..., None]).flatten(1) for part, factor in parts]


@dataclass(frozen=True)
class Quantized:
    """weight = (values - zero) * scales + offsets. Each group of consecutive inputs has a scale and an offset."""

    values: Tensor  # uint8 [outputs, inputs], each below 2 ** bits.
    bits: int
    zero: int
    scales: Tensor  # float32 [outputs, groups]. A group has 16 inputs, or a multiple of 32.
    offsets: Tensor | None = None  # As the scales.
    # Column j of the values multiplies input order[j]. GPTQ's act-order needs it, to make its groups consecutive.
    order: Tensor | None = None
    # The same scales and offsets in fewer bits, where the file has them so.
    scale_codes: ScaleCodes | None = None
    # Where 4 bits stand for unevenly spaced numbers, each value is first replaced by its entry here, below 128.
    levels: tuple[int, ...] | None = None
    is_fp8: bool = False  # The values are then the bits of E4M3 floats.

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def floats(self) -> Tensor:
        """float32 [outputs, inputs], in the inputs' own order."""
        values = self.values.view(FP8) if self.is_fp8 else self.values
        if self.levels:
            values = torch.tensor(self.levels)[values.int()]
        weight: Tensor = values.float().unflatten(1, (-1, self.group_size))
        weight.sub_(self.zero).mul_(self.scales[..., None])
        if self.offsets is not None:
            weight += self.offsets[..., None]
        return weight.flatten(1) if self.order is None else weight.flatten(1)[:, self.order.argsort()]


# Plain floats are a tensor of [outputs, inputs].
Weight = Tensor | Quantized


def as_floats(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.floats()


def take_rows(weight: Weight, rows: slice | Tensor) -> Weight:
    def take(tensor: Tensor) -> Tensor:
        # index_select copies whole rows, several times faster than indexing does.
        return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)

    if isinstance(weight, Tensor):
        return take(weight)
    offsets = None if weight.offsets is None else take(weight.offsets)
    if coded := weight.scale_codes:
        coded = replace(coded, codes=take(coded.codes), factors=take(coded.factors))
    return replace(weight, values=take(weight.values), scales=take(weight.scales), offsets=offsets, scale_codes=coded)


def take_columns(weight: Weight, columns: Tensor) -> Weight:
    """A quantized weight must have no `order`. Where the columns cut its groups, it gets smaller ones."""
    if isinstance(weight, Tensor):
        return weight.index_select(1, columns)
    groups = columns // weight.group_size
    boundaries = groups.diff().nonzero().flatten() + 1
    kept = groups[:: gcd(len(columns), *boundaries.tolist())]
    return replace(
        weight,
        values=weight.values.index_select(1, columns),
        scales=weight.scales.index_select(1, kept),
        offsets=None if weight.offsets is None else weight.offsets.index_select(1, kept),
        scale_codes=weight.scale_codes and _take_superblocks(weight.scale_codes, columns),
    )


def is_whole_runs(columns: Tensor, length: int) -> bool:
    """Whether they are whole runs, of those that a row falls into at every `length` columns."""
    starts = columns[::length] // length * length
    return torch.equal(columns, (starts[:, None] + torch.arange(length)).flatten())


def _take_superblocks(coded: ScaleCodes, columns: Tensor) -> ScaleCodes | None:
    if not is_whole_runs(columns, SUPERBLOCK):
        return None
    kept = columns[::SUPERBLOCK] // SUPERBLOCK
    return replace(coded, codes=coded.codes.index_select(1, kept), factors=coded.factors.index_select(1, kept))

"""Checkpoints whose weights are floats of 8 or 4 bits: quant_method fp8 and mxfp4."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.weights import fp8, mxfp4
from worker_svc.weights.matrix import Weight
from worker_svc.weights.safetensors.groups import Grouping, Module
from worker_svc.weights.stored import Stored

_SCALE_FORMATS = ("F32", "BF16", "F16", "F8_E8M0")


class Fp8:
    """Despite its name, weight_scale_inv multiplies the values, as weight_scale does."""

    name = fp8.FORMAT

    def __init__(self, config: dict[str, Any]) -> None:
        self._block = block = config.get("weight_block_size")
        if block is not None and (len(block) != 2 or any(type(size) is not int or size < 1 for size in block)):
            raise StartupError(f"FP8 quantization needs a weight_block_size of two positive sizes, not {block!r:.80}")

    def matrix(self, module: Module) -> Stored | None:
        part = next((part for part in ("weight_scale_inv", "weight_scale") if module.has(part)), None)
        if not part:
            return None
        outputs, inputs = module.shape("weight", 2)
        read_values = module.take("weight", (outputs, inputs), formats=("F8_E4M3",))
        if self._block:
            height, width = self._block
        else:  # There is a scale for each row, or one for them all.
            height = 1 if module.find(part).shape in ((outputs,), (outputs, 1)) else outputs
            width = inputs
        grid = -(-outputs // height), -(-inputs // width)
        flat = [] if self._block else [grid[:1], ()]
        read_scales = module.take(part, grid, *flat, formats=_SCALE_FORMATS)
        grouping = Grouping.consecutive(inputs, min(width, inputs))

        def read(rows: slice) -> Weight:
            scales = read_scales(...).float().view(grid)[torch.arange(outputs)[rows] // height]
            return grouping.fp8_weight(read_values(rows), scales)

        return Stored((outputs, inputs), self.name, read)


class Mxfp4:
    name = mxfp4.FORMAT

    def matrix(self, module: Module) -> Stored | None:
        if not (module.has("weight_blocks") or module.has("weight_scales")):
            return None
        outputs, groups, _ = module.shape("weight_blocks", 3)
        read_blocks = module.take("weight_blocks", (outputs, groups, mxfp4.GROUP // 2), formats=("U8",))
        read_exponents = module.take("weight_scales", (outputs, groups), formats=("U8",))

        def read(rows: slice) -> Weight:
            return mxfp4.mxfp4_matrix(_nibbles(read_blocks((rows,)).flatten(1)), read_exponents(rows))

        return Stored((outputs, groups * mxfp4.GROUP), self.name, read, mxfp4.BITS)


def _nibbles(packed: Tensor) -> Tensor:
    """Each byte becomes two, its low half first. Widening it does that several times faster than stacking would."""
    pairs = packed.numpy().astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return torch.from_numpy(pairs.view(np.uint8))

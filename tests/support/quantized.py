"""Random matrices in the shapes that quantized files have."""

import torch

from worker_svc.weights.fp8 import fp8_matrix
from worker_svc.weights.matrix import FP8, MXFP4_LEVELS, MXFP4_ZERO, SUPERBLOCK, Quantized, ScaleCodes

# Bits, zero, group size (0 is the whole row), and whether there are offsets.
FORMATS = {
    "q3_k": (3, 4, 16, False),
    "q4_0": (4, 8, 32, False),
    "q4_k": (4, 0, 32, True),
    "q2_k": (2, 0, 16, True),
    "q5_0": (5, 16, 32, False),
    "q5_k": (5, 0, 32, True),
    "q6_k": (6, 32, 16, False),
    "q8_0": (8, 128, 32, False),
    "mxfp4": (4, MXFP4_ZERO, 32, False),
    "gptq": (4, 0, 128, True),
    "per_channel": (8, 128, 0, False),
}
# The bits and the zero of the codes that K-quants have for their scales.
CODES = {"q2_k": (4, 0), "q3_k": (6, 32), "q4_k": (6, 0), "q5_k": (6, 0), "q6_k": (8, 128)}
# Only cuda takes these. Their group sizes are as above.
FP8_FORMATS = {"fp8_rows": 0, "fp8_blocks": 128}


def random_quantized(name, outputs, inputs, coded=False):
    """Its outputs have a standard deviation below 1. Scales are of either sign, and exact in float16 unless `coded`."""
    if name in FP8_FORMATS:
        scales = (1 + torch.rand(outputs, inputs // (FP8_FORMATS[name] or inputs))) / 128 / inputs**0.5
        return fp8_matrix((64 * torch.randn(outputs, inputs)).to(FP8), scales)
    bits, zero, group_size, has_offsets = FORMATS[name]
    values = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    size = outputs, inputs // (group_size or inputs)
    scales = (torch.randn(size) / 2**bits / inputs**0.5).half().float()
    offsets = (scales * -(2**bits) * torch.rand(size)).half().float() if has_offsets else None
    if name in CODES and coded:
        code_bits, code_zero = CODES[name]
        superblocks = outputs, inputs // SUPERBLOCK
        codes = torch.randint(2**code_bits, (*superblocks, SUPERBLOCK // group_size * (1 + has_offsets)))
        parts = [part[:, :: SUPERBLOCK // group_size] / 2**code_bits for part in (scales, offsets)[: 1 + has_offsets]]
        scale_codes = ScaleCodes(codes.byte(), torch.stack(parts, 2).half(), code_bits, code_zero)
        return Quantized(values, bits, zero, *scale_codes.floats(), scale_codes=scale_codes)
    if name == "mxfp4":
        return Quantized(values, bits, zero, scales, levels=MXFP4_LEVELS)
    return Quantized(values, bits, zero, scales, offsets, torch.randperm(inputs) if name == "gptq" else None)

"""Converts between float32 and FP8 (E4M3) inside a kernel. The codes are bytes: capability 8.0 has no such type."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from worker_svc.weights import fp8

LARGEST = tl.constexpr(fp8.LARGEST)
MIN_SCALE = tl.constexpr(fp8.MIN_SCALE)
# The float32 bits of E4M3's largest number and of its least normal one.
LARGEST_BITS = tl.constexpr(0x43E00000)
LEAST_NORMAL_BITS = tl.constexpr(0x3C800000)


@triton.jit
def round_row(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The codes of a float32 row, and the scale that makes its largest 448. NaN and infinity are kept in the scale."""
    peak = tl.max(tl.where(x == x, tl.abs(x), float("inf")))  # tl.max would pass over NaN.
    scale = tl.maximum(tl.div_rn(peak, LARGEST), MIN_SCALE)
    return encode(tl.div_rn(x, scale)), scale


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """From float32 to the nearest code, and the even one in a tie. All else, NaN too, becomes the largest.

    It runs once for each token, so every GPU does it by hand, and they all get the same bits.
    """
    bits = x.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, LARGEST_BITS)
    # Drops 20 bits of the mantissa, whose carry goes into the exponent, and changes that one's bias from 127 to 7.
    normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3)
    # At 2^14, float32's steps are those of the subnormals, 2^-9. So the addition does the rounding.
    subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (tl.where(magnitude < LEAST_NORMAL_BITS, subnormal, normal) | (bits >> 24 & 0x80)).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Their product in float32. It is not for the two codes that mean NaN, which `encode` never gives."""
    if cuda_capability_geq(8, 9):
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # The same fields in a float16, subnormals too, mean a 256th as much. The mask clears a copy of the sign.
        shifted = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        halves = (shifted & ~0x4000).to(tl.float16, bitcast=True)
        scales *= 256.0
    return halves.to(tl.float32) * scales

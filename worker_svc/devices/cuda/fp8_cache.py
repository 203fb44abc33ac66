"""The KV cache in FP8 (E4M3), as the kernels write and read it. They see it as bytes: capability 8.0 has no such type.

A page is one KV head of one block: 64 rows of head_dim codes, and then each row's float32 scale. The scale makes the
row's largest element 448, so no model overflows and none needs calibrating. NaN and infinity are kept in the scale.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from steeple.common.blocks import BLOCK_SIZE
from worker_svc.models.kv_cache import SCALE_BYTES

ROWS = tl.constexpr(BLOCK_SIZE)
SCALE = tl.constexpr(SCALE_BYTES)
LARGEST = tl.constexpr(448.0)
# A row of zeros gets this scale, to have something to be divided by.
LEAST_SCALE = tl.constexpr(1e-30)
# The float32 bits of E4M3's largest number and of its least normal one.
LARGEST_BITS = tl.constexpr(0x43E00000)
LEAST_NORMAL_BITS = tl.constexpr(0x3C800000)


@triton.jit
def store_row(cache: tl.tensor, page: tl.tensor, row: tl.tensor, x: tl.tensor, DIM: tl.constexpr) -> None:
    """x is [1, columns] in float32, with zeros after the first DIM."""
    dims = tl.arange(0, x.shape[1])[None, :]
    codes, scales = _parts(cache, page, DIM)
    peak = tl.max(tl.where(x == x, tl.abs(x), float("inf")))  # tl.max would pass over NaN.
    scale = tl.maximum(tl.div_rn(peak, LARGEST), LEAST_SCALE)
    tl.store(codes + row * DIM + dims, encode(tl.div_rn(x, scale)), dims < DIM)
    tl.store(scales + row, scale)


@triton.jit
def load_rows(
    cache: tl.tensor,
    page: tl.tensor,
    first: tl.tensor,
    num_written: tl.tensor,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """[COUNT, PADDED_DIM] in float32. The rows after `num_written` may hold any bytes, and read as zero."""
    rows = tl.arange(0, COUNT)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    codes, scales = _parts(cache, page, DIM)
    written = rows < num_written
    own = tl.load(codes + first * DIM + (rows * DIM + dims), written & (dims < DIM), 0)
    return decode(own, tl.load(scales + first + rows, written, 0.0))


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
    """Their product in float32. It is for the codes that `encode` gives, which leave out the two for NaN."""
    if cuda_capability_geq(8, 9):
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # The same fields in a float16, subnormals too, mean a 256th as much. The mask clears a copy of the sign.
        shifted = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        halves = (shifted & ~0x4000).to(tl.float16, bitcast=True)
        scales *= 256.0
    return halves.to(tl.float32) * scales


@triton.jit
def _parts(cache: tl.tensor, page: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a page's codes and its scales start."""
    codes = cache + page * (ROWS * (DIM + SCALE))
    return codes, (codes + ROWS * DIM).to(tl.pointer_type(tl.float32))

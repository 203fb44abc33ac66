"""The KV cache in FP8 (E4M3), as the kernels write and read it. They see it as bytes.

A page is one KV head of one block: 64 rows of head_dim codes, and then each row's float32 scale. The scale makes the
row's largest element 448, so no model overflows and none needs calibrating.
"""

import triton
import triton.language as tl

from steeple.common.blocks import BLOCK_SIZE
from worker_svc.devices.cuda.quantized import e4m3
from worker_svc.models.kv_cache import SCALE_BYTES

ROWS = tl.constexpr(BLOCK_SIZE)
SCALE = tl.constexpr(SCALE_BYTES)


@triton.jit
def store_row(cache: tl.tensor, page: tl.tensor, row: tl.tensor, x: tl.tensor, DIM: tl.constexpr) -> None:
    """x is [1, columns] in float32, with zeros after the first DIM."""
    dims = tl.arange(0, x.shape[1])[None, :]
    codes, scales = _parts(cache, page, DIM)
    rounded, scale = e4m3.round_row(x)
    tl.store(codes + row * DIM + dims, rounded, dims < DIM)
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
    return e4m3.decode(own, tl.load(scales + first + rows, written, 0.0))


@triton.jit
def _parts(cache: tl.tensor, page: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a page's codes and its scales start."""
    codes = cache + page * (ROWS * (DIM + SCALE))
    return codes, (codes + ROWS * DIM).to(tl.pointer_type(tl.float32))

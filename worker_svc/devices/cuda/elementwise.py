"""The Triton kernels between the matmuls. Each works on one token's row, in float32."""

from math import inf

import triton
import triton.language as tl

from steeple.common.blocks import BLOCK_SIZE
from worker_svc.devices.cuda.fp8_cache import store_row
from worker_svc.models.spec import Activation

PAGE = tl.constexpr(BLOCK_SIZE)


@triton.jit
def add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    scale: float,
    eps: float,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Writes residual + scale * x to `sums`, and its RMS norm to `out`. Grid: tokens, runs of WIDTH columns.

    The residual and `sums` may be None. Without a weight, `out` gets the sum as it is.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    cells = token * WIDTH + columns
    run = tl.program_id(1) * WIDTH + columns
    total = tl.load(x + token * X_STRIDE + run, inside, 0.0).to(tl.float32) * scale
    if residual is not None:
        total += tl.load(residual + cells, inside, 0.0).to(tl.float32)
    if sums is not None:
        tl.store(sums + cells, total, inside)
    if weight is not None:
        total = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    tl.store(out + token * OUT_STRIDE + run, total, inside)


@triton.jit
def add_images(
    x: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    ADDS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    FEATURES_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Adds a token's row of the features to x, or replaces x with it. Row 0 is none. Grid: tokens, spans of columns."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = (columns < WIDTH) & (row > 0)
    cells = x + token * X_STRIDE + columns
    total = tl.load(features + (row - 1) * FEATURES_STRIDE + columns, inside, 0.0).to(tl.float32)
    if ADDS:
        total += tl.load(cells, inside, 0.0).to(tl.float32)
    tl.store(cells, total, inside)


def activation_constants(activation: Activation) -> dict[str, float | None]:
    """For a kernel that calls `activate`."""
    slope, cubic, limit, up_offset = activation
    return {"SLOPE": slope, "CUBIC": cubic, "LIMIT": None if limit == inf else limit, "UP_OFFSET": up_offset}


@triton.jit
def activate(
    gates: tl.tensor,
    ups: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tl.tensor:
    """The formula of `Activation`."""
    gates = gates.to(tl.float32)
    ups = ups.to(tl.float32)
    if LIMIT is not None:  # Unlike tl.minimum, a comparison keeps NaN.
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        ups = tl.where(ups > LIMIT, LIMIT, tl.where(ups < -LIMIT, -LIMIT, ups))
    return gates * tl.sigmoid(gates * (SLOPE + CUBIC * gates * gates)) * (ups + UP_OFFSET)


@triton.jit
def gate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    UPS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> None:
    """Grid: tokens, spans of columns."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = columns < WIDTH
    first = tl.load(gates + token * GATES_STRIDE + columns, inside, 0.0)
    second = tl.load(ups + token * UPS_STRIDE + columns, inside, 0.0)
    tl.store(out + token * WIDTH + columns, activate(first, second, SLOPE, CUBIC, LIMIT, UP_OFFSET), inside)


@triton.jit
def sigmoid_gate(
    x: tl.tensor,
    gates: tl.tensor,
    X_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ONE_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """x * sigmoid(gates), in place. Grid: tokens, spans of columns."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = columns < WIDTH
    own = gates + token * GATES_STRIDE
    scores = tl.load(own) if ONE_GATE else tl.load(own + columns, inside, 0.0)
    cells = x + token * X_STRIDE + columns
    tl.store(cells, tl.load(cells, inside, 0.0).to(tl.float32) * tl.sigmoid(scores.to(tl.float32)), inside)


@triton.jit
def soft_cap(x: tl.tensor, cap: float, STRIDE: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> None:
    """cap * tanh(x / cap), in place. Grid: tokens, spans of columns."""
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    cells = x + tl.program_id(0).to(tl.int64) * STRIDE + columns
    scaled = tl.load(cells, columns < WIDTH, 0.0).to(tl.float32) / cap
    tl.store(cells, cap * (2 * tl.sigmoid(2 * scaled) - 1), columns < WIDTH)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    rotation: tl.tensor,
    axes: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    eps: float,
    QKV_STRIDE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Norms Q and K if given gains, rotates them, and writes K and V to the cache. Grid: tokens, KV heads.

    Without a cache, qkv holds only Q. With the `axes` of M-RoPE, a token has three positions.
    """
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    members = tl.arange(0, PADDED_GROUP)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    in_head = dims < DIM
    in_group = (members < GROUP) & in_head
    source = qkv + token * QKV_STRIDE
    q_columns = (kv_head * GROUP + members) * DIM + dims
    if axes is None:
        position = tl.load(positions + token).to(tl.int64)
    else:
        axis = tl.load(axes + dims // 2, in_head, 0.0).to(tl.int32)
        position = tl.load(positions + 3 * token + axis).to(tl.int64)
    cos_sin = tl.load(rotation + position * DIM + dims, in_head, 0.0)
    q = tl.load(source + q_columns, in_group, 0.0).to(tl.float32)
    if keys is not None:
        k_columns = (KV_HEADS * GROUP + kv_head) * DIM + dims
        k = tl.load(source + k_columns, in_head, 0.0).to(tl.float32)
        v = tl.load(source + k_columns + KV_HEADS * DIM, in_head, 0.0)
        place = tl.load(places + token).to(tl.int64)
        if k_gain is not None:
            k *= tl.rsqrt(tl.sum(k * k, 1) / DIM + eps)[:, None] * tl.load(k_gain + dims, in_head, 0.0)
        page = place // PAGE * KV_HEADS + kv_head
        if keys.dtype.element_ty == tl.uint8:
            store_row(keys, page, place % PAGE, _rotate(k, cos_sin, 1, PADDED_DIM), DIM)
            store_row(values, page, place % PAGE, v.to(tl.float32), DIM)
        else:
            cells = (page * PAGE + place % PAGE) * DIM + dims
            tl.store(keys + cells, _rotate(k, cos_sin, 1, PADDED_DIM), in_head)
            tl.store(values + cells, v, in_head)
    if q_gain is not None:
        q *= tl.rsqrt(tl.sum(q * q, 1) / DIM + eps)[:, None] * tl.load(q_gain + dims, in_head, 0.0)
    tl.store(
        queries + token * (KV_HEADS * GROUP * DIM) + q_columns, _rotate(q, cos_sin, PADDED_GROUP, PADDED_DIM), in_group
    )


@triton.jit
def _rotate(x: tl.tensor, cos_sin: tl.tensor, HEADS: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Rotates each adjacent pair of x by the cosine and sine in the same two columns of `cos_sin`."""
    even, odd = tl.split(tl.reshape(x, (HEADS, PADDED_DIM // 2, 2)))
    cos, sin = tl.split(tl.reshape(cos_sin, (1, PADDED_DIM // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), (HEADS, PADDED_DIM))

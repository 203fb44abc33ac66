"""Triton kernels over weights of 4 or 8 bits, which are widened in registers. packing.py gives their layout."""

import triton
import triton.language as tl

from worker_svc.devices.cuda.quantized import e4m3, packing

SPAN = tl.constexpr(packing.SPAN)
# Weights that are widened in 16 bits come out this much smaller. It is float16's least subnormal.
SHRINKAGE = tl.constexpr(2.0**-24)
LEAST_BFLOAT16 = tl.constexpr(2.0**-133)


@triton.jit(do_not_specialize=["num_tokens"])
def multiply(
    x: tl.tensor,
    partials: tl.tensor,
    num_tokens: int,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    IN_16_BITS: tl.constexpr,
) -> None:
    """partials is [shares, tokens, outputs]. Grid: tiles of tokens, tiles of outputs, shares of the inputs."""
    tokens = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[None, :]
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    rows = tl.minimum(outputs, OUTPUTS - 1)
    share = tl.program_id(2)
    total = multiply_tile(
        tl.zeros((TILE_OUTPUTS, TILE_TOKENS), tl.float32),
        x + tokens * INPUTS,
        tokens < num_tokens,
        values,
        scales,
        offsets,
        factors,
        rows,
        share,
        tl.num_programs(2),
        TILE_OUTPUTS,
        INPUTS,
        BITS,
        ZERO,
        GROUP,
        IN_16_BITS,
    )
    cells = (share * num_tokens + tokens) * OUTPUTS + outputs[:, None]
    tl.store(partials + cells, total, (tokens < num_tokens) & (outputs < OUTPUTS)[:, None])


@triton.jit
def multiply_tile(
    total: tl.tensor,
    x_rows: tl.tensor,
    is_token: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    share: tl.tensor,
    num_shares: tl.tensor,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    IN_16_BITS: tl.constexpr = False,
) -> tl.tensor:
    """Adds one share of the inputs to `total`, which is [rows, tokens]. `x_rows` points to each token's inputs.

    IN_16_BITS is for integer formats, and for a `total` that starts at zero.
    """
    num_steps = tl.cdiv(INPUTS, 2 * SPAN)
    factor = tl.load(factors + rows)[:, None]
    # The weights are the left operand, since tensor cores take that one from registers.
    for step in range(share * num_steps // num_shares, (share + 1) * num_steps // num_shares):
        for half in tl.static_range(2):
            inputs = (2 * step + half) * SPAN + tl.arange(0, SPAN)[:, None]
            right = tl.load(x_rows + inputs, is_token & (inputs < INPUTS), 0.0)
            if IN_16_BITS:
                left = _widen_16(values, scales, offsets, rows, step, half, right.dtype, INPUTS, BITS, ZERO, GROUP)
            else:
                left = _widen(values, scales, offsets, factor, rows, step, half, HEIGHT, INPUTS, BITS, ZERO, GROUP)
            total = tl.dot(left.to(right.dtype), right, total)
    if IN_16_BITS:
        total *= factor / SHRINKAGE
    return total


@triton.jit
def add_shares(partials: tl.tensor, out: tl.tensor, size: int, SHARES: tl.constexpr, TILE: tl.constexpr) -> None:
    """In a fixed order, unlike atomic additions. Grid: tiles of cells."""
    cells = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for share in tl.static_range(SHARES):
        total += tl.load(partials + share * size + cells, cells < size, 0.0)
    tl.store(out + cells, total, cells < size)


@triton.jit(do_not_specialize=["count"])
def unpack(
    wanted: tl.tensor,
    out: tl.tensor,
    count: int,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    TILE_OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Writes the wanted rows as floats, or without `wanted` the first `count`. Grid: tiles of rows, steps."""
    targets = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    step = tl.program_id(1)
    rows = tl.minimum(targets, count - 1)
    if wanted is not None:
        rows = tl.load(wanted + rows)
    factor = tl.load(factors + rows)[:, None]
    for half in tl.static_range(2):
        inputs = (2 * step + half) * SPAN + tl.arange(0, SPAN)[None, :]
        floats = _widen(values, scales, offsets, factor, rows, step, half, TILE_OUTPUTS, INPUTS, BITS, ZERO, GROUP)
        tl.store(
            out + targets[:, None].to(tl.int64) * INPUTS + inputs,
            floats,
            (targets < count)[:, None] & (inputs < INPUTS),
        )


@triton.jit
def _widen(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    HALF: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """One span of the rows in float32."""
    first_span = rows[:, None].to(tl.int64) * (2 * tl.cdiv(INPUTS, 2 * SPAN)) + 2 * step
    if BITS == 4:
        bits = (tl.load(values + first_span * (SPAN // 2) + tl.arange(0, SPAN)[None, :]) >> (4 * HALF)) & 15
    else:
        bits = tl.load(values + (first_span + HALF) * SPAN + tl.arange(0, SPAN)[None, :])
    if GROUP is None:
        floats = e4m3.decode(bits, factor)
    else:
        groups = (first_span + HALF) * (SPAN // GROUP) + tl.arange(0, SPAN // GROUP)[None, :]
        floats = _scale_groups(bits, scales, offsets, factor, groups, HEIGHT, BITS, ZERO, GROUP)
    return floats


@triton.jit
def _widen_16(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    HALF: tl.constexpr,
    DTYPE: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """One span of the rows in DTYPE, times SHRINKAGE and without their factors. The scales are rounded to DTYPE.

    A byte, read as a 16-bit float, is that many times the type's least subnormal. So nothing needs converting, and
    one multiply-add scales two weights. That spares the loop 25 to 45% of its instructions.
    """
    first_span = rows[:, None].to(tl.int64) * (2 * tl.cdiv(INPUTS, 2 * SPAN)) + 2 * step
    groups = (first_span + HALF) * (SPAN // GROUP) + tl.arange(0, SPAN // GROUP)[None, :]
    scale = tl.load(scales + groups).to(tl.float32)
    bias = scale * -ZERO
    if offsets is not None:
        bias += tl.load(offsets + groups)
    if BITS == 4:  # The high nibble stays where it is, and so counts 16 times.
        codes = tl.load(values + first_span * (SPAN // 2) + tl.arange(0, SPAN)[None, :]) & (15 << 4 * HALF)
        scale *= 16.0**-HALF
    else:
        codes = tl.load(values + (first_span + HALF) * SPAN + tl.arange(0, SPAN)[None, :])
    if tl.bfloat16 == DTYPE:
        scale *= SHRINKAGE / LEAST_BFLOAT16
    floats = codes.to(tl.uint16).to(DTYPE, bitcast=True).reshape(rows.shape[0], SPAN // GROUP, GROUP)
    floats = tl.fma(floats, scale.to(DTYPE)[:, :, None], (bias * SHRINKAGE).to(DTYPE)[:, :, None])
    return floats.reshape(rows.shape[0], SPAN)


@triton.jit
def _scale_groups(
    bits: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    factor: tl.tensor,
    groups: tl.tensor,
    HEIGHT: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    if ZERO is None and BITS == 8:
        floats = e4m3.decode(bits, 1.0)
        unit = factor
    elif ZERO is None:
        # MXFP4's sign, exponent and mantissa, moved to their places in a float16, give its value over 2 ** 14.
        # The scales are those of doubled values.
        wide = bits.to(tl.uint16)
        floats = ((wide & 8) << 12 | (wide & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32)
        unit = factor * 2.0**15
    else:
        # An integer in the low bits of the float 2 ** 23 is added to it. The conversion instruction is 8 times as slow.
        floats = (bits.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + ZERO)
        unit = factor
    floats = tl.reshape(floats, (HEIGHT, SPAN // GROUP, GROUP)) * (tl.load(scales + groups) * unit)[:, :, None]
    if offsets is not None:
        floats += (tl.load(offsets + groups) * factor)[:, :, None]
    return tl.reshape(floats, (HEIGHT, SPAN))

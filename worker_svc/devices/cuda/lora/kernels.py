"""LoRA's two matmuls, for tiles of tokens that share an adapter. Ranks and places are data, so a graph serves any mix.

A tile is its adapter's slot and then its tokens, all counted from 1, so that zeros are padding.
"""

import triton
import triton.language as tl

from worker_svc.adapters import lora
from worker_svc.devices.cuda import layout

TILE_TOKENS = tl.constexpr(layout.LORA_TILE_TOKENS)
MAX_PARTS = tl.constexpr(lora.MAX_PARTS)
# Ranks are taken this many at a time, and a slot's matrices start at multiples of it.
STEP = tl.constexpr(16)
TILE_INPUTS = tl.constexpr(128)
TILE_COLUMNS = tl.constexpr(128)
# A site's table has a record for A, and one for each part. START counts in steps, and SCALE holds a float32's bits.
START = tl.constexpr(0)
RANK = tl.constexpr(1)
FIRST_RANK = tl.constexpr(2)
FIRST_COLUMN = tl.constexpr(3)
NUM_COLUMNS = tl.constexpr(4)
SCALE = tl.constexpr(5)
RECORD_WORDS = tl.constexpr(8)


@triton.jit
def shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    tiles: tl.tensor,
    weights: tl.tensor,
    tables: tl.tensor,
    X_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    SLOT_STEPS: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """shrunk[tile, split, token] = x[token] @ A.T, over one split of the inputs. A is [ranks, inputs]."""
    tile = tl.program_id(0)
    split = tl.program_id(1)
    first_rank = tl.program_id(2) * STEP
    slot = tl.load(tiles + tile * (1 + TILE_TOKENS)) - 1
    if slot < 0:
        return
    record = tables + slot * TABLE_STRIDE
    num_ranks = tl.load(record + RANK)
    if first_rank >= num_ranks:
        return
    places = tl.arange(0, TILE_TOKENS)
    tokens = tl.load(tiles + tile * (1 + TILE_TOKENS) + 1 + places) - 1
    ranks = first_rank + tl.arange(0, STEP)
    a = weights + (slot.to(tl.int64) * SLOT_STEPS + tl.load(record + START)) * STEP
    SPAN: tl.constexpr = (INPUTS + SPLITS * TILE_INPUTS - 1) // (SPLITS * TILE_INPUTS) * TILE_INPUTS
    sums = tl.zeros((TILE_TOKENS, STEP), tl.float32)
    for first in range(0, SPAN, TILE_INPUTS):
        inputs = split * SPAN + first + tl.arange(0, TILE_INPUTS)
        is_input = inputs[None, :] < INPUTS
        own_x = tl.load(x + tokens[:, None].to(tl.int64) * X_STRIDE + inputs, (tokens[:, None] >= 0) & is_input, 0.0)
        own_a = tl.load(a + ranks[:, None] * INPUTS + inputs, (ranks[:, None] < num_ranks) & is_input, 0.0)
        sums = tl.dot(own_x.to(own_a.dtype), tl.trans(own_a), sums)
    rows = (tile * SPLITS + split) * TILE_TOKENS + places
    tl.store(shrunk + rows[:, None].to(tl.int64) * WIDTH + ranks, sums)


@triton.jit
def expand(
    shrunk: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    weights: tl.tensor,
    tables: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLOT_STEPS: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out[token] += scale * shrunk[token] @ B.T for each part. B is [outputs, ranks], with zeros up to a whole step."""
    tile = tl.program_id(0)
    first_column = tl.program_id(1) * TILE_COLUMNS
    slot = tl.load(tiles + tile * (1 + TILE_TOKENS)) - 1
    if slot < 0:
        return
    table = tables + slot * TABLE_STRIDE
    if tl.load(table + RANK) == 0:
        return
    places = tl.arange(0, TILE_TOKENS)
    rows = shrunk + (tile * SPLITS * TILE_TOKENS + places[:, None]).to(tl.int64) * WIDTH
    columns = first_column + tl.arange(0, TILE_COLUMNS)
    total = tl.zeros((TILE_TOKENS, TILE_COLUMNS), tl.float32)
    for part in range(MAX_PARTS):
        record = table + (1 + part) * RECORD_WORDS
        own_first = tl.load(record + FIRST_COLUMN)
        own_end = own_first + tl.load(record + NUM_COLUMNS)
        if (own_first < first_column + TILE_COLUMNS) & (own_end > first_column):
            rank = tl.load(record + RANK)
            padded_rank = tl.cdiv(rank, STEP) * STEP
            own_rows = rows + tl.load(record + FIRST_RANK)
            b = weights + (slot.to(tl.int64) * SLOT_STEPS + tl.load(record + START)) * STEP
            is_own = (columns >= own_first) & (columns < own_end)
            sums = tl.zeros((TILE_TOKENS, TILE_COLUMNS), tl.float32)
            for first_rank in range(0, padded_rank, STEP):
                ranks = first_rank + tl.arange(0, STEP)
                inner = tl.zeros((TILE_TOKENS, STEP), tl.float32)
                for split in tl.static_range(SPLITS):
                    inner += tl.load(own_rows + split * TILE_TOKENS * WIDTH + ranks, ranks[None, :] < rank, 0.0)
                own_b = tl.load(b + (columns[:, None] - own_first) * padded_rank + ranks, is_own[:, None], 0.0)
                sums = tl.dot(inner.to(own_b.dtype), tl.trans(own_b), sums)
            total += sums * tl.load(record + SCALE).to(tl.float32, bitcast=True)
    tokens = tl.load(tiles + tile * (1 + TILE_TOKENS) + 1 + places) - 1
    outputs = out + tokens[:, None].to(tl.int64) * OUT_STRIDE + columns
    is_inside = (tokens[:, None] >= 0) & (columns[None, :] < OUTPUTS)
    tl.store(outputs, (tl.load(outputs, is_inside).to(tl.float32) + total).to(out.dtype.element_ty), is_inside)

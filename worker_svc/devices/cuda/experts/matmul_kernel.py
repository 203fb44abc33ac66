"""The grouped matmul: one launch multiplies every pair by its own expert's matrix."""

import triton
import triton.language as tl

from worker_svc.devices.cuda.elementwise import activate
from worker_svc.devices.cuda.quantized.kernels import multiply_tile


@triton.jit(do_not_specialize=["num_rows"])
def multiply_experts(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    queues: tl.tensor,
    counts: tl.tensor,
    num_rows: int,
    members: tl.tensor,
    biases: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    MEMBERS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    BITS: tl.constexpr = None,
    ZERO: tl.constexpr = None,
    GROUP: tl.constexpr = None,
    SLOPE: tl.constexpr = None,
    CUBIC: tl.constexpr = None,
    LIMIT: tl.constexpr = None,
    UP_OFFSET: tl.constexpr = None,
) -> None:
    """`out` is [pairs, outputs]. Grid: the most tiles that any routing can make, of which the spare ones end at once.

    The weights are those of `members`, one expert after another, or without that list those of all the experts.
    Without BITS they are floats. With `gates`, the products are their ups, and `out` gets the activation.
    """
    member, expert, count, tile, output_tile = _find_tile(
        counts, members, MEMBERS, PADDED_MEMBERS, TILE_PAIRS, (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    )
    if count == 0:
        return
    ranks = tile * TILE_PAIRS + tl.arange(0, TILE_PAIRS)
    pairs = tl.load(queues + expert * num_rows + ranks, ranks < count, 0).to(tl.int64)[None, :]
    is_pair = (ranks < count)[None, :]
    x_rows = x + pairs // PAIRS_PER_ROW * INPUTS
    outputs = output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    own_rows = tl.minimum(outputs, OUTPUTS - 1)
    rows = member * OUTPUTS + own_rows

    # The weights are the left operand, since only the right one may be as narrow as a decode's few pairs.
    total = tl.zeros((TILE_OUTPUTS, TILE_PAIRS), tl.float32)
    if BITS is None:
        weights = values + rows[:, None].to(tl.int64) * INPUTS
        for first in range(0, INPUTS, TILE_INPUTS):
            inputs = first + tl.arange(0, TILE_INPUTS)
            left = tl.load(weights + inputs[None, :], inputs[None, :] < INPUTS, 0.0)
            right = tl.load(x_rows + inputs[:, None], is_pair & (inputs[:, None] < INPUTS), 0.0)
            total = tl.dot(left, right, total)
    else:
        total = multiply_tile(
            total,
            x_rows,
            is_pair,
            values,
            scales,
            offsets,
            factors,
            rows,
            0,
            1,
            TILE_OUTPUTS,
            INPUTS,
            BITS,
            ZERO,
            GROUP,
        )

    if biases is not None:
        total += tl.load(biases + expert * OUTPUTS + own_rows)[:, None]
    cells = pairs * OUTPUTS + outputs[:, None]
    inside = is_pair & (outputs < OUTPUTS)[:, None]
    if gates is not None:
        total = activate(tl.load(gates + cells, inside, 0.0), total, SLOPE, CUBIC, LIMIT, UP_OFFSET)
    tl.store(out + cells, total, inside)


@triton.jit
def _find_tile(
    counts: tl.tensor,
    members: tl.tensor,
    MEMBERS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    OUTPUT_TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's member, its expert and count of pairs (0 if it is spare), and its tiles of pairs and outputs.

    Programs that need the same weights are neighbours, so that all but the first find them in the L2 cache.
    """
    indices = tl.arange(0, PADDED_MEMBERS)
    experts = indices
    if members is not None:
        experts = tl.load(members + indices, indices < MEMBERS, 0)
    own_counts = tl.load(counts + experts, indices < MEMBERS, 0)
    num_programs = tl.cdiv(own_counts, TILE_PAIRS) * OUTPUT_TILES
    is_before = tl.cumsum(num_programs, 0) <= tl.program_id(0)
    member = tl.sum(is_before.to(tl.int32))
    rank = tl.program_id(0) - tl.sum(tl.where(is_before, num_programs, 0))
    count = tl.sum(tl.where(indices == member, own_counts, 0))
    expert = member
    if members is not None:
        expert = tl.sum(tl.where(indices == member, experts, 0))
    num_tiles = tl.maximum(tl.cdiv(count, TILE_PAIRS), 1)
    return member, expert, count, rank % num_tiles, rank // num_tiles

"""How a quantized matrix lies in memory, and the kernels that bring weights and activations into that form.

A matrix is [panels, blocks, words x columns] of 32-bit words. A panel has two vectors' worth of outputs as its columns,
and a block has 32 inputs: 8 quads, a quad being the 4 bytes that one lane of a dot product instruction takes.
Values are cut into planes of 8, 4, 2 or 1 bits, so 5 bits are 4 + 1. A plane of b bits takes b words, and has quad q in
word q % b, from bit q // b * b of each byte. After the planes come the groups' scales and offsets, in float16.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from worker_svc.devices.cpu.compiling import kernel
from worker_svc.devices.cpu.product import Floats

BLOCK, QUADS = 32, 8
EVERY_BYTE = 0x01010101
# A token's record for one block has its 8 quads, its step, and then for each group the words below.
STEP_WORD, GROUP_WORDS = QUADS, 2
CORRECTION, TOTAL = 0, 1
# 127 over anything smaller could overflow, so such a block counts as zeros.
TINY_BITS = int(np.float32(1e-36).view(np.int32))


class Plane(NamedTuple):
    """Its first word in the block is also the first bit of a value that it holds."""

    first: int
    width: int


def planes(bits: int) -> list[Plane]:
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [Plane(sum(widths[:index]), width) for index, width in enumerate(widths)]


@kernel(parallel=True)
def pack(
    quads: NDArray[np.uint32], halves: NDArray[np.uint16], cuts: Any, columns: int, out: NDArray[np.uint32]
) -> None:
    """quads is [outputs, inputs / 4], halves [outputs, blocks, scales and offsets], and `cuts` has a row a plane."""
    num_panels, num_blocks, _ = out.shape
    bits = cuts[:, 1].sum()
    for panel in prange(num_panels):
        turned, top = np.zeros((QUADS, columns), np.uint32), panel * columns
        present = min(columns, len(quads) - top)
        for block in range(num_blocks):
            for column in range(present):
                for quad in range(QUADS):
                    turned[quad, column] = quads[top + column, block * QUADS + quad]
            words = out[panel, block]
            for first, width in cuts:
                mask = np.uint32(((1 << width) - 1) * EVERY_BYTE)
                for quad in range(QUADS):
                    word, shift = first + quad % width, np.uint32(quad // width * width)
                    for column in range(columns):
                        words[word * columns + column] |= (turned[quad, column] >> np.uint32(first) & mask) << shift
            tail = words[bits * columns :].view(np.uint16)
            for index in range(halves.shape[2]):
                for column in range(present):
                    tail[index * columns + column] = halves[top + column, block, index]


@kernel(parallel=True)
def pack_floats(rows: Any, places: Any, out: Any) -> None:
    """From [outputs, inputs] to [panels, inputs, columns], in strips that stay in the first-level cache."""
    num_panels, inputs, columns = out.shape
    for panel in prange(num_panels):
        own = rows[panel * columns : (panel + 1) * columns]
        for start in range(0, inputs, 4 * BLOCK):
            strip = out[panel, start : start + 4 * BLOCK]
            for column in range(len(own)):
                source, place = own[column, start:], np.uint64(places[column])
                for i in range(np.uint64(len(strip))):
                    strip[i, place] = source[i]


def unpack_values(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint8]:
    """From [rows, blocks, words] to [rows, blocks, 32]."""
    quads, every = np.zeros((*words.shape[:2], QUADS), np.uint32), np.arange(QUADS, dtype=np.uint32)
    for first, width in planes(bits):
        quads |= (words[..., first + every % width] >> every // width * width & (2**width - 1) * EVERY_BYTE) << first
    return quads.view(np.uint8)


@kernel()
def round_tile(x: Floats, zero: int, groups: int, records: NDArray[np.int32]) -> None:
    """Rounds each block of each token to 8 bits. `records` is flat [blocks, tokens, words].

    A group's correction starts its integer sum, and takes out the weights' zero. Its total multiplies their offset.
    """
    words, size, bits = STEP_WORD + 1 + GROUP_WORDS * groups, BLOCK // groups, x.view(np.int32)
    values, floats = records.view(np.int8), records.view(np.float32)
    for token in range(len(x)):
        for block in range(x.shape[1] // BLOCK):
            start, at = np.uint64(block * BLOCK), np.uint64((block * len(x) + token) * words)
            # Without their signs, floats are ordered like their bits. A NaN comes last, and so reaches the output.
            highest = np.int32(0)
            for i in range(np.uint64(BLOCK)):
                highest = max(highest, np.int32(bits[token, start + i] & 0x7FFFFFFF))
            largest = np.int32(highest).view(np.float32)
            inverse = np.float32(127) / largest if highest > TINY_BITS else np.float32(0)
            for i in range(np.uint64(BLOCK)):
                values[np.uint64(4) * at + i] = np.int8(np.rint(x[token, start + i] * inverse))
            step = floats[at + np.uint64(STEP_WORD)] = largest / np.float32(127)
            for group in range(groups):
                first, total = np.uint64(4) * at + np.uint64(group * size), np.int32(0)
                for i in range(np.uint64(size)):
                    total = np.int32(total + values[first + i])
                word = np.int64(at) + STEP_WORD + 1 + GROUP_WORDS * group
                records[word + CORRECTION], floats[word + TOTAL] = -zero * total, step * np.float32(total)

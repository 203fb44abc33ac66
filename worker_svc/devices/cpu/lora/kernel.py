"""The one kernel behind both halves of LoRA: shrinking the inputs by A, and expanding that by B into the outputs.

It finds each adapter's weights through a table of addresses, so one recorded program serves any mix of adapters.
Weights lie in strips of 16 columns, since the usual panels would be half padding at rank 16. An output is the sum of
two chains of fused multiply-adds, over the even and the odd depths, whatever the tile and the processor.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from worker_svc.adapters.lora import MAX_PARTS
from worker_svc.devices.cpu.compiling import program_kernel
from worker_svc.devices.cpu.emitting import (
    CACHE_LINE,
    F16,
    F32,
    I8,
    I32,
    I64,
    advanced,
    at,
    call,
    multiply_add,
    prefetch,
    splat,
)
from worker_svc.devices.cpu.matmul import LANES, Floats
from worker_svc.devices.cpu.team import Team, address_of, claim
from worker_svc.step.batch import Ints

STRIP = 16
# As many as leave all their sums in registers.
TILE_TOKENS = 8 if LANES == 16 else 3
PAGE_BYTES = 4096
PREFETCH_PAGES = 8
# A product's kind is an index of this. uint16 stands for bfloat16.
KINDS: tuple[np.dtype[Any], ...] = (np.dtype(np.uint16), np.dtype(np.float16), np.dtype(np.float32))
# The words of a product in an adapter's table. SCALE holds the bits of a float32.
WEIGHTS, KIND, DEPTH, FIRST_INPUT, FIRST_COLUMN, NUM_COLUMNS, SCALE = range(7)
PRODUCT_WORDS = 8
# A site has two stages, and each stage a few products. One without columns ends them.
SHRINK, EXPAND = range(2)
STAGE_WORDS = MAX_PARTS * PRODUCT_WORDS

_VECTOR = ir.VectorType(F32, STRIP)


def _load_pair(builder: Any, pointer: Any, dtype: np.dtype[Any]) -> list[Any]:
    """A strip's weights at an even depth, and at the next."""
    if dtype == np.float32:
        return [builder.load(at(builder, pointer, _VECTOR, odd), align=4) for odd in (0, 1)]
    if dtype == np.float16:
        halves = ir.VectorType(F16, STRIP)
        return [builder.fpext(builder.load(at(builder, pointer, halves, odd), align=2), _VECTOR) for odd in (0, 1)]
    # A bfloat16 is the top half of a float32. The two depths share a word, so each costs one operation.
    words = ir.VectorType(I32, STRIP)
    pairs = builder.load(at(builder, pointer, words), align=4)
    even = builder.shl(pairs, words([16] * STRIP))
    odd = builder.and_(pairs, words([-(1 << 16)] * STRIP))
    return [builder.bitcast(even, _VECTOR), builder.bitcast(odd, _VECTOR)]


def _prefetch_next_window(builder: Any, pointer: Any) -> None:
    """Reading a window of pages in order fetches the next one round-robin over its pages.

    A decode waits for the adapters' weights, and memory delivers several streams faster than one.
    """
    window_bytes = PREFETCH_PAGES * PAGE_BYTES
    address = builder.ptrtoint(pointer, I64)
    offset = builder.urem(address, I64(window_bytes))
    next_window = builder.add(builder.sub(address, offset), I64(window_bytes))
    page = builder.urem(builder.udiv(offset, I64(CACHE_LINE)), I64(PREFETCH_PAGES))
    place = builder.add(builder.mul(page, I64(PAGE_BYTES)), builder.udiv(offset, I64(PREFETCH_PAGES)))
    prefetch(builder, builder.inttoptr(builder.add(next_window, place), I8.as_pointer()), level=2)


def _emit_sums(builder: Any, inputs: list[Any], strip: Any, depth: Any, dtype: np.dtype[Any]) -> list[Any]:
    """Each token's inputs times one strip."""
    pair_bytes = 2 * STRIP * dtype.itemsize
    sums = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in inputs] for _ in range(2)]

    def add_pair(pair: Any, count: int) -> None:
        pointer = advanced(builder, strip, pair, pair_bytes)
        for line in range(0, pair_bytes, CACHE_LINE):
            _prefetch_next_window(builder, at(builder, pointer, I8, line))
        for odd, weights in enumerate(_load_pair(builder, pointer, dtype)[:count]):
            for row, total in zip(inputs, sums[odd], strict=True):
                value = splat(builder, builder.load(at(builder, advanced(builder, row, pair, 8), F32, odd)), STRIP)
                builder.store(multiply_add(builder, value, weights, builder.load(total)), total)

    num_pairs = builder.lshr(depth, I64(1))
    with cgutils.for_range(builder, num_pairs) as loop:
        add_pair(loop.index, 2)
    with builder.if_then(builder.trunc(depth, ir.IntType(1)), likely=False):
        add_pair(num_pairs, 1)
    return [builder.fadd(builder.load(even), builder.load(odd)) for even, odd in zip(*sums, strict=True)]


def _emit_update(builder: Any, outputs: list[Any], sums: list[Any], scale: Any, num_left: Any) -> None:
    """outputs += scale * sums, in no more than `num_left` columns."""
    with builder.if_else(builder.icmp_signed(">=", num_left, I64(STRIP)), likely=True) as (whole, partial):
        with whole:
            for output, total in zip(outputs, sums, strict=True):
                builder.store(multiply_add(builder, scale, total, builder.load(output, align=4)), output, align=4)
        with partial:
            columns = ir.VectorType(I32, STRIP)([*range(STRIP)])
            mask = builder.icmp_signed("<", columns, splat(builder, builder.trunc(num_left, I32), STRIP))
            for output, total in zip(outputs, sums, strict=True):
                old = call(builder, f"llvm.masked.load.v{STRIP}f32.p0", _VECTOR, output, I32(4), mask, _VECTOR(None))
                new = multiply_add(builder, scale, total, old)
                call(builder, f"llvm.masked.store.v{STRIP}f32.p0", ir.VoidType(), new, output, I32(4), mask)


@intrinsic
def _multiply(typing: Any, product: Any, num_tokens: Any, x: Any, out: Any, strips: Any, adds: Any) -> Any:
    """Runs a range of strips of the product at that address. x and out are an address and a row's bytes.

    It emits a loop for each kind of weights and each number of tokens.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words = builder.inttoptr(arguments[0], I64.as_pointer())
        word = [builder.load(at(builder, words, I64, index)) for index in range(SCALE)]
        scale = splat(builder, builder.load(at(builder, at(builder, words, I64, SCALE), F32)), STRIP)
        weights = builder.inttoptr(word[WEIGHTS], I8.as_pointer())
        padded_depth = builder.and_(builder.add(word[DEPTH], I64(1)), I64(-2))
        first_strip, end_strip = cgutils.unpack_tuple(builder, arguments[4])

        def rows(operand: Any, first_column: Any, count: int) -> list[Any]:
            address, stride = cgutils.unpack_tuple(builder, operand)
            first = advanced(builder, builder.inttoptr(address, I8.as_pointer()), first_column, 4)
            return [advanced(builder, first, stride, row) for row in range(count)]

        def emit_loop(dtype: np.dtype[Any], count: int) -> None:
            inputs = rows(arguments[2], word[FIRST_INPUT], count)
            out_rows = rows(arguments[3], word[FIRST_COLUMN], count)
            with cgutils.for_range(builder, end_strip, start=first_strip) as loop:
                column = builder.mul(loop.index, I64(STRIP))
                strip = advanced(builder, weights, builder.mul(column, padded_depth), dtype.itemsize)
                sums = _emit_sums(builder, inputs, strip, word[DEPTH], dtype)
                outputs = [at(builder, advanced(builder, row, column, 4), _VECTOR) for row in out_rows]
                with builder.if_else(arguments[5]) as (expanding, shrinking):
                    with expanding:
                        _emit_update(builder, outputs, sums, scale, builder.sub(word[NUM_COLUMNS], column))
                    with shrinking:
                        for output, total in zip(outputs, sums, strict=True):
                            builder.store(total, output, align=4)

        end = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(word[KIND], I64(TILE_TOKENS)), arguments[1]), end)
        for kind, dtype in enumerate(KINDS):
            for count in range(1, TILE_TOKENS + 1):
                case = builder.append_basic_block()
                switch.add_case(I64(kind * TILE_TOKENS + count), case)
                builder.position_at_end(case)
                emit_loop(dtype, count)
                builder.branch(end)
        builder.position_at_end(end)

    pair = types.UniTuple(types.int64, 2)
    return types.void(types.int64, types.int64, pair, pair, pair, types.boolean), emit


@intrinsic
def _word(typing: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(arguments[0], I64.as_pointer()), [arguments[1]]))

    return types.int64(types.int64, types.int64), emit


@program_kernel
def lora_matmul(team: Team, x: Floats, out: Floats, tiles: Ints, site: int, stage: int) -> None:
    """A tile is its first token, its number of tokens, and the address of their adapter's table.

    A shrink writes whole strips, so its rows must have room for them.
    """
    if not len(tiles):
        return
    # Too few tiles to occupy the threads are each split by columns.
    num_shares = -(-2 * len(team.taken) // len(tiles))
    for task in claim(team, len(tiles) * num_shares):
        tile, share = divmod(task, num_shares)
        token = tiles[tile, 0]
        inputs = (address_of(x, token), x.strides[0])
        outputs = (address_of(out, token), out.strides[0])
        for part in range(MAX_PARTS):
            product = tiles[tile, 2] + 8 * ((2 * site + stage) * STAGE_WORDS + part * PRODUCT_WORDS)
            num_strips = -(-_word(product, NUM_COLUMNS) // STRIP)
            if not num_strips:
                break
            strips = (num_strips * share // num_shares, num_strips * (share + 1) // num_shares)
            _multiply(product, tiles[tile, 1], inputs, outputs, strips, stage == EXPAND)

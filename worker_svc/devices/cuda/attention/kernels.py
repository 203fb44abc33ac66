"""Paged attention in Triton. A layer's keys and values are each [blocks, KV heads, 64, head_dim].

If they are bytes, they are in FP8, as fp8_cache.py lays it out, and each tile is widened to the queries' type.

Programs take their work from the lists that kv_splits.py describes, where an entry of zeros is padding.
"""

from math import e, log2

import triton
import triton.language as tl

from worker_svc.devices.cuda.elementwise import PAGE
from worker_svc.devices.cuda.fp8_cache import load_rows
from worker_svc.devices.cuda.kv_splits import MERGE_WORDS, SPLIT_WORDS

SPLIT = tl.constexpr(SPLIT_WORDS)
MERGE = tl.constexpr(MERGE_WORDS)
LOG2_E = tl.constexpr(log2(e))
# The best score of a query that has seen no key. It is finite, since infinity less infinity would be NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    tables: tl.tensor,
    splits: tl.tensor,
    partials: tl.tensor,
    log_weights: tl.tensor,
    scale: float,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    HEIGHT: tl.constexpr,
    PREFILL: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """One split and one KV head, whose keys are read once for its group of query heads. Grid: splits x KV heads.

    A tile has up to HEIGHT // GROUP tokens. Its result overwrites its queries. `scale` includes log2(e).
    Each step reads KEYS keys, which are a page or a part of one.
    """
    entry = splits + tl.program_id(0) // KV_HEADS * SPLIT
    kv_head = tl.program_id(0) % KV_HEADS
    token = tl.load(entry).to(tl.int64)
    blocks = tables + tl.load(entry + 1)
    first = tl.load(entry + 2)
    end = tl.load(entry + 3)
    first_page = tl.load(entry + 4)
    end_page = tl.load(entry + 5)
    partial = tl.load(entry + 6).to(tl.int64)
    if end == 0:
        return
    rows = tl.arange(0, HEIGHT)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    positions = first + rows // GROUP
    heads = (rows // GROUP * KV_HEADS + kv_head) * GROUP + rows % GROUP
    inside = (positions < end)[:, None] & (dims < DIM)
    cells = heads[:, None] * DIM + dims
    own_queries = queries + token * (KV_HEADS * GROUP * DIM) + cells
    q = tl.load(own_queries, inside, 0.0)

    best, weight, total = _nothing_seen(HEIGHT, PADDED_DIM)
    if sinks is not None:
        is_last_split = end_page * PAGE >= end  # Only one split of a tile may count the sink.
        best = tl.where(is_last_split, tl.load(sinks + kv_head * GROUP + rows % GROUP) * LOG2_E, best)
        weight = tl.where(is_last_split, 1.0, weight)

    first_step = first_page * (PAGE // KEYS)
    end_step = tl.minimum(end_page * (PAGE // KEYS), tl.cdiv(end, KEYS))
    # Every query sees all the keys of the steps from clear_from to clear_to, so those need no mask.
    # A decode waits for memory, so masks cost it nothing.
    clear_from = first_step
    clear_to = first_step
    if PREFILL:
        if WINDOW is not None:
            clear_from = tl.minimum(tl.maximum(tl.cdiv(tl.maximum(end - WINDOW, 0), KEYS), first_step), end_step)
        clear_to = tl.maximum(tl.minimum(first // KEYS, end_step), clear_from)
        for step in range(clear_from, clear_to):
            k, v = _load_keys(keys, values, blocks, step * KEYS, kv_head, KEYS, KEYS, KV_HEADS, DIM, PADDED_DIM)
            scores = tl.dot(q, tl.trans(k.to(q.dtype))) * scale
            best, weight, total = _absorb(best, weight, total, scores, v.to(q.dtype))
    num_clear = clear_to - clear_from
    for index in range(first_step, end_step - num_clear):
        start = tl.where(index < clear_from, index, index + num_clear) * KEYS
        k, v = _load_keys(keys, values, blocks, start, kv_head, end - start, KEYS, KV_HEADS, DIM, PADDED_DIM)
        seen = start + tl.arange(0, KEYS)[None, :]
        visible = seen <= positions[:, None]
        if WINDOW is not None:
            visible &= seen > positions[:, None] - WINDOW
        scores = tl.where(visible, tl.dot(q, tl.trans(k.to(q.dtype))) * scale, -float("inf"))
        best, weight, total = _absorb(best, weight, total, scores, v.to(q.dtype))

    if WINDOW is not None:  # A split may lie behind a late query's window. Any other weight is at least 1 already.
        weight = tl.maximum(weight, 1.0)
    result = total / weight[:, None]
    if partial == 0:
        tl.store(own_queries, result, inside)
    else:
        tl.store(partials + partial * (KV_HEADS * GROUP * DIM) + cells, result, inside)
        tl.store(log_weights + partial * (KV_HEADS * GROUP) + heads, best + tl.log2(weight), positions < end)


@triton.jit
def merge(
    partials: tl.tensor,
    log_weights: tl.tensor,
    merges: tl.tensor,
    num_merges: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Averages each token's partial results by their softmax weights. Grid: any number, heads."""
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    for index in range(tl.program_id(0), tl.load(num_merges), tl.num_programs(0)):
        entry = merges + index * MERGE
        token = tl.load(entry).to(tl.int64)
        first = tl.load(entry + 1).to(tl.int64)
        stride = tl.load(entry + 2)
        count = tl.load(entry + 3)
        best, weight, total = _nothing_seen(1, PADDED_DIM)
        for start in range(0, count, AT_ONCE):
            indices = start + tl.arange(0, AT_ONCE)
            rows = (first + indices * stride) * HEADS + head
            logs = tl.load(log_weights + rows, indices < count, -float("inf"))
            parts = tl.load(partials + rows[:, None] * DIM + dims, (indices < count)[:, None] & (dims < DIM), 0.0)
            new_best = tl.maximum(best, tl.max(logs))
            fade = tl.exp2(best - new_best)
            shares = tl.exp2(logs - new_best)
            weight = weight * fade + tl.sum(shares)
            total = total * fade[:, None] + tl.sum(parts * shares[:, None], 0)[None, :]
            best = new_best
        tl.store(out + (token * HEADS + head) * DIM + dims, total / weight[:, None], dims < DIM)


@triton.jit
def _load_keys(
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    start: tl.tensor,
    kv_head: tl.tensor,
    num_written: tl.tensor,
    KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Unwritten places read as zero, since they may hold NaN, which a weight of zero would not remove."""
    places = tl.arange(0, KEYS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    page = start // PAGE
    block = tl.load(blocks + page).to(tl.int64)
    head_page = block * KV_HEADS + kv_head
    if keys.dtype.element_ty == tl.uint8:
        k = load_rows(keys, head_page, start - page * PAGE, num_written, KEYS, DIM, PADDED_DIM)
        v = load_rows(values, head_page, start - page * PAGE, num_written, KEYS, DIM, PADDED_DIM)
    else:
        first = (head_page * PAGE + (start - page * PAGE)) * DIM
        cells = places * DIM + dims
        written = (places < num_written) & (dims < DIM)
        k = tl.load(keys + first + cells, written, 0.0)
        v = tl.load(values + first + cells, written, 0.0)
    return k, v


@triton.jit
def _nothing_seen(HEIGHT: tl.constexpr, PADDED_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running softmax: each query's best score, and its weights and weighted values summed relative to that."""
    best = tl.full((HEIGHT,), NO_SCORE, tl.float32)
    return best, tl.zeros((HEIGHT,), tl.float32), tl.zeros((HEIGHT, PADDED_DIM), tl.float32)


@triton.jit
def _absorb(
    best: tl.tensor, weight: tl.tensor, total: tl.tensor, scores: tl.tensor, v: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_best = tl.maximum(best, tl.max(scores, 1))
    fade = tl.exp2(best - new_best)
    shares = tl.exp2(scores - new_best[:, None])
    return new_best, weight * fade + tl.sum(shares, 1), tl.dot(shares.to(v.dtype), v, total * fade[:, None])

"""Attention over packed sequences of any lengths, as one Triton kernel.

A head is split into a main part and a tail, each a power of two: 72 costs 64 + 16, not 128.

Softmax needs a shift that keeps its exponentials in range. Flash attention tracks the running maximum
and rescales its sums at every step. Floating point is as precise at any scale, so we keep the first
keys' maximum throughout, and redo a block with tracking only if its sums came near overflow.
"""
# mypy: ignore-errors

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LARGEST_SAFE_SUM = tl.constexpr(2.0**96)


@triton.jit
def _attend_block(
    qkv,
    blocks,
    out,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TRACK: tl.constexpr,
):
    """Writes one head's output for one block of queries, and returns each query's sum of weights."""
    WIDTH: tl.constexpr = HEADS * SIZE
    scale: tl.constexpr = LOG2_E / SIZE**0.5
    column, block = tl.program_id(0) % HEADS * SIZE, blocks + tl.program_id(0) // HEADS * 3
    start, length = tl.load(block), tl.load(block + 1)
    queries, keys = tl.load(block + 2) + tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)
    qkv += start.to(tl.int64) * (3 * WIDTH) + column
    q_rows, k_rows = qkv + queries * (3 * WIDTH), qkv + WIDTH + keys[:, None] * (3 * WIDTH)

    # The first step takes the odd keys, so that no later step needs a mask.
    odd = (length - 1) % KEYS + 1
    is_query, is_key = queries < length, keys[:, None] < odd
    main = tl.arange(0, MAIN)[None, :]
    q = tl.load(q_rows + main, is_query, 0.0)
    scores = tl.dot(q, tl.load(k_rows + main, is_key, 0.0).T)
    if TAIL:
        tail = MAIN + tl.arange(0, TAIL)[None, :]
        q_tail = tl.load(q_rows + tail, is_query & (tail < SIZE), 0.0)
        scores = tl.dot(q_tail, tl.load(k_rows + tail, is_key & (tail < SIZE), 0.0).T, scores)
    scores = tl.where(keys[None, :] < odd, scores, -float("inf"))
    shift = tl.max(scores, 1) * scale
    weights = tl.exp2(scores * scale - shift[:, None])
    total = tl.sum(weights, 1)
    mixed = tl.dot(weights.to(q.dtype), tl.load(k_rows + WIDTH + main, is_key, 0.0))
    if TAIL:
        mixed_tail = tl.dot(weights.to(q.dtype), tl.load(k_rows + WIDTH + tail, is_key & (tail < SIZE), 0.0))

    for first in range(odd, length, KEYS):
        rows = k_rows + first * (3 * WIDTH)
        scores = tl.dot(q, tl.load(rows + main).T)
        if TAIL:
            scores = tl.dot(q_tail, tl.load(rows + tail, tail < SIZE, 0.0).T, scores)
        if TRACK:
            peak = tl.maximum(shift, tl.max(scores, 1) * scale)
            fade, shift = tl.exp2(shift - peak), peak
            total, mixed = total * fade, mixed * fade[:, None]
            if TAIL:
                mixed_tail *= fade[:, None]
        weights = tl.exp2(scores * scale - shift[:, None])
        total += tl.sum(weights, 1)
        mixed = tl.dot(weights.to(q.dtype), tl.load(rows + WIDTH + main), mixed)
        if TAIL:
            mixed_tail = tl.dot(weights.to(q.dtype), tl.load(rows + WIDTH + tail, tail < SIZE, 0.0), mixed_tail)

    out_rows, inverse = out + (start.to(tl.int64) * WIDTH + column) + queries * WIDTH, 1 / total[:, None]
    tl.store(out_rows + main, mixed * inverse, is_query)
    if TAIL:
        tl.store(out_rows + tail, mixed_tail * inverse, is_query & (tail < SIZE))
    return total


@triton.jit
def attend(
    qkv,
    blocks,
    out,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One program for each head and each row of `blocks`."""
    track = True
    if qkv.dtype.element_ty != tl.float16:  # float16 has no range to spare
        total = _attend_block(qkv, blocks, out, HEADS, SIZE, MAIN, TAIL, QUERIES, KEYS, False)
        track = tl.max(total) > LARGEST_SAFE_SUM
    if track:
        _attend_block(qkv, blocks, out, HEADS, SIZE, MAIN, TAIL, QUERIES, KEYS, True)

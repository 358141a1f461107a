"""The queries' gradient: one program per tile of queries, which walks its row of the tables.

It leaves three notes on each query for the keys' gradient. A pair's weight is
`exp2((sign * q . k - top) * steepness - shift)`, and its score's gradient is `weight * (upstream . v - mean)`.
"""

import triton
import triton.language as tl

from .tiles import LOG2_E, coded_head_of, coded_row_of, dot, load_rows, store_rows, view_of

SHIFT, MEAN, TOP, NOTES = (tl.constexpr(number) for number in range(4))
# Up to here the rounding of a saved log-sum-exp is far below that of 16-bit weights.
MODEST = tl.constexpr(512.0)


@triton.jit
def split_scale(scale: tl.tensor) -> tl.tuple:
    """Its sign, and its steepness, which is positive."""
    scale = tl.cast(scale, tl.float32)
    sign = (scale > 0).to(tl.float32) - (scale < 0).to(tl.float32)
    return sign, tl.where(scale == 0, 1.0, tl.abs(scale) * LOG2_E)


@triton.jit
def weigh_carefully(scores: tl.tensor, top: tl.tensor, shift: tl.tensor, scale: tl.tensor) -> tl.tensor:
    sign, steepness = split_scale(scale)
    exponent = (scores * sign - top) * steepness - shift
    return tl.exp2(tl.where(exponent > 0, 0.0, exponent))


@triton.jit
def _keys_of(row: tl.tuple, step: tl.tensor, BLOCK_KV: tl.constexpr, TILE_K: tl.constexpr) -> tl.tuple:
    """A step's first key, and which of its keys are real. A bad entry starts past the end."""
    STEPS: tl.constexpr = (BLOCK_KV + TILE_K - 1) // TILE_K
    entry, kv_len = tl.load(row[0] + tl.cast(step // STEPS, tl.int64) * row[1]), row[2]
    valid, offset = (entry >= 0) & (entry < tl.cdiv(kv_len, BLOCK_KV)), step % STEPS * TILE_K
    start = tl.where(valid, entry.to(tl.int32) * BLOCK_KV + offset, kv_len)
    real = tl.arange(0, TILE_K) < kv_len - start
    if BLOCK_KV % TILE_K != 0:
        real &= tl.arange(0, TILE_K) < BLOCK_KV - offset
    return start, real


@triton.jit
def _normalise(
    q: tl.tensor,
    upstream: tl.tensor,
    views: tl.tuple,
    row: tl.tuple,
    count: tl.tensor,
    scale: tl.tensor,
    BLOCK_KV: tl.constexpr,
    DIM: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tuple:
    """The notes, from scores that round as they will in the gradients rather than as they did in the forward pass."""
    sign, steepness = split_scale(scale)
    top = tl.full([q.shape[0]], -3e38, tl.float32)
    total, mean = tl.zeros_like(top), tl.zeros_like(top)
    for step in tl.range(count * ((BLOCK_KV + TILE_K - 1) // TILE_K), num_stages=1):
        start, real = _keys_of(row, step, BLOCK_KV, TILE_K)
        k = load_rows(views[0], start + tl.arange(0, TILE_K), real, DIM, q.shape[1])
        scores = tl.where(real[None, :], dot(q, k.T, None) * sign, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2((scores - new_top[:, None]) * steepness), tl.exp2((top - new_top) * steepness)
        v = load_rows(views[1], start + tl.arange(0, TILE_K), real, DIM, q.shape[1])
        top, total = new_top, total * kept + tl.sum(weights, 1)
        mean = mean * kept + tl.sum(weights * dot(upstream, v.T, None), 1)
    return tl.log2(total), mean / total, top


@triton.jit
def _sum_carefully(
    q: tl.tensor,
    upstream: tl.tensor,
    notes: tl.tuple,
    initial: tl.tensor,
    views: tl.tuple,
    row: tl.tuple,
    count: tl.tensor,
    scale: tl.tensor,
    BLOCK_KV: tl.constexpr,
    DIM: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    shift, mean, top = notes
    total = tl.zeros(q.shape, tl.float32) + initial[:, None]
    for step in tl.range(count * ((BLOCK_KV + TILE_K - 1) // TILE_K), num_stages=1):
        start, real = _keys_of(row, step, BLOCK_KV, TILE_K)
        k = load_rows(views[0], start + tl.arange(0, TILE_K), real, DIM, q.shape[1])
        weights = weigh_carefully(dot(q, k.T, None), top[:, None], shift[:, None], scale)
        v = load_rows(views[1], start + tl.arange(0, TILE_K), real, DIM, q.shape[1])
        of_scores = tl.where(real[None, :], weights * (dot(upstream, v.T, None) - mean[:, None]), 0.0)
        total = dot(of_scores.to(k.dtype), k, total)
    return total


@triton.jit
def _sum_fast(
    q: tl.tensor,
    upstream: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    views: tl.tuple,
    maps: tl.tuple,
    row: tl.tuple,
    count: tl.tensor,
    scale: tl.tensor,
    BLOCK_KV: tl.constexpr,
    DIM: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Masks no score: a key that is not real reads as zeros, and so adds nothing."""
    TILE_D: tl.constexpr = q.shape[1]
    total, to_log2 = tl.zeros(q.shape, tl.float32), scale * LOG2_E
    for step in range(count * ((BLOCK_KV + TILE_K - 1) // TILE_K)):
        start, real = _keys_of(row, step, BLOCK_KV, TILE_K)
        if len(maps) == 0:
            k = load_rows(views[0], start + tl.arange(0, TILE_K), real, DIM, TILE_D)
            v = load_rows(views[1], start + tl.arange(0, TILE_K), real, DIM, TILE_D)
        else:
            k = maps[0].load([maps[2], maps[3], start, 0]).reshape(TILE_K, TILE_D)
            v = maps[1].load([maps[2], maps[3], start, 0]).reshape(TILE_K, TILE_D)
        scores, of_weights = dot(q, k.T, None), dot(upstream, v.T, None)
        of_scores = tl.exp2(scores * to_log2 - shift[:, None]) * (of_weights - mean[:, None])
        total = dot(of_scores.to(k.dtype), k, total)
    return total


@triton.jit
def _write_notes(target: tl.tensor, present: tl.tensor, notes: tl.tuple, SPAN: tl.constexpr) -> None:
    """A query that is not real reads as zeros, and with notes of zero it adds nothing."""
    for number in tl.static_range(NOTES):
        tl.store(target + number * SPAN, tl.where(present, notes[number], 0.0))


@triton.jit(do_not_specialize=["heads", "group", "q_len", "kv_len", "width", "has_means"])
def sum_query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad_out: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    strides: tl.tuple,  # of each of the above; the last four are coded
    order: tl.tensor,
    notes: tl.tensor,  # [rows of the tables, NOTES, SPAN]
    needs_care: tl.tensor,  # [rows of the tables, tiles]
    key_map: tl.tensor,  # both None where the copy engine cannot be used
    value_map: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    width: tl.int32,
    has_means: tl.int32,
    scale: tl.float32,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    SPAN: tl.constexpr,  # BLOCK_Q rounded up to whole tiles
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    TILES: tl.constexpr = SPAN // TILE_Q
    table_row, tile, q_blocks = (
        tl.load(order + tl.program_id(0) // TILES),
        tl.program_id(0) % TILES,
        tl.cdiv(q_len, BLOCK_Q),
    )
    sample, head, q_block = table_row // q_blocks // heads, table_row // q_blocks % heads, table_row % q_blocks
    offsets, size = tile * TILE_Q + tl.arange(0, TILE_Q), tl.minimum(q_len - q_block * BLOCK_Q, BLOCK_Q)
    tokens, present = q_block * BLOCK_Q + offsets, offsets < size
    views = (view_of(key, strides[1], sample, head // group), view_of(value, strides[2], sample, head // group))
    row = (coded_row_of(indices, strides[8], sample, head, q_block), strides[8][3], kv_len)
    count = tl.load(coded_head_of(counts, strides[9], sample, head) + q_block.to(tl.int64) * strides[9][2])
    count = tl.where(tile * TILE_Q < size, tl.minimum(tl.maximum(count, 0), width).to(tl.int32), 0)

    q = load_rows(view_of(query, strides[0], sample, head), tokens, present, DIM, TILE_D)
    upstream = load_rows(view_of(grad_out, strides[3], sample, head), tokens, present, DIM, TILE_D)
    result = load_rows(view_of(out, strides[4], sample, head), tokens, present, DIM, TILE_D)
    saved = tl.load(
        coded_head_of(lse, strides[6], sample, head) + tokens.to(tl.int64) * strides[6][2], present, other=0.0
    )
    of_lse = coded_head_of(grad_lse, strides[7], sample, head) + tokens.to(tl.int64) * strides[7][2]
    shift = saved * LOG2_E
    mean = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1) - tl.load(of_lse, present, other=0.0)
    target = notes + table_row.to(tl.int64) * (NOTES * SPAN) + offsets

    if q.dtype == tl.float32:  # its tolerance leaves no room for the rounding of the log-sum-exp
        careful: tl.constexpr = True
    else:
        # A key of zeros adds nothing only while its score's gradient is finite.
        MOST: tl.constexpr = 6e4 if q.dtype == tl.float16 else 3e38
        is_safe = (tl.abs(saved) <= MODEST) & (tl.abs(mean) * tl.exp2(-shift) <= MOST)
        careful = tl.min(is_safe.to(tl.int32)) == 0
    tl.store(needs_care + table_row.to(tl.int64) * TILES + tile, careful)
    if careful:
        SMALL: tl.constexpr = TILE_K if q.dtype == tl.float32 else 16
        own_shift, own_mean, top = _normalise(q, upstream, views, row, count, scale, BLOCK_KV, DIM, SMALL)
        # What the saved log-sum-exp has beyond these keys belongs to the means, unless rounding explains it.
        excess = shift - (top * split_scale(scale)[1] + own_shift)
        alone = (has_means == 0) | (excess <= tl.where(tl.abs(saved) > MODEST, tl.abs(shift) * 2.0**-21, 0.0))
        own_mean -= tl.load(of_lse, present, other=0.0)
        spoiled = tl.where(saved == saved, 0.0, saved)  # the forward pass left NaN in a row with a bad entry
        found = (own_shift + tl.where(alone, spoiled, excess), tl.where(alone, own_mean, mean), top)
        _write_notes(target, present, found, SPAN)
        total = _sum_carefully(q, upstream, found, spoiled, views, row, count, scale, BLOCK_KV, DIM, SMALL)
    else:
        _write_notes(target, present, (shift, mean, tl.zeros_like(mean)), SPAN)
        maps = () if key_map is None else (key_map, value_map, sample, head // group)
        total = _sum_fast(q, upstream, shift, mean, views, maps, row, count, scale, BLOCK_KV, DIM, TILE_K)
    store_rows(view_of(grad, strides[5], sample, head), tokens, present, total * scale, DIM)

"""Block-sparse flash attention: one program per tile of queries."""

import triton
import triton.language as tl

from .rounding import FP8_MOST, magnitude_bits, scale_for, to_int8
from .tiles import LOG2_E, coded_head_of, coded_row_of, dot, head_of, load_rows

_LIFT = tl.constexpr(8.0)  # a tile's largest weight is 2 to this power, near the top of FP8's range


@triton.jit
def _store_results(
    out: tl.tuple,
    lse: tl.tuple,
    tokens: tl.tensor,
    present: tl.tensor,
    mixed: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    DIM: tl.constexpr,
    value_scales: tl.tensor = None,
) -> None:
    channels, rows = tl.arange(0, mixed.shape[1])[None, :], tokens.to(tl.int64)
    mixed *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    if value_scales is not None:
        # Weights that were rounded up could carry the result past the largest value, and so out of float16's range.
        mixed = tl.where(mixed > FP8_MOST, FP8_MOST, tl.where(mixed < -FP8_MOST, -FP8_MOST, mixed))
        mixed *= tl.load(value_scales + channels)
    tl.store(out[0] + rows[:, None] * out[1] + channels, mixed, present[:, None] & (channels < DIM))
    tl.store(lse[0] + rows * lse[1], top + tl.log(total), present)


@triton.jit
def _survey(row: tl.tuple, count: tl.tensor, kv_len: tl.tensor, BLOCK_KV: tl.constexpr) -> tl.tuple:
    """How many of a row's entries are out of range, and how many of its keys lie past the sample's end."""
    bad, missing = 0, 0.0
    for start in range(0, count, 256):
        entries = start + tl.arange(0, 256)
        blocks = tl.load(row[0] + entries.to(tl.int64) * row[1], entries < count, other=0)
        bad += tl.sum(((blocks < 0) | (blocks >= tl.cdiv(kv_len, BLOCK_KV))).to(tl.int32))
        short = tl.sum(((entries < count) & (blocks == kv_len // BLOCK_KV)).to(tl.float32))
        missing += short * (BLOCK_KV - kv_len % BLOCK_KV)
    return bad, missing


@triton.jit
def _step(
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    q: tl.tensor,
    views: tl.tuple,
    maps: tl.tuple,
    row: tl.tuple,
    step: tl.tensor,
    kv_len: tl.tensor,
    to_log2: tl.tensor,
    BLOCK_KV: tl.constexpr,
    DIM: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tuple:
    STEPS: tl.constexpr = BLOCK_KV // TILE_K
    TILE_D: tl.constexpr = q.shape[1]
    start = tl.load(row[0] + tl.cast(step // STEPS, tl.int64) * row[1]).to(tl.int32) * BLOCK_KV + step % STEPS * TILE_K
    keys = start + tl.arange(0, TILE_K)
    if len(maps) == 0:
        k = load_rows(views[1], keys, keys < kv_len, DIM, TILE_D)
    else:
        k = maps[0].load([maps[2], maps[3], start, 0]).reshape(TILE_K, TILE_D)
    scores = dot(q, k.T, None)
    new_top = tl.maximum(top, tl.max(scores, 1) * to_log2)
    weights, kept = tl.exp2(scores * to_log2 - new_top[:, None]), tl.exp2(top - new_top)
    total = total * kept + tl.sum(weights, 1)
    if len(maps) == 0:
        v = load_rows(views[2], keys, keys < kv_len, DIM, TILE_D)
    else:
        v = maps[1].load([maps[2], maps[3], start, 0]).reshape(TILE_K, TILE_D)
    return new_top, total, dot(weights.to(v.dtype), v, mixed * kept[:, None])


@triton.jit
def _attend_fast(
    views: tl.tuple,
    maps: tl.tuple,
    row: tl.tuple,
    count: tl.tensor,
    missing: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    kv_len: tl.tensor,
    scale: tl.tensor,
    BLOCK_KV: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> tl.tensor:
    """Masks nothing, and scales and shifts the scores in one operation. Returns whether that was accurate."""
    q = load_rows(views[0], first + tl.arange(0, TILE_Q), first + tl.arange(0, TILE_Q) < stop, DIM, TILE_D)
    to_log2 = scale * LOG2_E
    top, total = tl.full([TILE_Q], -3e38, tl.float32), tl.zeros([TILE_Q], tl.float32)
    mixed = tl.zeros([TILE_Q, TILE_D], tl.float32)
    steps = count * (BLOCK_KV // TILE_K)
    if len(maps) == 0:
        for step in range(steps):
            top, total, mixed = _step(
                top, total, mixed, q, views, maps, row, step, kv_len, to_log2, BLOCK_KV, DIM, TILE_K
            )
    else:
        # Hoisting the products' descriptors out of the loop would spill registers. Triton 3.4 lacks this keyword.
        for step in tl.range(steps, disable_licm=True):
            top, total, mixed = _step(
                top, total, mixed, q, views, maps, row, step, kv_len, to_log2, BLOCK_KV, DIM, TILE_K
            )

    # Keys past the end were zeros with a value of zero, so only their weight has to come off the total.
    excess = tl.where(missing > 0, missing * tl.exp2(-top), 0.0)
    # The queries' tokens again, disguised so that the compiler does not keep them in registers through the loop.
    tokens = tl.minimum(first - TILE_Q, 2**31 - 2) + tl.arange(TILE_Q, 2 * TILE_Q)
    _store_results(views[3], views[4], tokens, tokens < stop, mixed, total - excess, top / LOG2_E, DIM)
    # That subtraction must not cancel, and for huge scores the rounding of `top` could overflow the weights.
    return tl.min(((excess <= 0.5 * total) & (tl.abs(top) <= 65536) | (tokens >= stop)).to(tl.int32)) == 1


@triton.jit
def _weigh_for_fp8(scores: tl.tensor, to_log2: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The new `top`, the weights, and the factor for the sums so far. `to_log2` is by row, and `top` includes it.

    `top` follows each tile's own largest score, so every tile has all of FP8's range, in whatever order they come.
    It stays within 2**40 of the total, so that the sums cannot overflow.
    """
    largest, least = tl.max(scores, 1), top + (tl.log2(tl.maximum(total, 1.0)) - 40)
    new_top, lift = tl.maximum(largest * to_log2, least), tl.minimum(largest * to_log2 - least, 0.0) + _LIFT
    below = scores - tl.maximum(largest, -3e38)[:, None]  # a tile may lie wholly past the end
    return new_top, tl.exp2(below * to_log2[:, None] + lift[:, None]), tl.exp2(top - new_top)


@triton.jit
def _attend_carefully(
    views: tl.tuple,
    scales: tl.tuple,
    row: tl.tuple,
    count: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    kv_len: tl.tensor,
    scale: tl.tensor,
    BLOCK_KV: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Takes any block size and scores of any size, and 8-bit keys and values if it is given their `scales`."""
    WIDTH: tl.constexpr = TILE_D if len(scales) > 0 else DIM  # codes are padded
    tokens = first + tl.arange(0, TILE_Q)
    q = load_rows(views[0], tokens, tokens < stop, DIM, TILE_D)
    to_log2 = scale * LOG2_E
    if len(scales) > 0:  # each query is rounded here, by the one program that uses it
        wide, channels = q.to(tl.float32), tl.arange(0, TILE_D)[None, :]
        of_centre = tl.sum(wide * tl.load(scales[2] + channels, channels < DIM, other=0.0), 1) * scale
        # Parked in the log-sum-exp, because it would take a register through the loop.
        tl.store(views[4][0] + tokens.to(tl.int64) * views[4][1], of_centre, tokens < stop)
        q_scale = scale_for(tl.max(magnitude_bits(wide), 1), 127.0)
        q, to_log2 = to_int8(tl.where(scale < 0, -wide, wide), q_scale[:, None]), tl.abs(to_log2) * q_scale
    top, total = tl.full([TILE_Q], -3e38, tl.float32), tl.zeros([TILE_Q], tl.float32)
    mixed = tl.zeros([TILE_Q, TILE_D], tl.float32)
    STEPS: tl.constexpr = (BLOCK_KV + TILE_K - 1) // TILE_K
    for step in tl.range(count * STEPS, num_stages=STAGES):
        entry = tl.load(row[0] + tl.cast(step // STEPS, tl.int64) * row[1])
        offsets = step % STEPS * TILE_K + tl.arange(0, TILE_K)
        keys = entry.to(tl.int32) * BLOCK_KV + offsets
        real = (offsets < BLOCK_KV) & (keys < kv_len)
        scores = tl.where(real[None, :], dot(q, load_rows(views[1], keys, real, WIDTH, TILE_D).T, None), float("-inf"))
        if len(scales) > 0:
            tile = entry.to(tl.int32) * STEPS + step % STEPS
            exists = tile * TILE_K < kv_len
            # The addend keeps a masked score from being multiplied by 0.
            factor = to_log2 * tl.load(scales[0] + tile, exists, other=0.0) + 1e-30
            top, weights, kept = _weigh_for_fp8(scores, factor, top, total)
            total = total * kept + tl.sum(weights, 1)
            v = load_rows(views[2], keys, tl.broadcast_to(exists, [TILE_K]), WIDTH, TILE_D)
            # Tensor cores sum FP8 products in fewer bits than float32 has. The compiler would fold a plain sum in.
            mixed = tl.fma(mixed, tl.broadcast_to(kept[:, None], mixed.shape), dot(weights.to(v.dtype), v, None))
        else:
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, kept = tl.exp2((scores - new_top[:, None]) * to_log2), tl.exp2((top - new_top) * to_log2)
            top, total = new_top, total * kept + tl.sum(weights, 1)
            v = load_rows(views[2], keys, real, DIM, TILE_D)
            mixed = dot(weights.to(v.dtype), v, mixed * kept[:, None])
    if len(scales) > 0:
        if views[2][0].dtype.element_ty != tl.float16:  # disguised as in `_attend_fast`, but Ampere would then spill
            tokens = tl.minimum(first - TILE_Q, 2**31 - 2) + tl.arange(TILE_Q, 2 * TILE_Q)
        tl.debug_barrier()  # threads read what others have parked, and then replace it
        of_centre = tl.load(views[4][0] + tokens.to(tl.int64) * views[4][1], tokens < stop, other=0.0)
        tl.debug_barrier()
        top = (top - _LIFT) / LOG2_E + of_centre
        _store_results(views[3], views[4], tokens, tokens < stop, mixed, total, top, DIM, scales[1])
    else:
        _store_results(views[3], views[4], tokens, tokens < stop, mixed, total, top * scale, DIM)


@triton.jit(do_not_specialize=["heads", "group", "q_len", "kv_len", "width", "block_q", "tiles_per_block", "q_blocks"])
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    order: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    out_strides: tl.tuple,
    index_strides: tl.tuple,  # these three are coded
    count_strides: tl.tuple,
    lse_strides: tl.tuple,
    key_map: tl.tensor,  # both None where the copy engine cannot be used
    value_map: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    width: tl.int32,
    block_q: tl.int32,
    tiles_per_block: tl.int32,
    q_blocks: tl.int32,
    scale: tl.float32,
    key_scales: tl.tensor,  # all three None unless the keys and values are in 8 bits
    value_scales: tl.tensor,
    centre: tl.tensor,
    BLOCK_KV: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    table_row, tile = tl.load(order + tl.program_id(0) // tiles_per_block), tl.program_id(0) % tiles_per_block
    sample, head, q_block = table_row // q_blocks // heads, table_row // q_blocks % heads, table_row % q_blocks
    first = q_block * block_q + tile * TILE_Q
    stop = tl.minimum(q_block * block_q + block_q, q_len)
    views = (
        (head_of(query, query_strides, sample, head), query_strides[2], query_strides[3]),
        (head_of(key, key_strides, sample, head // group), key_strides[2], key_strides[3]),
        (head_of(value, value_strides, sample, head // group), value_strides[2], value_strides[3]),
        (head_of(out, out_strides, sample, head), out_strides[2]),
        (coded_head_of(lse, lse_strides, sample, head), lse_strides[2]),
    )
    row = (coded_row_of(indices, index_strides, sample, head, q_block), index_strides[3])
    count = tl.load(coded_head_of(counts, count_strides, sample, head) + q_block.to(tl.int64) * count_strides[2])
    fits = (count >= 0) & (count <= width)
    count = tl.minimum(tl.maximum(count, 0), width).to(tl.int32)
    bad, missing = _survey(row, count, kv_len, BLOCK_KV)
    if not (fits & (bad == 0)):
        tokens, spoiled = first + tl.arange(0, TILE_Q), tl.full([TILE_Q], float("nan"), tl.float32)
        mixed = tl.zeros([TILE_Q, TILE_D], tl.float32)
        _store_results(views[3], views[4], tokens, tokens < stop, mixed, spoiled, spoiled, DIM)
        return

    if key_scales is not None:
        own = (sample.to(tl.int64) * heads + head) // group
        scales = (key_scales + own * tl.cdiv(kv_len, TILE_K), value_scales + own * TILE_D, centre + own * DIM)
        _attend_carefully(
            views, scales, row, count, first, stop, kv_len, scale, BLOCK_KV, DIM, TILE_Q, TILE_K, TILE_D, None
        )
    elif BLOCK_KV % TILE_K != 0:
        _attend_carefully(views, (), row, count, first, stop, kv_len, scale, BLOCK_KV, DIM, TILE_Q, TILE_K, TILE_D, 2)
    else:
        maps = () if key_map is None else (key_map, value_map, sample, head // group)
        done = _attend_fast(
            views, maps, row, count, missing, first, stop, kv_len, scale, BLOCK_KV, DIM, TILE_Q, TILE_K, TILE_D
        )
        if not done:
            # Small tiles: running out of registers here would make the compiler serialise the fast loop too.
            tl.debug_barrier()
            PART: tl.constexpr = TILE_Q if TILE_Q < 64 else 64
            for part in range(first, tl.minimum(first + TILE_Q, stop), PART):
                _attend_carefully(views, (), row, count, part, stop, kv_len, scale, BLOCK_KV, DIM, PART, 16, TILE_D, 1)

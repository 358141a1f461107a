"""The keys' and values' gradients: one program per tile of keys, which walks its column of the tables.

All products are transposed, with one key per row, so a key that is not real touches no other.
"""

import triton
import triton.language as tl

from .query_gradient import MEAN, NOTES, SHIFT, TOP, weigh_carefully
from .tiles import LOG2_E, dot, load_rows, store_rows, view_of


@triton.jit
def _add_tile(
    of_keys: tl.tensor,
    of_values: tl.tensor,
    operands: tl.tuple,
    maps: tl.tuple,
    entries: tl.tensor,
    step: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    SPAN: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Masks no score: a query that is not real reads as zeros, and so adds nothing."""
    k, v, query, grad_out, strides, notes, sample, kv_head, q_blocks, q_len, scale = operands
    TILE_D: tl.constexpr = k.shape[1]
    STEPS: tl.constexpr = (BLOCK_Q + TILE_Q - 1) // TILE_Q
    entry, offset = tl.load(entries + step // STEPS), step % STEPS * TILE_Q
    q_block, member, numbers = entry // GROUP, entry % GROUP, tl.arange(0, TILE_Q)
    head, start = kv_head * GROUP + member, q_block * BLOCK_Q + offset
    if len(maps) == 0:
        real = numbers < q_len - start
        if BLOCK_Q % TILE_Q != 0:
            real &= numbers < BLOCK_Q - offset
        q = load_rows(view_of(query, strides[0], sample, head), start + numbers, real, DIM, TILE_D)
        upstream = load_rows(view_of(grad_out, strides[3], sample, head), start + numbers, real, DIM, TILE_D)
    else:
        q = maps[0].load([sample, head, start, 0]).reshape(TILE_Q, TILE_D)
        upstream = maps[1].load([sample, head, start, 0]).reshape(TILE_Q, TILE_D)
    noted = notes + (member * q_blocks + q_block).to(tl.int64) * (NOTES * SPAN) + offset + numbers
    scores, shift = dot(k, q.T, None), tl.load(noted + SHIFT * SPAN)[None, :]
    if CAREFUL:
        weights = weigh_carefully(scores, tl.load(noted + TOP * SPAN)[None, :], shift, scale)
    else:
        weights = tl.exp2(scores * (scale * LOG2_E) - shift)
    of_values = dot(weights.to(v.dtype), upstream, of_values)
    of_scores = weights * (dot(v, upstream.T, None) - tl.load(noted + MEAN * SPAN)[None, :])
    of_keys = dot(of_scores.to(k.dtype), q, of_keys)
    return of_keys, of_values


@triton.jit(do_not_specialize=["kv_heads", "q_len", "kv_len", "most_entries"])
def sum_key_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad_out: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    strides: tl.tuple,  # of each of the above
    order: tl.tensor,
    notes: tl.tensor,
    entries: tl.tensor,  # these two are the Columns
    starts: tl.tensor,
    query_map: tl.tensor,  # both None where the copy engine cannot be used
    upstream_map: tl.tensor,
    kv_heads: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    most_entries: tl.int32,
    scale: tl.float32,
    GROUP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    SPAN: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (BLOCK_KV + TILE_K - 1) // TILE_K
    column, tile = tl.load(order + tl.program_id(0) // TILES), tl.program_id(0) % TILES
    q_blocks, kv_blocks = tl.cdiv(q_len, BLOCK_Q), tl.cdiv(kv_len, BLOCK_KV)
    table, kv_block = column // kv_blocks, column % kv_blocks
    sample, kv_head = table // kv_heads, table % kv_heads
    offsets, size = tile * TILE_K + tl.arange(0, TILE_K), tl.minimum(kv_len - kv_block * BLOCK_KV, BLOCK_KV)
    if tile * TILE_K >= size:
        return
    tokens, present = kv_block * BLOCK_KV + offsets, offsets < size
    k = load_rows(view_of(key, strides[1], sample, kv_head), tokens, present, DIM, TILE_D)
    v = load_rows(view_of(value, strides[2], sample, kv_head), tokens, present, DIM, TILE_D)

    starts += table.to(tl.int64) * (2 * kv_blocks + 1) + 2 * kv_block
    first, middle, stop = tl.load(starts), tl.load(starts + 1), tl.load(starts + 2)
    entries += table.to(tl.int64) * most_entries
    notes += table.to(tl.int64) * q_blocks * GROUP * (NOTES * SPAN)
    operands = (k, v, query, grad_out, strides, notes, sample, kv_head, q_blocks, q_len, scale)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    steps = (middle - first) * ((BLOCK_Q + TILE_Q - 1) // TILE_Q)
    if query_map is not None:
        maps = (query_map, upstream_map)
        # Hoisting the products' descriptors out of the loop would spill registers. Triton 3.4 lacks this keyword.
        for step in tl.range(steps, disable_licm=True):
            dk, dv = _add_tile(dk, dv, operands, maps, entries + first, step, GROUP, BLOCK_Q, SPAN, DIM, TILE_Q, False)
    elif k.dtype != tl.float32:  # in which every query needs care
        for step in range(steps):
            dk, dv = _add_tile(dk, dv, operands, (), entries + first, step, GROUP, BLOCK_Q, SPAN, DIM, TILE_Q, False)
    SMALL: tl.constexpr = TILE_Q if k.dtype == tl.float32 else 16
    for step in tl.range((stop - middle) * ((BLOCK_Q + SMALL - 1) // SMALL), num_stages=1):
        dk, dv = _add_tile(dk, dv, operands, (), entries + middle, step, GROUP, BLOCK_Q, SPAN, DIM, SMALL, True)
    store_rows(view_of(grad_key, strides[4], sample, kv_head), tokens, present, dk * scale, DIM)
    store_rows(view_of(grad_value, strides[5], sample, kv_head), tokens, present, dv, DIM)

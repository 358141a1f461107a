"""Block-sparse flash attention: one program per tile of queries."""

import triton
import triton.language as tl

# Triton's interpreter cannot multiply bfloat16.
_WIDEN = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _WIDEN or a.dtype == tl.float32:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _load_rows(
    base: tl.tensor, strides: tl.tuple, tokens: tl.tensor, present: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, TILE_D)
    pointers = base + tokens.to(tl.int64)[:, None] * strides[2] + channels.to(tl.int64)[None, :] * strides[3]
    return tl.load(pointers, present[:, None] & (channels < DIM)[None, :], other=0.0)


@triton.jit
def _leading_whole_blocks(row: tl.tensor, stride: tl.tensor, count: tl.tensor, whole_blocks: tl.tensor) -> tl.tensor:
    """How many entries come before the first that is out of range or names a short block."""
    leading = count
    for start in range(0, count, 256):
        entries = start + tl.arange(0, 256)
        blocks = tl.load(row + entries.to(tl.int64) * stride, entries < count, other=0)
        leading = tl.minimum(leading, tl.min(tl.where((blocks >= 0) & (blocks < whole_blocks), count, entries)))
    return leading


@triton.jit(do_not_specialize=["heads", "group", "q_len", "kv_len", "width", "block_q", "tiles_per_block", "q_tiles"])
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    index_strides: tl.tuple,
    count_strides: tl.tuple,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    key_map: tl.tensor_descriptor,  # both None where the copy engine cannot be used
    value_map: tl.tensor_descriptor,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    width: tl.int32,
    block_q: tl.int32,
    tiles_per_block: tl.int32,
    q_tiles: tl.int32,
    scale: tl.float32,
    BLOCK_KV: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    # Heads are the slow axis, which keeps one head's keys and values in L2.
    tile, head_of_run = tl.program_id(0) % q_tiles, tl.program_id(0) // q_tiles
    sample, head = (head_of_run // heads).to(tl.int64), (head_of_run % heads).to(tl.int64)
    kv_head, q_block = head // group, tile // tiles_per_block
    in_block = tile % tiles_per_block * TILE_Q + tl.arange(0, TILE_Q)
    tokens = q_block * block_q + in_block
    present = (in_block < block_q) & (tokens < q_len)
    query += sample * query_strides[0] + head * query_strides[1]
    key += sample * key_strides[0] + kv_head * key_strides[1]
    value += sample * value_strides[0] + kv_head * value_strides[1]
    row = indices + sample * index_strides[0] + head * index_strides[1] + q_block.to(tl.int64) * index_strides[2]
    count = tl.load(
        counts + sample * count_strides[0] + head * count_strides[1] + q_block.to(tl.int64) * count_strides[2]
    )
    count = tl.minimum(tl.maximum(count, 0), width).to(tl.int32)

    q = _load_rows(query, query_strides, tokens, present, DIM, TILE_D)
    to_log2 = scale * 1.4426950408889634
    top = tl.full([TILE_Q], -3e38, tl.float32)
    total = tl.zeros([TILE_Q], tl.float32)
    mixed = tl.zeros([TILE_Q, TILE_D], tl.float32)
    no_scores = tl.zeros([TILE_Q, TILE_K], tl.float32)
    STEPS: tl.constexpr = (BLOCK_KV + TILE_K - 1) // TILE_K

    # The fast loop masks nothing, and scales and shifts the scores in one fused operation.
    done = 0
    if BLOCK_KV % TILE_K == 0:
        done = _leading_whole_blocks(row, index_strides[3], count, kv_len // BLOCK_KV)
        for step in range(done * STEPS):
            block = tl.load(row + tl.cast(step // STEPS, tl.int64) * index_strides[3]).to(tl.int32)
            first = block * BLOCK_KV + step % STEPS * TILE_K
            if key_map is None:
                keys, everywhere = first + tl.arange(0, TILE_K), tl.full([TILE_K], True, tl.int1)
                k = _load_rows(key, key_strides, keys, everywhere, DIM, TILE_D)
            else:
                corner = [sample.to(tl.int32), kv_head.to(tl.int32), first, 0]
                k = key_map.load(corner).reshape(TILE_K, TILE_D)
            scores = _dot(q, k.T, no_scores)
            new_top = tl.maximum(top, tl.max(scores, 1) * to_log2)
            weights, kept = tl.exp2(scores * to_log2 - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * kept + tl.sum(weights, 1)
            if key_map is None:
                v = _load_rows(value, value_strides, keys, everywhere, DIM, TILE_D)
            else:
                v = value_map.load(corner).reshape(TILE_K, TILE_D)
            mixed = _dot(weights.to(v.dtype), v, mixed * kept[:, None])
        # For huge scores the rounding of `top` could overflow the weights, so the careful loop starts again.
        if tl.max(tl.abs(top)) > 65536:
            done = 0
            top, total, mixed = tl.full([TILE_Q], -3e38, tl.float32), tl.zeros_like(total), tl.zeros_like(mixed)
        else:
            top /= to_log2

    # The careful loop takes short blocks and bad entries. Here `top` is an unscaled score.
    for step in tl.range(done * STEPS, count * STEPS, num_stages=1 if BLOCK_KV % TILE_K == 0 else 2):
        entry = tl.load(row + tl.cast(step // STEPS, tl.int64) * index_strides[3])
        valid = (entry >= 0) & (entry < tl.cdiv(kv_len, BLOCK_KV))
        offsets = step % STEPS * TILE_K + tl.arange(0, TILE_K)
        positions = tl.where(valid, entry, 0).to(tl.int32) * BLOCK_KV + offsets
        real = valid & (offsets < BLOCK_KV) & (positions < kv_len)
        scores = _dot(q, _load_rows(key, key_strides, positions, real, DIM, TILE_D).T, no_scores)
        scores = tl.where(real[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2((scores - new_top[:, None]) * to_log2), tl.exp2((top - new_top) * to_log2)
        top, total = new_top, total * kept + tl.sum(weights, 1)
        v = _load_rows(value, value_strides, positions, real, DIM, TILE_D)
        mixed = _dot(weights.to(v.dtype), v, mixed * kept[:, None])

    channels, wide_tokens = tl.arange(0, TILE_D), tokens.to(tl.int64)
    mixed *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    out += sample * out_strides[0] + head * out_strides[1] + wide_tokens[:, None] * out_strides[2] + channels[None, :]
    tl.store(out, mixed.to(out.dtype.element_ty), present[:, None] & (channels < DIM)[None, :])
    lse += sample * lse_strides[0] + head * lse_strides[1] + wide_tokens * lse_strides[2]
    tl.store(lse, top * scale + tl.log(total), present)

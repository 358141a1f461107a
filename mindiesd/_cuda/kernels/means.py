"""The forward steps of mindiesd._attention.means, and `merge_and_undo`, each in one launch."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._attention.reorder import empty_reordered
from .launch import coded_strides, fitting, fitting_block, launch
from .tiles import (
    LOG2_E,
    coded_head_of,
    coded_row_of,
    dot,
    head_of,
    is_finite,
    load_rows,
    origins_of,
    store_rows,
    view_of,
)
from .tilings import MEANS, choose_tiling


@triton.jit(do_not_specialize=["heads", "tokens", "blocks", "groups"])
def _pool(
    key: tl.tensor,
    value: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    spread: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    heads: tl.int32,
    tokens: tl.int32,
    blocks: tl.int32,
    groups: tl.int32,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    block, head, sample = program % blocks, program // blocks % heads, program // blocks // heads
    keys = (head_of(key, key_strides, sample, head), key_strides[2], key_strides[3])
    values = (head_of(value, value_strides, sample, head), value_strides[2], value_strides[3])
    size, channels = tl.minimum(BLOCK, tokens - block * BLOCK).to(tl.int32), tl.arange(0, TILE_D)
    first_group = (sample * heads + head) * groups + block * ((BLOCK + GROUP - 1) // GROUP)
    squares = tl.zeros([GROUP, TILE_D], tl.float32)
    for start in range(0, size, GROUP):
        rows, count = start + tl.arange(0, GROUP), tl.minimum(size - start, GROUP)
        k = load_rows(keys, block * BLOCK + rows, rows < size, DIM, TILE_D).to(tl.float32)
        v = load_rows(values, block * BLOCK + rows, rows < size, DIM, TILE_D).to(tl.float32)
        mean, target = tl.sum(k, 0) / count, (first_group + start // GROUP) * DIM + channels
        tl.store(key_means + target, mean, channels < DIM)
        tl.store(value_means + target, tl.sum(v, 0) / count, channels < DIM)
        distances = tl.where((rows < size)[:, None], k - mean[None, :], 0.0)
        squares += distances * distances
    tl.store(spread + program, tl.sum(squares) / size)


def pool_groups(key: Tensor, value: Tensor, block: int, group: int, pools: tuple[Tensor, Tensor, Tensor]) -> None:
    _, heads, tokens, size = key.shape
    launch(
        _pool,
        pools[2].numel(),
        *(key, value, *pools, key.stride(), value.stride(), heads, tokens, pools[2].shape[2], pools[0].shape[2]),
        BLOCK=block,
        GROUP=group,
        DIM=size,
        TILE_D=triton.next_power_of_2(size),
        num_warps=8,
    )


@triton.jit
def _within_range(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float16:
        x = x.to(tl.float32)
        x = tl.where(is_finite(x), tl.clamp(x, -65504.0, 65504.0), x)
    return x


@triton.jit(do_not_specialize=["heads", "heads_per_key", "tokens", "groups", "q_blocks"])
def _attend(
    query: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    kept: tl.tensor,
    biases: tl.tensor,
    slope: tl.tensor,  # contiguous, or None
    out: tl.tensor,
    sparse_lse: tl.tensor,
    target: tl.tensor,  # with these two the result goes back to its tokens' places, and with None it replaces `out`
    source: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    out_strides: tl.tuple,
    target_strides: tl.tuple,
    source_strides: tl.tuple,  # these four are coded
    kept_strides: tl.tuple,
    bias_strides: tl.tuple,
    lse_strides: tl.tuple,
    heads: tl.int32,
    heads_per_key: tl.int32,
    tokens: tl.int32,
    groups: tl.int32,
    q_blocks: tl.int32,
    scale: tl.float32,
    BLOCK: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (BLOCK + TILE_Q - 1) // TILE_Q
    row, offsets = tl.program_id(0) // TILES, tl.program_id(0) % TILES * TILE_Q + tl.arange(0, TILE_Q)
    sample, head, q_block = row // q_blocks // heads, row // q_blocks % heads, row % q_blocks
    rows = q_block * BLOCK + offsets
    present = (offsets < BLOCK) & (rows < tokens)
    queries = (head_of(query, query_strides, sample, head), query_strides[2], query_strides[3])
    keys = (head_of(key_means, key_strides, sample, head // heads_per_key), key_strides[2], key_strides[3])
    values = (head_of(value_means, value_strides, sample, head // heads_per_key), value_strides[2], value_strides[3])
    earlier = (head_of(out, out_strides, sample, head), out_strides[2], out_strides[3])
    bias_row = coded_head_of(biases, bias_strides, sample, head // heads_per_key)
    kept_row = coded_row_of(kept, kept_strides, sample, head, q_block)

    # The softmax goes on from the sparse result, which enters as one key of weight 1.
    q = load_rows(queries, rows, present, DIM, TILE_D)
    mixed, total = load_rows(earlier, rows, present, DIM, TILE_D).to(tl.float32), tl.full([TILE_Q], 1.0, tl.float32)
    lse = coded_head_of(sparse_lse, lse_strides, sample, head) + rows.to(tl.int64) * lse_strides[2]
    exact = tl.load(lse, present, other=0.0) * LOG2_E
    top = exact
    for start in range(0, groups, TILE_K):
        members = start + tl.arange(0, TILE_K)
        blocks, real = members // PER_BLOCK, members < groups
        is_exact = tl.load(kept_row + blocks.to(tl.int64) * kept_strides[3], real, other=1) != 0
        bias = tl.load(bias_row + members.to(tl.int64) * bias_strides[2], real, other=0.0)
        bias = tl.where(is_exact, float("-inf"), bias * LOG2_E)
        scores = dot(q, load_rows(keys, members, real, DIM, TILE_D).T, None) * (scale * LOG2_E) + bias[None, :]
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, remains = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * remains + tl.sum(weights, 1)
        v = load_rows(values, members, real, DIM, TILE_D)
        mixed = dot(weights.to(v.dtype), v, mixed * remains[:, None])

    mixed *= (1 / total)[:, None]
    if slope is not None:
        share = 1 - tl.exp2(exact - top) / total
        slopes = (slope + ((sample * heads + head) // heads_per_key).to(tl.int64) * DIM * DIM, DIM, 1)
        for first in tl.range(0, DIM, TILE_K, num_stages=1):
            inner = first + tl.arange(0, TILE_K)
            pointers = queries[0] + rows.to(tl.int64)[:, None] * queries[1] + inner.to(tl.int64)[None, :] * queries[2]
            part = tl.load(pointers, present[:, None] & (inner < DIM)[None, :], other=0.0)
            weighted = (part * share[:, None]).to(part.dtype)
            factors = _within_range(load_rows(slopes, inner, inner < DIM, DIM, TILE_D), q.dtype)
            mixed = dot(weighted, factors.to(q.dtype), mixed)
        mixed = _within_range(mixed, q.dtype)  # the slope may overshoot values near the end of the range

    if source is None:
        tl.debug_barrier()  # the results replace what other threads of this program have read
        tl.store(lse, (top + tl.log2(total)) / LOG2_E, present)
        store_rows(earlier, rows, present, mixed, DIM)
    else:
        places = origins_of(source, source_strides, sample, head, rows, present)
        store_rows(view_of(target, target_strides, sample, head), places, present, mixed, DIM)


def merge_means(
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    kept: Tensor,
    key_means: Tensor,
    value_means: Tensor,
    bias: Tensor,
    slope: Tensor | None,
    block: int,
    group: int,
    scale: float,
    undoing: tuple[Tensor, Tensor] | None = None,
) -> None:
    (_, heads, tokens, size), (target, source) = query.shape, undoing or (out, lse)
    block, per_block = fitting_block(block, tokens), fitting_block(triton.cdiv(block, group), key_means.shape[2])
    tiling = choose_tiling(MEANS, query, block, 128)
    launch(
        _attend,
        kept.shape[:3].numel() * triton.cdiv(block, tiling.queries),
        *(query, key_means, value_means, kept, bias, None if slope is None else slope.contiguous(), out, lse),
        *(undoing or (None, None)),
        *(x.stride() for x in (query, key_means, value_means, out, target)),
        *map(coded_strides, (source.expand(lse.shape), kept, bias, lse)),
        *(heads, heads // key_means.shape[1], tokens, key_means.shape[2], kept.shape[2], scale),
        moves=(query, key_means, value_means, kept, bias, out, target, lse, source),
        BLOCK=block,
        PER_BLOCK=per_block,
        DIM=size,
        TILE_D=fitting(size, 256),
        **tiling.options(),
    )


def merge_and_undo(out: Tensor, lse: Tensor, source: Tensor, tokens_first: bool, *arguments: Any) -> Tensor:
    target = empty_reordered(out, tokens_first)
    merge_means(out, lse, *arguments, undoing=(target, source))  # type: ignore[misc]
    return target

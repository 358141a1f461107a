"""mindiesd._attention.means.means_backward in three launches: for the queries, the groups and the slope."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._attention.means import Means
from .launch import fitting, fitting_block, launch
from .query_gradient import MEAN, MODEST, NOTES, SHIFT, TOP
from .tiles import LOG2_E, dot, head_of, load_rows, store_rows, view_of
from .tilings import MEANS_BY_COLUMN, MEANS_BY_ROW, choose_tiling

# The groups are few, so their sums over a head's queries are split among programs, and added afterwards.
_PARTS = tl.constexpr(8)
_SIDE = tl.constexpr(32)  # of the tiles in products with the slope


@triton.jit
def _weigh(scores: tl.tensor, bias: tl.tensor, top: tl.tensor, shift: tl.tensor, scale: tl.tensor) -> tl.tensor:
    exponent = (scores * scale + bias - top) * LOG2_E - shift
    return tl.exp2(tl.where(exponent > 0, 0.0, exponent))


@triton.jit
def _dropped(
    bias: tl.tensor, kept: tl.tensor, members: tl.tensor, real: tl.tensor, PER_BLOCK: tl.constexpr
) -> tl.tensor:
    """The biases of the groups that stand in for their keys, and -inf for the others."""
    return tl.where(tl.load(kept + members // PER_BLOCK, real, other=1) != 0, float("-inf"), bias)


@triton.jit
def _read_groups(
    source: tl.tuple,
    start: tl.tensor,
    PER_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> tl.tuple:
    keys, values, biases, kept, groups = source
    members = start + tl.arange(0, TILE_K)
    real = members < groups
    bias = _dropped(tl.load(biases + members, real, other=0.0), kept, members, real, PER_BLOCK)
    k, v = (
        load_rows((keys, DIM, 1), members, real, DIM, TILE_D),
        load_rows((values, DIM, 1), members, real, DIM, TILE_D),
    )
    return k, v, bias[None, :]


@triton.jit
def _normalise(
    q: tl.tensor, upstream: tl.tensor, source: tl.tuple, scale: tl.tensor, PER_BLOCK: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """The notes of a softmax over the groups alone."""
    top = tl.full([q.shape[0]], -3e38, tl.float32)
    total, mean = tl.zeros_like(top), tl.zeros_like(top)
    for start in tl.range(0, source[4], 16, num_stages=1):
        k, v, bias = _read_groups(source, start, PER_BLOCK, DIM, 16, q.shape[1])
        scores = dot(q, k.T, None) * scale + bias
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, remains = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * remains + tl.sum(weights, 1)
        mean = mean * remains + tl.sum(weights * dot(upstream, v.T, None), 1)
    return tl.log2(total), mean / total, top


@triton.jit
def _through_slope(
    view: tl.tuple, rows: tl.tensor, present: tl.tensor, slope: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([rows.shape[0], TILE_D], tl.float32)
    for first in tl.range(0, DIM, _SIDE, num_stages=1):
        inner = first + tl.arange(0, _SIDE)
        part = tl.load(
            view[0] + rows.to(tl.int64)[:, None] * view[1] + inner[None, :],
            present[:, None] & (inner < DIM)[None, :],
            other=0.0,
        )
        total = dot(part, load_rows((slope, DIM, 1), inner, inner < DIM, DIM, TILE_D), total)
    return total


@triton.jit(do_not_specialize=["heads", "heads_per_key", "tokens", "groups", "k_blocks"])
def _sum_by_query(
    query: tl.tensor,
    grad_out: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,  # of the above, whose channels are contiguous; the others are contiguous throughout
    lse: tl.tensor,
    kept: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    biases: tl.tensor,
    transposed_slope: tl.tensor,  # or None
    grad_lse: tl.tensor,
    grad: tl.tensor,
    notes: tl.tensor,  # [batch, heads, NOTES, tokens], as for the kept blocks
    shares: tl.tensor,  # the groups' weight in all
    heads: tl.int32,
    heads_per_key: tl.int32,
    tokens: tl.int32,
    groups: tl.int32,
    k_blocks: tl.int32,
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
    own, rows = row // tl.cdiv(tokens, BLOCK), row % tl.cdiv(tokens, BLOCK) * BLOCK + offsets
    sample, head, shared = own // heads, own % heads, (own // heads_per_key).to(tl.int64)
    present, first = (offsets < BLOCK) & (rows < tokens), own.to(tl.int64) * tokens
    upstreams = view_of(grad_out, strides[1], sample, head)
    q = load_rows(view_of(query, strides[0], sample, head), rows, present, DIM, TILE_D)
    upstream = load_rows(upstreams, rows, present, DIM, TILE_D)
    result = load_rows(view_of(out, strides[2], sample, head), rows, present, DIM, TILE_D)
    mean = tl.sum(upstream.to(tl.float32) * result, 1)
    if transposed_slope is not None:  # taking its part off the result is the same as adding it to the values
        slope = transposed_slope + shared * DIM * DIM
        mean -= tl.sum(_through_slope(upstreams, rows, present, slope, DIM, TILE_D) * q, 1)

    group, kept = shared * groups, kept + row.to(tl.int64) * k_blocks
    source = (key_means + group * DIM, value_means + group * DIM, biases + group, kept, groups)
    top, shift = tl.load(lse + first + rows, present, other=0.0), tl.zeros([TILE_Q], tl.float32)
    if tl.max(tl.abs(top)) > MODEST:
        # The groups have all the weight if rounding explains what the saved log-sum-exp has beyond them.
        own_shift, own_mean, own_top = _normalise(q, upstream, source, scale, PER_BLOCK, DIM)
        alone = (tl.abs(top) > MODEST) & (top - own_top - own_shift / LOG2_E <= tl.abs(top) * 2.0**-21)
        shift, mean, top = (
            tl.where(alone, own_shift, 0.0),
            tl.where(alone, own_mean, mean),
            tl.where(alone, own_top, top),
        )
    mean -= tl.load(grad_lse + first + rows, present, other=0.0)
    found = (shift, mean, top)
    for number in tl.static_range(NOTES):
        tl.store(notes + (own.to(tl.int64) * NOTES + number) * tokens + rows, found[number], present)

    total, share = tl.zeros([TILE_Q, TILE_D], tl.float32), tl.zeros([TILE_Q], tl.float32)
    tl.assume(groups > 0)  # or ptxas makes every product of this kernel wait for the one before
    for start in range(0, groups, TILE_K):
        k, v, bias = _read_groups(source, start, PER_BLOCK, DIM, TILE_K, TILE_D)
        weights = _weigh(dot(q, k.T, None), bias, top[:, None], shift[:, None], scale)
        share += tl.sum(weights, 1)
        total = dot((weights * (dot(upstream, v.T, None) - mean[:, None])).to(k.dtype), k, total)
    total *= scale
    if transposed_slope is not None:
        tl.store(shares + first + rows, share, present)
        total += share[:, None] * _through_slope(upstreams, rows, present, slope, DIM, TILE_D)
    store_rows((grad + first * DIM, DIM, 1), rows, present, total, DIM)


@triton.jit(do_not_specialize=["heads", "heads_per_key", "tokens", "groups", "k_blocks"])
def _sum_by_group(
    query: tl.tensor,
    grad_out: tl.tensor,
    strides: tl.tuple,
    kept: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    biases: tl.tensor,
    notes: tl.tensor,
    of_keys: tl.tensor,  # these three are [batch, heads, parts, groups, ...]
    of_values: tl.tensor,
    of_biases: tl.tensor,
    heads: tl.int32,
    heads_per_key: tl.int32,
    tokens: tl.int32,
    groups: tl.int32,
    k_blocks: tl.int32,
    scale: tl.float32,
    BLOCK: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (BLOCK + TILE_Q - 1) // TILE_Q
    part, tile = tl.program_id(0) // tl.cdiv(groups, TILE_K), tl.program_id(0) % tl.cdiv(groups, TILE_K)
    own, members, q_blocks = (part // _PARTS).to(tl.int64), tile * TILE_K + tl.arange(0, TILE_K), tl.cdiv(tokens, BLOCK)
    real, first_group = members < groups, own // heads_per_key * groups
    queries = view_of(query, strides[0], own // heads, own % heads)
    upstreams = view_of(grad_out, strides[1], own // heads, own % heads)
    k = load_rows((key_means + first_group * DIM, DIM, 1), members, real, DIM, TILE_D)
    v = load_rows((value_means + first_group * DIM, DIM, 1), members, real, DIM, TILE_D)
    biases = tl.load(biases + first_group + members, real, other=0.0)
    dk, dv, db = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32), tl.zeros([TILE_K], tl.float32)
    for step in range(part % _PARTS, q_blocks * STEPS, _PARTS):
        offsets = step % STEPS * TILE_Q + tl.arange(0, TILE_Q)
        rows = step // STEPS * BLOCK + offsets
        present = (offsets < BLOCK) & (rows < tokens)
        bias = _dropped(biases, kept + (own * q_blocks + step // STEPS) * k_blocks, members, real, PER_BLOCK)
        q, upstream = load_rows(queries, rows, present, DIM, TILE_D), load_rows(upstreams, rows, present, DIM, TILE_D)
        top = tl.load(notes + (own * NOTES + TOP) * tokens + rows, present, other=0.0)
        shift = tl.load(notes + (own * NOTES + SHIFT) * tokens + rows, present, other=0.0)
        weights = _weigh(dot(k, q.T, None), bias[:, None], top[None, :], shift[None, :], scale)
        dv = dot(weights.to(v.dtype), upstream, dv)
        mean = tl.load(notes + (own * NOTES + MEAN) * tokens + rows, present, other=0.0)
        of_scores = weights * (dot(v, upstream.T, None) - mean[None, :])
        dk, db = dot(of_scores.to(k.dtype), q, dk), db + tl.sum(of_scores, 1)
    target = part.to(tl.int64) * groups
    store_rows((of_keys + target * DIM, DIM, 1), members, real, dk * scale, DIM)
    store_rows((of_values + target * DIM, DIM, 1), members, real, dv, DIM)
    tl.store(of_biases + target + members, db, real)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _sum_slope(
    query: tl.tensor,
    grad_out: tl.tensor,
    strides: tl.tuple,
    shares: tl.tensor,
    of_slope: tl.tensor,  # [batch, heads, parts, head size, head size]
    heads: tl.int32,
    tokens: tl.int32,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (DIM + _SIDE - 1) // _SIDE
    part, channels = tl.program_id(0) // TILES, tl.program_id(0) % TILES * _SIDE + tl.arange(0, _SIDE)
    own, total = (part // _PARTS).to(tl.int64), tl.zeros([_SIDE, TILE_D], tl.float32)
    queries = head_of(query, strides[0], own // heads, own % heads) + channels[:, None]
    upstreams = view_of(grad_out, strides[1], own // heads, own % heads)
    for start in range(part % _PARTS * _SIDE, tokens, _PARTS * _SIDE):
        rows = start + tl.arange(0, _SIDE)
        inside = (channels < DIM)[:, None] & (rows < tokens)[None, :]
        q = tl.load(queries + rows.to(tl.int64)[None, :] * strides[0][2], inside, other=0.0)
        weighted = q * tl.load(shares + own * tokens + rows, rows < tokens, other=0.0)[None, :]
        total = dot(weighted.to(q.dtype), load_rows(upstreams, rows, rows < tokens, DIM, TILE_D), total)
    store_rows((of_slope + part.to(tl.int64) * DIM * DIM, DIM, 1), channels, channels < DIM, total, DIM)


def differentiate_means(
    grad_out: Tensor,
    grad_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    kept: Tensor,
    given: Means,
    block: int,
    group: int,
    scale: float,
) -> list[Tensor]:
    (batch, heads, tokens, size), (_, key_heads, groups) = query.shape, given.bias.shape
    rows = tuple(x if x.stride(3) == 1 else x.contiguous() for x in (query, grad_out, out))
    strides, shared = tuple(x.stride() for x in rows), [x.contiguous() for x in (kept, *given[:3])]
    numbers = (heads, heads // key_heads, tokens, groups, kept.shape[3], scale)
    sizes = {"DIM": size, "TILE_D": fitting(size, 256)}
    block, per_block = fitting_block(block, tokens), fitting_block(triton.cdiv(block, group), groups)
    blocking = {"BLOCK": block, "PER_BLOCK": per_block}
    slope = given.slope
    if slope is not None:  # as the forward pass had it
        slope = (slope.clamp(-65504, 65504) if query.dtype == torch.float16 else slope).to(query.dtype).mT.contiguous()

    grad, shares = query.new_empty(query.shape), lse.new_empty(lse.shape)
    notes = lse.new_empty(batch, heads, NOTES.value, tokens)
    tiling = choose_tiling(MEANS_BY_ROW, query, block, 128)
    programs = kept.shape[:3].numel() * triton.cdiv(block, tiling.queries)
    tensors = (*rows, strides, lse.contiguous(), *shared, slope, grad_lse.contiguous(), grad, notes, shares)
    launch(_sum_by_query, programs, *tensors, *numbers, **sizes, **blocking, **tiling.options())

    wanted = [x for x in given if x is not None]
    parts = [lse.new_empty(batch, heads, _PARTS.value, *x.shape[2:]) for x in wanted]
    tiling, programs = choose_tiling(MEANS_BY_COLUMN, query, block, 128), batch * heads * _PARTS.value
    tensors = (*rows[:2], strides, *shared, notes, *parts[:3])
    tiles = triton.cdiv(groups, tiling.keys)
    launch(_sum_by_group, programs * tiles, *tensors, *numbers, **sizes, **blocking, **tiling.options())
    if slope is not None:
        tensors = (*rows[:2], strides, shares, parts[3])
        launch(_sum_slope, programs * triton.cdiv(size, _SIDE.value), *tensors, heads, tokens, **sizes, num_stages=2)
    totals = (part.view(batch, key_heads, -1, *part.shape[3:]).sum(2) for part in parts)
    return [grad, *(total.to(x.dtype) for total, x in zip(totals, wanted, strict=True))]

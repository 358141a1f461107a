"""The order of mindiesd.sparse.clustered.clusters in one launch per level, with one program per head and cut."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...sparse.clustered.clusters import REFINEMENTS, SAMPLE_TOKENS, levels
from .launch import launch
from .tiles import head_of, load_rows

_REFINEMENTS = tl.constexpr(REFINEMENTS)


@triton.jit
def _direction(
    view: tl.tuple,
    tokens: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    SAMPLE: tl.constexpr,
) -> tl.tensor:
    numbers, size = tl.arange(0, SAMPLE), tl.maximum(tl.minimum(count, SAMPLE), 1)
    real = numbers < count
    places = (2 * numbers + 1).to(tl.int64) * count // (2 * size)
    sample = load_rows(view, tl.load(tokens + places, real, other=0), real, DIM, DIM).to(tl.float32)
    sample = tl.where(real[:, None], sample - (tl.sum(sample, 0) / size)[None, :], 0.0)
    farthest = tl.argmax(tl.sum(sample * sample, 1), 0)
    direction = tl.sum(tl.where((numbers == farthest)[:, None], sample, 0.0), 0)
    for _ in range(_REFINEMENTS):
        is_positive = tl.sum(sample * direction[None, :], 1) > 0
        direction = tl.sum(tl.where(is_positive[:, None], sample, 0.0), 0)
    return direction


@triton.jit
def _count_below(ranks: tl.tensor, count: tl.tensor, limit: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    below = tl.zeros([CHUNK], tl.int32)
    for first in range(0, count, CHUNK):
        offsets = first + tl.arange(0, CHUNK)
        own = tl.load(ranks + offsets, offsets < count, other=-1).to(tl.uint32, bitcast=True)
        below += (own < limit).to(tl.int32)
    return tl.sum(below)


@triton.jit(do_not_specialize=["heads", "members", "cuts", "span", "unit", "units", "parts"])
def _halve(
    x: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    ranks: tl.tensor,
    x_strides: tl.tuple,
    heads: tl.int32,
    members: tl.int32,
    cuts: tl.int32,
    span: tl.int32,
    unit: tl.int32,
    units: tl.int32,
    parts: tl.int32,
    DIM: tl.constexpr,
    SAMPLE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    head, part = (tl.program_id(0) // cuts).to(tl.int64), (tl.program_id(0) % cuts * 2).to(tl.int64)
    base, part = part // parts * span, part % parts
    end = tl.minimum(base + span, members)
    start = tl.minimum(base + part * units // parts * unit, end)
    left = (tl.minimum(base + (part + 1) * units // parts * unit, end) - start).to(tl.int32)
    count = (tl.minimum(base + (part + 2) * units // parts * unit, end) - start).to(tl.int32)
    before, after, ranks = (
        before + head * members + start,
        after + head * members + start,
        ranks + head * members + start,
    )
    view = (head_of(x, x_strides, head // heads, head % heads), x_strides[2], x_strides[3])

    direction = _direction(view, before, count, DIM, SAMPLE)
    for first in range(0, count, SAMPLE):
        rows = first + tl.arange(0, SAMPLE)
        tokens = load_rows(view, tl.load(before + rows, rows < count, other=0), rows < count, DIM, DIM)
        places = tl.sum(tokens.to(tl.float32) * direction[None, :], 1)
        # As unsigned integers in the order of the floats. Both zeros, and all that is not finite, count as 0.
        bits = tl.where((places != 0) & (tl.abs(places) < float("inf")), places, 0.0).to(tl.int32, bitcast=True)
        tl.store(ranks + rows, bits ^ (bits >> 31 | -0x80000000), rows < count)
    tl.debug_barrier()

    # The rank of the first token of the right half, one bit at a time.
    threshold = tl.full([], 0, tl.uint32)
    for shift in range(32):
        candidate = threshold | (tl.full([], 0x80000000, tl.uint32) >> tl.cast(shift, tl.uint32))
        threshold = tl.where(_count_below(ranks, count, candidate, CHUNK) <= left, candidate, threshold)
    ties, placed = left - _count_below(ranks, count, threshold, CHUNK), tl.full([], 0, tl.int32)
    for first in range(0, count, CHUNK):
        offsets = first + tl.arange(0, CHUNK)
        present = offsets < count
        own = tl.load(ranks + offsets, present, other=-1).to(tl.uint32, bitcast=True)
        tied = present & (own == threshold)
        is_low = (own < threshold) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties))
        lows = placed + tl.cumsum(is_low.to(tl.int32), 0)
        tl.store(after + tl.where(is_low, lows - 1, left + offsets - lows), tl.load(before + offsets, present), present)
        ties -= tl.sum(tied.to(tl.int32))
        placed += tl.sum(is_low.to(tl.int32))


def cluster_tokens(x: Tensor, members: Tensor, block: int, group: int) -> Tensor:
    (batch, heads, _, size), count = x.shape, len(members)
    before, after, ranks = (members.new_empty((batch, heads, count), dtype=torch.int32) for _ in range(3))
    before.copy_(members)
    for level in levels(count, block, group):
        cuts = triton.cdiv(count, level.span) * level.parts // 2
        sample = min(SAMPLE_TOKENS, max(64, triton.next_power_of_2(level.longest)))
        launch(
            _halve,
            batch * heads * cuts,
            *(x, before, after, ranks, x.stride(), heads, count, cuts, *level),
            DIM=size,
            SAMPLE=sample,
            CHUNK=4096 if level.longest > 1024 else sample,
            num_warps=4,
        )
        before, after = after, before
    return before.long()

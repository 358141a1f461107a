"""The order of mindiesd.sparse.clustered.clusters. A program makes one cut of a head in place, and some below it."""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...sparse.clustered.clusters import REFINEMENTS, SAMPLE_TOKENS, Level, levels
from .launch import all_registers, launch
from .tiles import is_finite, load_rows, rank_of, view_of

_REFINEMENTS, _SAMPLE, _ON_CHIP = tl.constexpr(REFINEMENTS), tl.constexpr(SAMPLE_TOKENS), tl.constexpr(128)


@triton.jit
def _locate(level: tl.tuple, depth: tl.tensor, cut: tl.tensor) -> tl.tuple:
    """The start, middle and stop of a cut that is `depth` levels further down."""
    members, span, unit, units, parts = level
    part, parts = 2 * cut, parts << depth
    base, part = part // parts * span, part % parts
    end = tl.minimum(base + span, members)
    return (
        tl.minimum(base + part * units // parts * unit, end).to(tl.int32),
        tl.minimum(base + (part + 1) * units // parts * unit, end).to(tl.int32),
        tl.minimum(base + (part + 2) * units // parts * unit, end).to(tl.int32),
    )


@triton.jit
def _direction(sample: tl.tensor, real: tl.tensor, size: tl.tensor) -> tl.tensor:
    mean = tl.sum(tl.where(real[:, None], sample, 0.0), 0) / size
    sample = tl.where(real[:, None], sample - mean[None, :], 0.0)
    farthest = tl.argmax(tl.sum(sample * sample, 1), 0)
    direction = tl.sum(tl.where((tl.arange(0, sample.shape[0]) == farthest)[:, None], sample, 0.0), 0)
    for _ in range(_REFINEMENTS):
        is_positive = tl.sum(sample * direction[None, :], 1) > 0
        direction = tl.sum(tl.where(is_positive[:, None], sample, 0.0), 0)
    return direction


@triton.jit
def _ranks_along(direction: tl.tensor, x: tl.tensor) -> tl.tensor:
    places = tl.sum(x.to(tl.float32) * direction[None, :], 1)
    return rank_of(tl.where(is_finite(places), places, 0.0))


@triton.jit
def _count_below(ranks: tl.tensor, count: tl.tensor, limit: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    below = tl.zeros([CHUNK], tl.int32)
    for first in range(0, count, CHUNK):
        offsets = first + tl.arange(0, CHUNK)
        own = tl.load(ranks + offsets, offsets < count, other=-1).to(tl.uint32, bitcast=True)
        below += (own < limit).to(tl.int32)
    return tl.sum(below)


@triton.jit
def _cut(
    view: tl.tuple, lists: tl.tuple, left: tl.tensor, count: tl.tensor, DIM: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    order, before, ranks = lists
    numbers, size = tl.arange(0, _SAMPLE), tl.minimum(count, _SAMPLE)
    sampled = tl.load(order + (2 * numbers + 1).to(tl.int64) * count // (2 * size), numbers < size, other=0)
    direction = _direction(load_rows(view, sampled, numbers < size, DIM, DIM).to(tl.float32), numbers < size, size)
    for first in range(0, count, _SAMPLE):
        rows = first + numbers
        tokens = tl.load(order + rows, rows < count, other=0)
        along = _ranks_along(direction, load_rows(view, tokens, rows < count, DIM, DIM))
        tl.store(ranks + rows, along.to(tl.int32, bitcast=True), rows < count)
        tl.store(before + rows, tokens.to(tl.int32), rows < count)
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
        moved = tl.load(before + offsets, present, other=0).to(tl.int64)
        tl.store(order + tl.where(is_low, lows - 1, left + offsets - lows), moved, present)
        ties -= tl.sum(tied.to(tl.int32))
        placed += tl.sum(is_low.to(tl.int32))
    tl.debug_barrier()  # the next cut reads this order


@triton.jit
def _cut_on_chip(x: tl.tensor, places: tl.tensor, start: tl.tensor, middle: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The tokens stay in their rows of `x`, and only their places change. Within a cut the two have the same order."""
    inside, rows = (start <= places) & (places < stop), tl.arange(0, _ON_CHIP)
    ranks = _ranks_along(_direction(x, inside, stop - start), x)
    is_before = tl.where(
        rows[None, :] < rows[:, None], ranks[None, :] <= ranks[:, None], ranks[None, :] < ranks[:, None]
    )
    is_low = inside & (tl.sum((is_before & inside[None, :]).to(tl.int32), 1) < middle - start)
    lows = tl.cumsum(is_low.to(tl.int32), 0)
    return tl.where(inside, tl.where(is_low, start + lows - 1, middle + places - start - lows), places)


@triton.jit(do_not_specialize=["heads", "members", "span", "unit", "units", "parts", "depths"])
def _halve(
    x: tl.tensor,
    order: tl.tensor,
    before: tl.tensor,
    ranks: tl.tensor,  # these two are scratch
    x_strides: tl.tuple,
    heads: tl.int32,
    members: tl.int32,
    span: tl.int32,
    unit: tl.int32,
    units: tl.int32,
    parts: tl.int32,
    depths: tl.int32,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,  # 0 if all of a program's tokens fit on the chip
) -> None:
    level, cuts = (members, span, unit, units, parts), tl.cdiv(members, span) * (parts // 2)
    head, cut = (tl.program_id(0) // cuts).to(tl.int64), (tl.program_id(0) % cuts).to(tl.int64)
    view = view_of(x, x_strides, head // heads, head % heads)
    order, before, ranks = order + head * members, before + head * members, ranks + head * members
    if CHUNK == 0:
        first, _, last = _locate(level, 0, cut)
        places = first + tl.arange(0, _ON_CHIP)
        tokens = tl.load(order + places, places < last, other=0)
        own = load_rows(view, tokens, places < last, DIM, DIM).to(tl.float32)
    for depth in range(depths):
        for number in range(1 << depth):
            start, middle, stop = _locate(level, depth, (cut << depth) + number)
            if (start < middle) & (middle < stop):
                if CHUNK == 0:
                    places = _cut_on_chip(own, places, start, middle, stop)
                else:
                    _cut(view, (order + start, before + start, ranks + start), middle - start, stop - start, DIM, CHUNK)
    if CHUNK == 0:
        tl.debug_barrier()  # the tokens replace what other threads have read
        tl.store(order + places, tokens, places < last)


def _kind(level: Level) -> tuple[int, ...]:
    """Levels of one kind share a launch. The first few do not, because they would leave most of the GPU idle."""
    chunk = 0 if level.longest <= _ON_CHIP.value else 512 if level.longest <= 1024 else 4096
    return chunk, level.span, level.unit, min(level.parts, 32) if chunk == 4096 else 0


def cluster_tokens(x: Tensor, members: Tensor, block: int, group: int) -> Tensor:
    (batch, heads, _, size), count = x.shape, len(members)
    order = members.expand(batch, heads, count).clone(memory_format=torch.contiguous_format)
    scratch = [torch.empty_like(order, dtype=torch.int32) for _ in range(2)]
    for (chunk, *_), alike in itertools.groupby(levels(count, block, group), _kind):
        level, *below = alike
        programs = batch * heads * triton.cdiv(count, level.span) * level.parts // 2
        arguments = (x, order, *scratch, x.stride(), heads, count, *level, 1 + len(below))
        moves = (x, order, order, *scratch, *scratch) * (1 + len(below)) if chunk else (x, order, order)
        launch(_halve, programs, *arguments, moves=moves, DIM=size, CHUNK=chunk, num_warps=8, **all_registers(x.device))
    return order

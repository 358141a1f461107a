"""The steps of mindiesd.sparse.clustered.summaries. A program takes some groups of one head."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._attention.means import count_groups
from ...sparse.clustered import summaries
from .launch import coded_strides, fitting, launch
from .tiles import coded_head_of, dot_as, load_rows, store_rows, view_of

_VARIANCE_UNIT, _BIAS_GAIN = tl.constexpr(summaries.VARIANCE_UNIT), tl.constexpr(summaries.BIAS_GAIN)
_VARIANCE_POWER, _GROUPS_PER_PROGRAM = tl.constexpr(summaries.VARIANCE_POWER), tl.constexpr(128)
_MOST_LENGTHS, _CHUNK = tl.constexpr(summaries.MOST_LENGTHS), tl.constexpr(4096)
_SIZES = ["heads", "tokens", "free_keys", "groups", "block", "group"]


@triton.jit
def _own_groups(groups: tl.tensor) -> tl.tuple:
    """This program's head, its first group, and the one after its last."""
    parts = tl.cdiv(groups, _GROUPS_PER_PROGRAM)
    first = tl.program_id(0) % parts * _GROUPS_PER_PROGRAM
    return (tl.program_id(0) // parts).to(tl.int64), first, tl.minimum(first + _GROUPS_PER_PROGRAM, groups)


@triton.jit
def _members(number: tl.tensor, tokens: tl.tensor, block: tl.tensor, group: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A group's tokens, which of them exist, and how many do."""
    offset = number % tl.cdiv(block, group) * group
    start = number // tl.cdiv(block, group) * block + offset
    size = tl.minimum(tl.minimum(group, block - offset), tokens - start)
    return start + tl.arange(0, ROWS), tl.arange(0, ROWS) < size, size.to(tl.float32)


@triton.jit
def _centre(view: tl.tuple, members: tl.tuple, DIM: tl.constexpr, TILE_D: tl.constexpr) -> tl.tuple:
    """The members' offsets from their mean, and that mean."""
    rows, real, size = members
    x = load_rows(view, rows, real, DIM, TILE_D).to(tl.float32)
    mean = tl.sum(x, 0) / size
    return tl.where(real[:, None], x - mean[None, :], 0.0), mean


@triton.jit
def _square(squares: tl.tensor, head: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, TILE_D)
    return load_rows((squares + head * DIM * DIM, DIM, 1), channels, channels < DIM, DIM, TILE_D)


@triton.jit
def _store_square(parts: tl.tensor, square: tl.tensor, DIM: tl.constexpr) -> None:
    channels = tl.arange(0, square.shape[0])
    store_rows((parts + tl.program_id(0).to(tl.int64) * DIM * DIM, DIM, 1), channels, channels < DIM, square, DIM)


@triton.jit(do_not_specialize=_SIZES)
def _summarise(
    key: tl.tensor,
    value: tl.tensor,
    metric: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    bias: tl.tensor,
    harm: tl.tensor,
    slopes: tl.tensor,  # each program's part
    strides: tl.tuple,
    heads: tl.int32,
    tokens: tl.int32,
    free_keys: tl.int32,
    groups: tl.int32,
    block: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    head, first, last = _own_groups(groups)
    keys = view_of(key, strides[0], head // heads, head % heads)
    values = view_of(value, strides[1], head // heads, head % heads)
    moment, channels = (_square(metric, head, DIM, TILE_D) * scale * scale), tl.arange(0, TILE_D)
    covariance = tl.zeros([TILE_D, TILE_D], tl.float32)
    for number in range(first, last):
        members, target = _members(number, tokens, block, group, ROWS), head * groups + number
        k, key_mean = _centre(keys, members, DIM, TILE_D)
        v, value_mean = _centre(values, members, DIM, TILE_D)
        tl.store(key_means + target * DIM + channels, key_mean, channels < DIM)
        tl.store(value_means + target * DIM + channels, value_mean, channels < DIM)
        variance = tl.sum(dot_as(key, k, moment, None) * k) / members[2]
        variance = tl.where(variance < 0, 0.0, variance)
        root = tl.sqrt(1 + variance / _VARIANCE_UNIT)
        v = tl.where((members[0] < free_keys)[:, None], v, 0.0)
        tl.store(harm + target, tl.exp2(_VARIANCE_POWER * tl.log2(variance)) * tl.sqrt(tl.sum(v * v) / members[2]))
        tl.store(bias + target, tl.log(members[2]) + _BIAS_GAIN * (root - 1))
        covariance = dot_as(key, k.T, (v / root), covariance)
    _store_square(slopes, covariance * (scale / free_keys), DIM)


@triton.jit(do_not_specialize=_SIZES)
def _differentiate(
    key: tl.tensor,
    value: tl.tensor,  # with this it finds the keys' gradient, and with None the values' and the metric's
    metric: tl.tensor,  # added to its transpose
    upstream: tl.tuple,  # the gradients of that side's means, of the bias, and of the slope, transposed for the keys
    factors: tl.tensor,  # from the first launch to the second: each group's root, and the gradient of its squares
    grad: tl.tensor,
    grad_metrics: tl.tensor,  # each program's part
    strides: tl.tuple,
    heads: tl.int32,
    tokens: tl.int32,
    free_keys: tl.int32,
    groups: tl.int32,
    block: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    head, first, last = _own_groups(groups)
    keys, channels = view_of(key, strides[0], head // heads, head % heads), tl.arange(0, TILE_D)
    moment, total = _square(metric, head, DIM, TILE_D) * scale * scale, tl.zeros([TILE_D, TILE_D], tl.float32)
    grad_slope = _square(upstream[2], head, DIM, TILE_D) * (scale / free_keys)
    for number in range(first, last):
        members, target = _members(number, tokens, block, group, ROWS), head * groups + number
        k, is_free = _centre(keys, members, DIM, TILE_D)[0], (members[0] < free_keys)[:, None]
        if value is not None:
            v = _centre(view_of(value, strides[1], head // heads, head % heads), members, DIM, TILE_D)[0]
            through_squares = dot_as(key, k, moment, None)
            variance = tl.sum(through_squares * k) / (2 * members[2])
            root = tl.sqrt(1 + tl.where(variance < 0, 0.0, variance) / _VARIANCE_UNIT)
            through_slope = dot_as(key, tl.where(is_free, v / root, 0.0), grad_slope, None)
            grad_root = _BIAS_GAIN * tl.load(upstream[1] + target) - tl.sum(through_slope * k) / root
            grad_squares = tl.where(variance < 0, 0.0, grad_root / (2 * _VARIANCE_UNIT * root * members[2]))
            tl.store(factors + 2 * target, root)
            tl.store(factors + 2 * target + 1, grad_squares)
            of_offsets = through_slope + through_squares * grad_squares
        else:
            of_offsets = tl.where(is_free, dot_as(key, k, grad_slope, None) / tl.load(factors + 2 * target), 0.0)
            total = dot_as(key, k.T, k * tl.load(factors + 2 * target + 1), total)
        shared = tl.load(upstream[0] + target * DIM + channels, channels < DIM, other=0.0) - tl.sum(of_offsets, 0)
        of_tokens = of_offsets + (shared / members[2])[None, :]
        store_rows((grad + head * tokens * DIM, DIM, 1), members[0], members[1], of_tokens, DIM)
    if value is None:
        _store_square(grad_metrics, total * scale * scale, DIM)


@triton.jit(do_not_specialize=["count", "heads", "tokens"])
def _add_squares(
    parts: tl.tensor,  # [batch, heads, count, DIM, DIM]
    lengths: tl.tensor,  # with these two the sum is limited as a slope is, and with None it is not
    metric: tl.tensor,
    out: tl.tensor,
    length_strides: tl.tuple,  # coded
    count: tl.int32,
    heads: tl.int32,
    tokens: tl.int32,
    DIM: tl.constexpr,
) -> None:
    chunks, offsets = tl.cdiv(DIM * DIM, _CHUNK), tl.arange(0, _CHUNK)
    head, entries = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * _CHUNK + offsets
    total = tl.zeros([_CHUNK], tl.float32)
    for part in range(count):
        total += tl.load(parts + (head * count + part) * DIM * DIM + entries, entries < DIM * DIM, other=0.0)
    if lengths is not None:
        row, longest = coded_head_of(lengths, length_strides, head // heads, head % heads), tl.zeros_like(total)
        for first in range(0, tokens, _CHUNK):
            own = tl.load(row + (first + offsets).to(tl.int64) * length_strides[2], first + offsets < tokens, other=0.0)
            longest = tl.maximum(longest, own.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
        usual = tl.sqrt(tl.sum(tl.load(metric + head * DIM * DIM + offsets * (DIM + 1), offsets < DIM, other=0.0)))
        factor = _MOST_LENGTHS * usual / tl.max(longest)
        total *= tl.where((factor < 1) & (tl.sum((longest != longest).to(tl.int32)) == 0), factor, 1.0)
    tl.store(out + head * DIM * DIM + entries, total, entries < DIM * DIM)


def _sum_of(parts: Tensor, lengths: Tensor | None = None, metric: Tensor | None = None) -> Tensor:
    (batch, heads, count, size, _), out = parts.shape, parts.new_empty(parts[:, :, 0].shape)
    strides, tokens = ((0,), 0) if lengths is None else (coded_strides(lengths), lengths.shape[2])
    programs = batch * heads * triton.cdiv(size * size, _CHUNK.value)
    launch(_add_squares, programs, parts, lengths, metric, out, strides, count, heads, tokens, DIM=size, num_warps=8)
    return out


def _launch(kernel: Any, tensors: tuple[Any, ...], value: Tensor, settings: Sequence[Any], sums: bool = True) -> Any:
    """`tensors` begin with the keys. If the kernel `sums` a square, this returns each program's part."""
    key, (free_keys, block, group, scale) = tensors[0], settings
    (batch, heads, tokens, size), groups = key.shape, count_groups(key.shape[2], block, group)
    parts = triton.cdiv(groups, _GROUPS_PER_PROGRAM.value)
    squares = tensors[2].new_empty(batch, heads, parts, size, size) if sums else None
    numbers = ((key.stride(), value.stride()), heads, tokens, free_keys, groups, block, group, scale)
    sizes = {"DIM": size, "ROWS": fitting(group, group), "TILE_D": fitting(size, 256)}
    launch(kernel, batch * heads * parts, *tensors, squares, *numbers, **sizes, num_warps=8, num_stages=1)
    return squares


def summarise_groups(key: Tensor, value: Tensor, metric: Tensor, lengths: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    of_groups, metric = summaries.empty_summaries(key, value, metric, lengths, *settings)[:4], metric.contiguous()
    return *of_groups, _sum_of(_launch(_summarise, (key, value, metric, *of_groups), value, settings), lengths, metric)


def summaries_backward(key: Tensor, value: Tensor, metric: Tensor, lengths: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    of_key_means, of_value_means, of_bias, of_slope = (grad.contiguous() for grad in rest[:4])
    of_key, of_value = (x.new_empty(x.shape) for x in (key, value))
    of_slope = _sum_of(of_slope[:, :, None], lengths, metric.contiguous())
    metric, factors = (metric + metric.mT).contiguous(), of_bias.new_empty(*of_bias.shape, 2)
    upstream = (of_key_means, of_bias, of_slope.mT.contiguous()), (of_value_means, of_bias, of_slope)
    _launch(_differentiate, (key, value, metric, upstream[0], factors, of_key), value, rest[4:], sums=False)
    parts = _launch(_differentiate, (key, None, metric, upstream[1], factors, of_value), value, rest[4:])
    return of_key, of_value, _sum_of(parts)

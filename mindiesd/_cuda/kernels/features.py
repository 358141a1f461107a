"""The steps of mindiesd.sparse.clustered.metric in one launch, and of its features in three."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...sparse.clustered import features, metric
from .launch import fitting, launch
from .tiles import dot, dot_as, is_finite, load_rows, load_tile, store_rows, view_of

_SAMPLE, _MOST_LENGTHS = tl.constexpr(metric.SAMPLE), tl.constexpr(metric.MOST_LENGTHS)
_FEATURES, _QUERY_WEIGHT = tl.constexpr(features.FEATURES), tl.constexpr(features.QUERY_WEIGHT)
_WEAKEST, _RIDGE, _TINY = tl.constexpr(features.WEAKEST), tl.constexpr(features.RIDGE), tl.constexpr(features.TINY)
_STEPS = tl.constexpr(len(list(features.newton_schulz_steps(features.WEAKEST))))
_ROWS = tl.constexpr(32)


@triton.jit
def _load_side(side: tl.tuple, rows: tl.tensor, real: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr) -> tl.tensor:
    """`side` is two views and the number of one. A choice between their addresses crashes AMD's compiler."""
    x = load_rows(side[0], rows, real, DIM, TILE_D) if side[2] == 0 else load_rows(side[1], rows, real, DIM, TILE_D)
    return x.to(tl.float32)


@triton.jit
def _read(source: tl.tuple, first: tl.tensor, longest: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr) -> tl.tuple:
    """Some rows of the sample, shortened to `longest`, their lengths, and which of them exist."""
    side, members, count, size = source
    rows = first + tl.arange(0, _ROWS)
    tokens = (2 * rows + 1).to(tl.int64) * count // (2 * size)
    if len(members) > 0:
        tokens = tl.load(members[0] + tokens, rows < size, other=0)
    x = _load_side(side, tokens, rows < size, DIM, TILE_D)
    x = tl.where(is_finite(x), x, 0.0)
    lengths = tl.maximum(tl.sqrt(tl.sum(x * x, 1)), 1e-15)
    clipped = tl.minimum(lengths, longest)
    return x * (clipped / lengths)[:, None], tl.where(rows < size, clipped, 0.0), rows < size


@triton.jit
def _describe(source: tl.tuple, DIM: tl.constexpr, TILE_D: tl.constexpr) -> tl.tuple:
    """The length to which outliers are shortened, and the sample's mean after that."""
    longest, size = tl.full([], float("inf"), tl.float32), source[3]
    for _ in range(2):
        lengths = tl.zeros([_ROWS], tl.float32)
        for first in range(0, size, _ROWS):
            lengths += _read(source, first, longest, DIM, TILE_D)[1]
        longest = _MOST_LENGTHS * tl.sum(lengths) / size
    sums = tl.zeros([_ROWS, TILE_D], tl.float32)
    for first in range(0, size, _ROWS):
        sums += _read(source, first, longest, DIM, TILE_D)[0]
    return longest, tl.sum(sums, 0) / size


@triton.jit(do_not_specialize=["heads", "sides", "count"])
def _sum_moments(
    x: tl.tensor,
    y: tl.tensor,
    members: tl.tensor,  # or None
    moments: tl.tensor,  # [batch, heads, sides * DIM, sides * DIM]; a program takes one pair of sides
    means: tl.tensor,
    strides: tl.tuple,
    heads: tl.int32,
    sides: tl.int32,
    count: tl.int32,
    centring: tl.float32,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head, row, column = program // (sides * sides), program // sides % sides, program % sides
    xs, ys = view_of(x, strides[0], head // heads, head % heads), view_of(y, strides[1], head // heads, head % heads)
    size, channels, width = tl.minimum(count, _SAMPLE), tl.arange(0, TILE_D), sides * DIM
    listed = () if members is None else (members,)
    left, right = ((xs, ys, row), listed, count, size), ((xs, ys, column), listed, count, size)
    left_longest, left_mean = _describe(left, DIM, TILE_D)
    right_longest, right_mean = left_longest, left_mean
    if row != column:
        right_longest, right_mean = _describe(right, DIM, TILE_D)
    total = tl.zeros([TILE_D, TILE_D], tl.float32)
    for first in range(0, size, _ROWS):
        a, _, real = _read(left, first, left_longest, DIM, TILE_D)
        b = _read(right, first, right_longest, DIM, TILE_D)[0] - centring * right_mean[None, :]
        a = tl.where(real[:, None], a - centring * left_mean[None, :], 0.0)
        total = dot_as(x, a.T, b, total)
    corner = moments + (head * width + row * DIM) * width + column * DIM
    store_rows((corner, width, 1), channels, channels < DIM, total / size, DIM)
    tl.store(means + head * width + row * DIM + channels, left_mean, (channels < DIM) & (row == column))


def _second_moments(
    sides: tuple[Tensor, ...], members: Tensor | None, count: int, mean_weight: float
) -> tuple[Tensor, Tensor]:
    """Of the channels of one or two tensors, side by side. Also returns their means."""
    x, y, (batch, heads, _, size) = sides[0], sides[-1], sides[0].shape
    means = x.new_empty((batch, heads, len(sides) * size), dtype=torch.float32)
    moments = means.new_empty(*means.shape, means.shape[2])
    launch(
        _sum_moments,
        batch * heads * len(sides) ** 2,
        *(x, y, None if members is None else members.contiguous(), moments, means, (x.stride(), y.stride())),
        *(heads, len(sides), count, 1 - mean_weight**0.5),
        moves=(moments, *(side[:, :, : metric.SAMPLE] for side in sides)),
        DIM=size,
        TILE_D=fitting(size, 256),
        num_warps=8,
        num_stages=1,
    )
    return moments, means


def score_metric(x: Tensor, members: Tensor | None, count: int, mean_weight: float) -> Tensor:
    return _second_moments((x,), members, count, mean_weight)[0]


@triton.jit
def _total(a: tl.tuple, b: tl.tuple, DIM: tl.constexpr) -> tl.tensor:
    """The sum of the products of two squares' entries. Each square is an address, a row's stride and a factor."""
    sums = tl.zeros([_ROWS, _ROWS], tl.float32)
    for i in range(0, DIM, _ROWS):
        for j in range(0, DIM, _ROWS):
            rows, columns = i + tl.arange(0, _ROWS), j + tl.arange(0, _ROWS)
            own = load_tile(a[0], a[1], rows, columns, DIM, DIM) * a[2]
            sums += own * (load_tile(b[0], b[1], rows, columns, DIM, DIM) * b[2])
    return tl.maximum(tl.sum(sums), _TINY)


@triton.jit
def _trace(square: tl.tensor, stride: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, TILE_D)
    return tl.maximum(tl.sum(tl.load(square + channels * (stride + 1), channels < DIM, other=0.0)), _TINY)


@triton.jit(do_not_specialize=["sides"])
def _find_projection(
    covariance: tl.tensor,
    metric: tl.tensor,
    directions: tl.tensor,
    weights: tl.tensor,  # these two are [batch, heads, sides * DIM, FEATURES]; this one is the metric times that one
    sides: tl.int32,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    head, width, tile = tl.program_id(0).to(tl.int64), sides * DIM, tl.arange(0, _ROWS)
    covariance, metric = covariance + head * width * width, metric + head * DIM * DIM
    directions, weights = directions + head * width * _FEATURES, weights + head * width * _FEATURES
    of_queries, numbers = covariance + (width - DIM) * (width + 1), tl.arange(0, _FEATURES)
    key_scale = tl.rsqrt(_trace(covariance, width, DIM, TILE_D))
    query_scale = tl.rsqrt(_trace(of_queries, width, DIM, TILE_D))
    keys, queries = (covariance, width, key_scale * key_scale), (of_queries, width, query_scale * query_scale)
    key_gain, overlap = 1 / _total((metric, DIM, 1.0), keys, DIM), _total(keys, queries, DIM)
    query_gain = tl.where(overlap > _TINY, _QUERY_WEIGHT / overlap, 0.0)
    ridge = _RIDGE * (key_gain * _trace(metric, DIM, DIM, TILE_D) + (sides - 1) * query_gain)

    for i in range(0, width, _ROWS):
        rows, own = i + tile, tl.zeros([_ROWS, _FEATURES], tl.float32)
        for j in range(0, width, _ROWS):
            entries = (j + tile)[:, None] * _FEATURES + numbers[None, :]
            arbitrary = (entries * entries % 8191).to(tl.float32) / 8191 - 0.5
            arbitrary *= tl.where(j + tile < DIM, key_scale, query_scale)[:, None]
            own = dot(load_tile(covariance, width, rows, j + tile, width, width), arbitrary, own)
        own *= tl.where(rows < DIM, key_scale, query_scale)[:, None]
        store_rows((directions, _FEATURES, 1), rows, rows < width, own, _FEATURES)
    tl.debug_barrier()

    gram = tl.zeros([_FEATURES, _FEATURES], tl.float32)
    for side in range(sides):
        first = side * DIM
        for i in range(0, DIM, _ROWS):
            rows, own = i + tile, tl.zeros([_ROWS, _FEATURES], tl.float32)
            for j in range(0, DIM, _ROWS):
                if side == 0:
                    part = load_tile(metric, DIM, rows, j + tile, DIM, DIM) * key_gain
                else:
                    part = load_tile(covariance, width, rows, j + tile, DIM, DIM) * keys[2]
                factors = load_rows((directions, _FEATURES, 1), first + j + tile, j + tile < DIM, _FEATURES, _FEATURES)
                own = dot(part, factors, own)
            plain = load_rows((directions, _FEATURES, 1), first + rows, rows < DIM, _FEATURES, _FEATURES)
            own = own * tl.where(side == 0, 1.0, query_gain) + ridge * plain
            store_rows((weights, _FEATURES, 1), first + rows, rows < DIM, own, _FEATURES)
            gram = dot(plain.T, own, gram)

    factor = tl.rsqrt(tl.maximum(tl.sum(tl.where(numbers[:, None] == numbers[None, :], gram, 0.0)), _TINY))
    least = tl.full([], _WEAKEST, tl.float32)
    for step in range(_STEPS):
        gain = tl.sqrt(3 / (1 + least + least * least))
        a, b = 1.5 * gain, 0.5 * gain * gain * gain
        update = (tl.where(numbers[:, None] == numbers[None, :], a, 0.0) - b * (gram * factor * factor)) * factor
        least, factor, gram = (a - b * least * least) * least, tl.full([], 1.0, tl.float32), tl.zeros_like(gram)
        for i in range(0, width, _ROWS):
            rows = i + tile
            tl.debug_barrier()  # threads read what others have written, and then replace what others have read
            plain = dot(load_rows((directions, _FEATURES, 1), rows, rows < width, _FEATURES, _FEATURES), update, None)
            own = dot(load_rows((weights, _FEATURES, 1), rows, rows < width, _FEATURES, _FEATURES), update, None)
            tl.debug_barrier()
            gram = dot(plain.T, own, gram)
            own *= tl.where(step == _STEPS - 1, tl.where(rows < DIM, key_scale, query_scale), 1.0)[:, None]
            store_rows((directions, _FEATURES, 1), rows, rows < width, plain, _FEATURES)
            store_rows((weights, _FEATURES, 1), rows, rows < width, own, _FEATURES)


@triton.jit(do_not_specialize=["heads", "sides", "tokens"])
def _project(
    x: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    heads: tl.int32,
    sides: tl.int32,
    tokens: tl.int32,
    softening: tl.float32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    program, tiles, channels = tl.program_id(0), tl.cdiv(tokens, ROWS), tl.arange(0, TILE_D)
    head, rows = (program // tiles).to(tl.int64), program % tiles * ROWS + tl.arange(0, ROWS)
    xs, ys = view_of(x, strides[0], head // heads, head % heads), view_of(y, strides[1], head // heads, head % heads)
    found = tl.zeros([ROWS, _FEATURES], tl.float32)
    for side in range(sides):
        first = (head * sides + side) * DIM
        own = _load_side((xs, ys, side), rows, rows < tokens, DIM, TILE_D)
        own -= tl.load(means + first + channels, channels < DIM, other=0.0)[None, :]
        projection = load_rows((weights, _FEATURES, 1), first + channels, channels < DIM, _FEATURES, _FEATURES)
        found = dot_as(x, own, projection, found)
    found *= tl.rsqrt(tl.sum(found * found, 1) + softening)[:, None]
    found = tl.where(is_finite(found), found, 0.0)
    store_rows((out + head * tokens * _FEATURES, _FEATURES, 1), rows, rows < tokens, found, _FEATURES)


def token_features(x: Tensor, query: Tensor | None, members: Tensor, metric: Tensor) -> Tensor:
    sides, (batch, heads, tokens, size) = (x,) if query is None else (x, query), x.shape
    covariance, means = _second_moments(sides, members, len(members), 0.0)
    directions, weights = (means.new_empty(*means.shape, features.FEATURES) for _ in range(2))
    sizes, out = {"DIM": size, "TILE_D": fitting(size, 256)}, x.new_empty(batch, heads, tokens, features.FEATURES)
    tensors = (covariance, metric.contiguous(), directions, weights)
    launch(_find_projection, batch * heads, *tensors, len(sides), **sizes, num_warps=8, num_stages=1)
    launch(
        _project,
        batch * heads * triton.cdiv(tokens, 64),
        *(x, sides[-1], means, weights, out, (x.stride(), sides[-1].stride()), heads, len(sides), tokens),
        features.SOFTENING * (1 + features.QUERY_WEIGHT * (len(sides) - 1)),
        moves=(*sides, weights, out),
        ROWS=64,
        **sizes,
        num_stages=1,
    )
    return out

"""The steps of mindiesd.sparse.clustered.harmful_blocks: the harm in one launch, and its threshold without a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...sparse.clustered.harmful_blocks import FAR
from .launch import all_registers, fitting, launch
from .tiles import dot, is_finite, load_rows, rank_of

_FAR, _LEAST_HARM = tl.constexpr(FAR), tl.constexpr(1 / FAR)
_CHUNK, _MOST_STRETCHES, _DIGITS = 2048, 256, tl.constexpr(4)


@triton.jit
def _read_queries(source: tl.tuple, member: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr) -> tl.tensor:
    """The same member of each block. A short last block repeats its last one."""
    means, firsts, last = source
    places = tl.minimum(firsts + member, last)
    q = load_rows((means, DIM, 1), places, places >= 0, DIM, TILE_D)
    return tl.where(is_finite(q), q, 0.0)


@triton.jit
def _score(q: tl.tensor, source: tl.tuple, groups: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    means, biases, count, scale = source
    k = load_rows((means, DIM, 1), groups, groups < count, DIM, q.shape[1])
    bias = tl.load(biases + groups, groups < count, other=float("-inf"))
    return dot(q.to(k.dtype), k.T, None) * scale + bias[None, :]


@triton.jit(do_not_specialize=["heads_per_key", "q_groups", "groups", "rows", "columns", "per_row", "per_column"])
def _weigh_blocks(
    query_means: tl.tensor,
    key_means: tl.tensor,
    bias: tl.tensor,
    harm: tl.tensor,
    lse: tl.tensor,  # scratch, [batch, heads, per_row, rows]
    out: tl.tensor,
    heads_per_key: tl.int32,
    q_groups: tl.int32,
    groups: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    per_row: tl.int32,
    per_column: tl.int32,
    scale: tl.float32,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    program, tiles, tile = tl.program_id(0), tl.cdiv(rows, TILE), tl.arange(0, TILE)
    head, own = (program // tiles).to(tl.int64), program % tiles * TILE + tile
    queries, first = (query_means + head * q_groups * DIM, own * per_row, q_groups - 1), head // heads_per_key * groups
    keys, lse = (key_means + first * DIM, bias + first, groups, scale), lse + head * per_row * rows + own
    for member in range(per_row):
        q = _read_queries(queries, member, DIM, TILE_D).to(key_means.dtype.element_ty)
        top, total = tl.full([TILE], -3e38, tl.float32), tl.zeros([TILE], tl.float32)
        for start in range(0, groups, TILE):
            scores = _score(q, keys, start + tile, DIM)
            new_top = tl.maximum(top, tl.max(scores, 1))
            top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top[:, None]), 1)
        tl.store(lse + member * rows, top + tl.log(total), own < rows)
    tl.debug_barrier()

    out += (head * rows + own) * columns
    worst, worst_column = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, columns, TILE):
        blocks, found = start + tile, tl.full([TILE, TILE], float("-inf"), tl.float32)
        for member in range(per_row):
            q = _read_queries(queries, member, DIM, TILE_D).to(key_means.dtype.element_ty)
            normaliser = tl.load(lse + member * rows, own < rows, other=0.0)
            for offset in range(per_column):
                members = blocks * per_column + offset
                of_keys = tl.load(harm + first + members, members < groups, other=0.0)
                of_keys = tl.log(tl.where(of_keys < _LEAST_HARM, _LEAST_HARM, of_keys))
                pairs = _score(q, keys, members, DIM) - normaliser[:, None] + of_keys[None, :]
                found = tl.maximum(found, pairs, propagate_nan=tl.PropagateNan.ALL)
        found = tl.where(is_finite(found), found, -_FAR)
        tl.store(out[:, None] + blocks[None, :], found, (own < rows)[:, None] & (blocks < columns)[None, :])
        most, place = tl.max(tl.where((blocks < columns)[None, :], found, float("-inf")), 1, return_indices=True)
        worst, worst_column = tl.maximum(worst, most), tl.where(most > worst, start + place, worst_column)
    tl.debug_barrier()
    tl.store(out + worst_column, tl.full([TILE], _FAR, tl.float32), own < rows)


def block_harm(
    query_means: Tensor,
    key_means: Tensor,
    bias: Tensor,
    harm: Tensor,
    rows: int,
    columns: int,
    groups_per_block: list[int],
    scale: float,
) -> Tensor:
    (batch, heads, q_groups, size), (_, key_heads, groups) = query_means.shape, bias.shape
    out, lse = bias.new_empty(batch, heads, rows, columns), bias.new_empty(batch, heads, groups_per_block[0], rows)
    tile = 64 if key_means.element_size() == 2 and size <= 128 else 16
    launch(
        _weigh_blocks,
        batch * heads * triton.cdiv(rows, tile),
        *(*(x.contiguous() for x in (query_means, key_means, bias, harm)), lse, out),
        *(heads // key_heads, q_groups, groups, rows, columns, *groups_per_block, scale),
        DIM=size,
        TILE=tile,
        TILE_D=fitting(size, 256),
        num_warps=8,
        num_stages=2,
        **all_registers(out.device),
    )
    return out


@triton.jit
def _threshold(tallies: tl.tensor, stretches: tl.tensor, digits: tl.tensor, keep: tl.tensor) -> tl.tuple:
    """The first bytes of the `keep`-th largest rank, and how many of the ranks that begin so are kept."""
    values, prefix, wanted = tl.arange(0, 256), tl.full([], 0, tl.int64), keep.to(tl.int64)
    for digit in range(digits):
        counts = tl.zeros([256], tl.int64)
        for first in range(0, stretches, 16):
            rows = first + tl.arange(0, 16)
            counts += tl.sum(
                load_rows((tallies + digit * stretches * 256, 256, 1), rows, rows < stretches, 256, 256).to(tl.int64), 0
            )
        above = tl.sum(counts) - tl.cumsum(counts, 0)
        value = tl.min(tl.where(above < wanted, values, 255))
        prefix, wanted = prefix * 256 + value, wanted - tl.sum(tl.where(values == value, above, 0))
    return prefix, wanted


@triton.jit(do_not_specialize=["pairs", "keep", "stretches", "length", "digit"])
def _tally(
    harm: tl.tensor,
    tallies: tl.tensor,  # [batch, digits, stretches, 256]
    pairs: tl.int64,
    keep: tl.int64,
    stretches: tl.int32,
    length: tl.int32,
    digit: tl.int32,
    CHUNK: tl.constexpr,
) -> None:
    """Counts the values of the next byte, among a stretch's ranks that begin as the threshold does."""
    sample, stretch = (tl.program_id(0) // stretches).to(tl.int64), (tl.program_id(0) % stretches).to(tl.int64)
    tallies += sample * _DIGITS * stretches * 256
    prefix, _ = _threshold(tallies, stretches, digit, keep)
    counts, others, values = tl.zeros([256], tl.int32), tl.zeros([CHUNK], tl.int32), tl.arange(0, 256)
    for first in range(0, length, CHUNK):
        places = stretch * length + first + tl.arange(0, CHUNK)
        ranks = rank_of(tl.load(harm + sample * pairs + places, places < pairs, other=0.0)).to(tl.int64)
        ranks >>= 8 * (_DIGITS - 1 - digit)
        is_counted = (places < pairs) & (ranks >> 8 == prefix)
        counts += tl.histogram(tl.where(is_counted, ranks & 255, 0).to(tl.int32), 256)  # Triton 3.3's takes no mask
        others += tl.where(is_counted, 0, 1)
    tl.store(tallies + (digit * stretches + stretch) * 256 + values, counts - tl.where(values == 0, tl.sum(others), 0))


@triton.jit(do_not_specialize=["pairs", "keep", "stretches", "length", "rows", "columns", "all_rows", "all_columns"])
def _keep_above(
    harm: tl.tensor,
    tallies: tl.tensor,
    mask: tl.tensor,
    pairs: tl.int64,
    keep: tl.int64,
    stretches: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    all_rows: tl.int32,
    all_columns: tl.int32,
    CHUNK: tl.constexpr,
) -> None:
    sample, stretch = (tl.program_id(0) // stretches).to(tl.int64), (tl.program_id(0) % stretches).to(tl.int64)
    tallies += sample * _DIGITS * stretches * 256
    threshold, ties = _threshold(tallies, stretches, _DIGITS, keep)
    for first in range(0, stretches, 256):  # earlier stretches take their ties first
        earlier = first + tl.arange(0, 256)
        tied_there = tallies + ((_DIGITS - 1) * stretches + earlier) * 256 + threshold % 256
        ties -= tl.sum(tl.load(tied_there, earlier < stretch, other=0).to(tl.int64))
    for first in range(0, length, CHUNK):
        places = stretch * length + first + tl.arange(0, CHUNK)
        ranks = rank_of(tl.load(harm + sample * pairs + places, places < pairs, other=0.0)).to(tl.int64)
        tied = (ranks == threshold).to(tl.int32)
        kept = (ranks > threshold) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))
        ties -= tl.sum(tied)
        row, column = (sample * pairs + places) // columns, places % columns
        tl.store(mask + (row // rows * all_rows + row % rows) * all_columns + column, kept, places < pairs)


def harmful_blocks(harm: Tensor, keep: int, rows: int, columns: int) -> Tensor:
    """A radix selection. Each launch finds one more byte of the threshold from the earlier launches' counts."""
    harm, shape, pairs = harm.contiguous(), (*harm.shape[:2], rows, columns), harm.shape[1:].numel()
    mask = (harm.new_empty if harm.shape == shape else harm.new_ones)(shape, dtype=torch.bool)
    length = _CHUNK * triton.cdiv(pairs, _CHUNK * _MOST_STRETCHES)
    stretches = triton.cdiv(pairs, length)
    tallies = harm.new_empty((len(harm), _DIGITS.value, stretches, 256), dtype=torch.int32)
    sizes, options = (pairs, keep, stretches, length), {"CHUNK": _CHUNK, "num_warps": 8}
    for digit in range(_DIGITS.value):
        launch(_tally, len(harm) * stretches, harm, tallies, *sizes, digit, **options)
    launch(_keep_above, len(harm) * stretches, harm, tallies, mask, *sizes, *harm.shape[2:], rows, columns, **options)
    return mask

"""`block_harm` of mindiesd.sparse.clustered.harmful_blocks in one launch. A program takes a tile of query blocks."""

import triton
import triton.language as tl
from torch import Tensor

from ...sparse.clustered.harmful_blocks import FAR
from .launch import fitting, launch
from .tiles import dot, is_finite, load_rows

_FAR, _LEAST_HARM = tl.constexpr(FAR), tl.constexpr(1 / FAR)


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
    )
    return out

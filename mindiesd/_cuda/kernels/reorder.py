"""The steps of mindiesd._attention.reorder, and the rounding of keys and values, each in one pass over memory."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._attention.mix import KEY_TILE, Codes, centre_of, empty_codes, padded_size
from ..._attention.reorder import empty_operands, empty_reordered
from .launch import coded_strides, launch
from .rounding import FP8_MOST, magnitude_bits, scale_for, to_int8
from .tiles import is_finite, load_rows, origins_of, store_rows, view_of

_KEY_TILE = tl.constexpr(KEY_TILE)


@triton.jit
def _place(program: tl.tensor, heads: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A sample, a head and a block. Heads go first, because in BSND they are neighbours."""
    blocks = tl.cdiv(tokens, BLOCK)
    return program // heads // blocks, program % heads, program // heads % blocks


@triton.jit(do_not_specialize=["heads", "tokens"])
def _move(
    x: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    strides: tl.tuple,  # of the above, the last coded
    heads: tl.int32,
    tokens: tl.int32,
    UNDO: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    sample, head, block = _place(tl.program_id(0), heads, tokens, ROWS)
    rows = block * ROWS + tl.arange(0, ROWS)
    origins = origins_of(source, strides[2], sample, head, rows, rows < tokens)
    tile = load_rows(view_of(x, strides[0], sample, head), rows if UNDO else origins, rows < tokens, DIM, TILE_D)
    store_rows(view_of(out, strides[1], sample, head), origins if UNDO else rows, rows < tokens, tile, DIM)


def reorder(x: Tensor, source: Tensor, undo: bool, tokens_first: bool) -> Tensor:
    out, (batch, heads, tokens, size) = empty_reordered(x, tokens_first), x.shape
    strides = x.stride(), out.stride(), coded_strides(source.expand(x.shape[:3]))
    sizes = {"DIM": size, "ROWS": 32, "TILE_D": triton.next_power_of_2(size)}
    launch(_move, batch * heads * triton.cdiv(tokens, 32), x, out, source, strides, heads, tokens, UNDO=undo, **sizes)
    return out


@triton.jit
def _round_tile(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, centre: tl.tensor, place: tl.tuple, DIM: tl.constexpr
) -> None:
    """Keys if there is a `centre`, and otherwise values, whose scales are known."""
    TILE_D: tl.constexpr = x.shape[1]
    head, tile, tokens = place
    tiles, channels = tl.cdiv(tokens, _KEY_TILE), tl.arange(0, TILE_D)[None, :]
    rows = tile * _KEY_TILE + tl.arange(0, _KEY_TILE)[:, None]
    if centre is not None:
        x = tl.where(rows < tokens, x - tl.load(centre + head * DIM + channels, channels < DIM, other=0.0), 0.0)
        scale = scale_for(tl.max(tl.max(magnitude_bits(x), 1, keep_dims=True), 0, keep_dims=True), 127.0)
        tl.store(scales + head * tiles + tile + tl.zeros([1, 1], tl.int64), scale)
        tl.store(codes + (head * tiles * _KEY_TILE + rows) * TILE_D + channels, to_int8(x, scale))
    else:
        x = tl.where(is_finite(x), tl.div_rn(x, tl.load(scales + head * TILE_D + channels)), float("nan"))
        tl.store(codes + (head * TILE_D + channels) * tiles * _KEY_TILE + rows, x.to(codes.dtype.element_ty))


@triton.jit
def _gather_block(
    x: tl.tensor,
    out: tl.tensor,  # this and the other tensors may be None
    source: tl.tensor,
    means: tl.tensor,
    lengths: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    centre: tl.tensor,
    strides: tl.tuple,  # of x and source
    sizes: tl.tuple,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = 32 if codes is None else _KEY_TILE
    program, heads, tokens = sizes
    sample, head, block = _place(program, heads, tokens, BLOCK)
    view, own = view_of(x, strides[0], sample, head), sample.to(tl.int64) * heads + head
    size, sums = tl.minimum(BLOCK, tokens - block * BLOCK), tl.zeros([ROWS, TILE_D], tl.float32)
    for start in range(0, size, ROWS):
        rows, real = block * BLOCK + start + tl.arange(0, ROWS), start + tl.arange(0, ROWS) < size
        if source is None:
            tile = load_rows(view, rows, real, DIM, TILE_D)
        else:
            tile = load_rows(view, origins_of(source, strides[1], sample, head, rows, real), real, DIM, TILE_D)
            store_rows((out + own * tokens * DIM, DIM, 1), rows, real, tile, DIM)
        wide = tile.to(tl.float32)
        sums += wide
        if lengths is not None:
            tl.store(lengths + own * tokens + rows, tl.sqrt(tl.sum(wide * wide, 1)), real)
        if codes is not None:
            _round_tile(wide, codes, scales, centre, (own, (block * BLOCK + start) // ROWS, tokens), DIM)
    if means is not None:
        channels = tl.arange(0, TILE_D)
        tl.store(
            means + (own * tl.cdiv(tokens, BLOCK) + block) * DIM + channels, tl.sum(sums, 0) / size, channels < DIM
        )


@triton.jit(do_not_specialize=["key_heads", "kv_len", "k_programs", "heads", "q_len"])
def _gather(
    key: tl.tensor,
    value: tl.tensor,
    query: tl.tensor,  # this and the next eight are None where the operands stay in their order
    q_out: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    q_source: tl.tensor,
    k_source: tl.tensor,
    q_means: tl.tensor,
    k_means: tl.tensor,
    lengths: tl.tensor,
    key_codes: tl.tensor,  # these five are None unless it rounds
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    centre: tl.tensor,
    strides: tl.tuple,  # of the first three and, coded, of the keys' and the queries' source
    key_heads: tl.int32,
    kv_len: tl.int32,
    k_programs: tl.int32,
    heads: tl.int32,
    q_len: tl.int32,
    Q_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    """Each program takes a block of keys, of values, or of queries."""
    program = tl.program_id(0)
    sizes = program % k_programs, key_heads, kv_len
    if program < k_programs:
        _gather_block(
            *(key, k_out, k_source, k_means, None, key_codes, key_scales, centre),
            *((strides[0], strides[3]), sizes, K_BLOCK, DIM, TILE_D),
        )
    elif program < 2 * k_programs:
        _gather_block(
            *(value, v_out, k_source, None, None, value_codes, value_scales, None),
            *((strides[1], strides[3]), sizes, K_BLOCK, DIM, TILE_D),
        )
    elif query is not None:
        _gather_block(
            *(query, q_out, q_source, q_means, lengths, None, None, None),
            *((strides[2], strides[4]), (program - 2 * k_programs, heads, q_len), Q_BLOCK, DIM, TILE_D),
        )


@triton.jit(do_not_specialize=["heads", "tokens"])
def _measure_values(
    x: tl.tensor,
    scales: tl.tensor,  # [batch, heads, tiles, channels]
    strides: tl.tuple,
    heads: tl.int32,
    tokens: tl.int32,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    sample, head, tile = _place(tl.program_id(0), heads, tokens, _KEY_TILE)
    rows = tile * _KEY_TILE + tl.arange(0, _KEY_TILE)
    values = load_rows(view_of(x, strides, sample, head), rows, rows < tokens, DIM, TILE_D).to(tl.float32)
    scale = scale_for(tl.max(tl.where(is_finite(values), magnitude_bits(values), 0), 0), FP8_MOST)
    own = (sample.to(tl.int64) * heads + head) * tl.cdiv(tokens, _KEY_TILE) + tile
    tl.store(scales + own * TILE_D + tl.arange(0, TILE_D), scale)


def _gather_with(
    key: Tensor, value: Tensor, rounds: bool, ordering: Sequence[Any] = (None,) * 9, blocks: Sequence[int] = (128, 128)
) -> list[Tensor]:
    """`ordering` is `_gather`'s arguments from `query` to `lengths`. Returns the codes, if it rounds."""
    (batch, key_heads, kv_len, size), (query, _, _, _, q_source, k_source, *_) = key.shape, ordering
    codes, sizes = [], {"DIM": size, "TILE_D": padded_size(size), "num_warps": 8 if rounds or size > 128 else 4}
    if rounds:  # what all of a head's tokens decide takes a pass before
        empty = empty_codes(key)
        scales = empty.value_scales.new_empty(*empty.key_scales.shape, sizes["TILE_D"])
        launch(_measure_values, empty.key_scales.numel(), value, scales, value.stride(), key_heads, kv_len, **sizes)
        codes = [*empty[:3], scales.amax(2), centre_of(key)]
    heads, q_len = (0, 0) if query is None else query.shape[1:3]
    orders = ((k_source, key), (q_source, query))
    strides = [x.stride() for x in (key, value, key if query is None else query)]
    strides += [(0,) if source is None else coded_strides(source.expand(x.shape[:3])) for source, x in orders]
    k_programs = batch * key_heads * triton.cdiv(kv_len, blocks[1])
    launch(
        _gather,
        2 * k_programs + batch * heads * triton.cdiv(q_len, blocks[0]),
        *(key, value, *ordering, *(codes or (None,) * 5), tuple(strides), key_heads, kv_len, k_programs, heads, q_len),
        Q_BLOCK=blocks[0],
        K_BLOCK=blocks[1],
        **sizes,
    )
    return codes


def reorder_operands(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> list[Tensor]:
    q_source, k_source, q_block, k_block, rounds = arguments
    q, k, v, q_means, measured = empty_operands(query, key, value, q_block, k_block, False)
    ordering = query, q, k, v, q_source, k_source, q_means, *((measured, None) if k_block else (None, measured))
    return [q, k, v, q_means, measured, *_gather_with(key, value, rounds, ordering, (q_block, k_block or 128))]


def round_operands(key: Tensor, value: Tensor) -> Codes:
    return Codes(*_gather_with(key, value, rounds=True))

"""Rounds attention's operands to 8 bits, as `_attention/attend_8bit.py` defines it. Each program takes 64 tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._attention.attend_8bit import KEY_TILE
from .launch import launch
from .tiles import load_rows, view_of

_TOKENS = tl.constexpr(KEY_TILE)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
FP8_MOST = tl.constexpr(448.0)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the float32 magnitudes. NaN is the largest, whereas a maximum of floats ignores it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest_bits: tl.tensor, most: tl.constexpr) -> tl.tensor:
    largest = largest_bits.to(tl.float32, bitcast=True)
    scale = tl.div_rn(largest, tl.full(largest.shape, most, tl.float32))
    return tl.where(scale < _TINY, _TINY, scale)


@triton.jit
def to_int8(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The addend pushes the fraction out, with ties to even. Only the scale shows what was not finite."""
    nearest = (tl.div_rn(x, scale) + 12582912.0) - 12582912.0
    return tl.where(tl.abs(nearest) <= 127, nearest, 0.0).to(tl.int8)


@triton.jit
def _read_tile(
    x: tl.tensor, strides: tl.tuple, heads: tl.tensor, length: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr
) -> tl.tensor:
    """This program's tokens in float32, with zeros past both edges."""
    head, tile = tl.program_id(0) // tl.cdiv(length, _TOKENS), tl.program_id(0) % tl.cdiv(length, _TOKENS)
    tokens = tile * _TOKENS + tl.arange(0, _TOKENS)
    view = view_of(x, strides, head // heads, head % heads)
    return load_rows(view, tokens, tokens < length, DIM, TILE_D).to(tl.float32)


@triton.jit(do_not_specialize=["heads", "length"])
def _round_to_int8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    strides: tl.tuple,
    heads: tl.int32,
    length: tl.int32,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
    BY_TOKEN: tl.constexpr,
) -> None:
    tile, program = _read_tile(x, strides, heads, length, DIM, TILE_D), tl.program_id(0).to(tl.int64)
    rows = program * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    largest = tl.max(magnitude_bits(tile), 1, keep_dims=True)
    if BY_TOKEN:
        scale = scale_for(largest, 127.0)
        tl.store(scales + rows, scale)
    else:
        scale = scale_for(tl.max(largest, 0, keep_dims=True), 127.0)
        tl.store(scales + program + tl.zeros([1, 1], tl.int64), scale)
    tl.store(codes + rows * TILE_D + tl.arange(0, TILE_D)[None, :], to_int8(tile, scale))


@triton.jit(do_not_specialize=["heads", "length"])
def _measure_values(
    x: tl.tensor,
    scales: tl.tensor,
    strides: tl.tuple,
    heads: tl.int32,
    length: tl.int32,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    bits = magnitude_bits(_read_tile(x, strides, heads, length, DIM, TILE_D))
    scale = scale_for(tl.max(tl.where(bits < 0x7F800000, bits, 0), 0), FP8_MOST)
    tl.store(scales + tl.program_id(0).to(tl.int64) * TILE_D + tl.arange(0, TILE_D), scale)


@triton.jit(do_not_specialize=["heads", "length"])
def _round_values(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    strides: tl.tuple,
    heads: tl.int32,
    length: tl.int32,
    DIM: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    tile, tiles = _read_tile(x, strides, heads, length, DIM, TILE_D), tl.cdiv(length, _TOKENS)
    channels = (tl.program_id(0) // tiles).to(tl.int64) * TILE_D + tl.arange(0, TILE_D)[None, :]
    scaled = tl.where(magnitude_bits(tile) < 0x7F800000, tl.div_rn(tile, tl.load(scales + channels)), float("nan"))
    starts = (channels * tiles + tl.program_id(0) % tiles) * _TOKENS
    tl.store(codes + starts + tl.arange(0, _TOKENS)[:, None], scaled.to(codes.dtype.element_ty))


def _plan(x: Tensor) -> tuple[int, tuple[object, ...], dict[str, int]]:
    """The tiles of a head, and the arguments that the kernels share. An 8-bit product sums at least 32 channels."""
    _, heads, length, size = x.shape
    options = {"DIM": size, "TILE_D": max(32, triton.next_power_of_2(size)), "num_warps": 4 if size <= 64 else 8}
    return triton.cdiv(length, KEY_TILE), (x.stride(), heads, length), options


def round_to_int8(x: Tensor, by_token: bool) -> tuple[Tensor, Tensor]:
    """BNSD codes, padded with zeros to whole tiles, and a scale for each token or each tile."""
    tiles, sizes, options = _plan(x)
    codes = x.new_empty((*x.shape[:2], tiles * KEY_TILE, options["TILE_D"]), dtype=torch.int8)
    scales = x.new_empty((*x.shape[:2], tiles * KEY_TILE if by_token else tiles), dtype=torch.float32)
    launch(_round_to_int8, x.shape[:2].numel() * tiles, x, codes, scales, *sizes, BY_TOKEN=by_token, **options)
    return codes, scales


def round_values(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Padded likewise, with a scale for each channel. Tokens are contiguous, as an FP8 product needs them."""
    tiles, sizes, options = _plan(x)
    programs, channels = x.shape[:2].numel() * tiles, options["TILE_D"]
    scales = x.new_empty((*x.shape[:2], tiles, channels), dtype=torch.float32)
    launch(_measure_values, programs, x, scales, *sizes, **options)
    scales, codes = scales.amax(2), x.new_empty((*x.shape[:2], channels, tiles * KEY_TILE), dtype=dtype)
    launch(_round_values, programs, x, codes, scales, *sizes, **options)
    return codes.mT, scales

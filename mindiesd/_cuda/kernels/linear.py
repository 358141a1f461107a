"""The kernels of quantised layers. `_linear` defines what they compute. Matrices are contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._attention.tables import pieces
from ..._torch import int_mm
from .. import support
from .launch import launch
from .rounding import FP8_MOST, magnitude_bits, scale_for, to_int8

_SUMS = 2**28  # that cuBLAS writes at once
_BAND = tl.constexpr(8)  # tiles of rows that run together, and so share the weight in L2


@triton.jit
def _round_rows(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, inputs: tl.int32, WIDTH: tl.constexpr) -> None:
    """Reads its row twice, the second time from the cache."""
    first, largest = tl.program_id(0).to(tl.int64) * inputs, tl.zeros([WIDTH], tl.int32)
    for start in range(0, inputs, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        part = tl.load(x + first + columns, columns < inputs, other=0.0).to(tl.float32)
        largest = tl.maximum(largest, magnitude_bits(part))
    scale = scale_for(tl.max(largest, 0, keep_dims=True), 127.0)
    tl.store(scales + tl.program_id(0) + tl.arange(0, 1), scale)
    for start in range(0, inputs, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        part = tl.load(x + first + columns, columns < inputs, other=0.0).to(tl.float32)
        tl.store(codes + first + columns, to_int8(part, scale), columns < inputs)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,  # or None, and then `codes` holds the sums already
    weight_scales: tl.tensor,
    bias: tl.tensor,  # or None
    out: tl.tensor,
    tokens: tl.int32,
    outputs: tl.int32,
    inputs: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    per_band = _BAND * tl.cdiv(outputs, COLUMNS)
    first, place = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(tokens, ROWS) - first, _BAND)
    rows = (first + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if weight is None:
        sums = tl.load(codes + rows * outputs + columns, (rows < tokens) & (columns < outputs), other=0)
    else:
        sums = tl.zeros([ROWS, COLUMNS], tl.int32)
        for start in range(0, inputs, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            real = inner < inputs
            a = tl.load(codes + rows * inputs + inner[None, :], (rows < tokens) & real[None, :], other=0)
            b = tl.load(weight + columns * inputs + inner[:, None], (columns < outputs) & real[:, None], other=0)
            sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    result = sums.to(tl.float32) * tl.load(weight_scales + columns, columns < outputs, other=0.0)
    result *= tl.load(scales + rows, rows < tokens, other=0.0)
    if bias is not None:
        result += tl.load(bias + columns, columns < outputs, other=0.0).to(tl.float32)
    tl.store(out + rows * outputs + columns, result, (rows < tokens) & (columns < outputs))


def multiply_in_int8(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """The sums are scaled on the chip, since in memory they take twice the room of the result."""
    (tokens, inputs), outputs = x.shape, len(weight)
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(tokens, dtype=torch.float32)
    launch(_round_rows, tokens, x, codes, scales, inputs, WIDTH=1024)
    columns, depth = (256, 128) if support.capability(x.device) == 90 and x.element_size() == 2 else (128, 64)
    tiling = {"ROWS": 128, "COLUMNS": columns, "DEPTH": depth, "num_warps": 8, "num_stages": 3}
    # On sm_100 Triton multiplies int8 with Ampere's instructions, so cuBLAS does it where its rules allow.
    by_cublas = support.capability(x.device) == 100 and inputs % 8 == outputs % 8 == 0
    out = x.new_empty(tokens, outputs)
    for rows in pieces(tokens, triton.cdiv(out.numel(), _SUMS) if by_cublas else 1):
        count = rows.stop - rows.start
        left, right = (int_mm(codes[rows], weight.T), None) if by_cublas and count > 16 else (codes[rows], weight)
        programs, tensors = triton.cdiv(count, 128) * triton.cdiv(outputs, columns), (weight_scale, bias, out[rows])
        launch(_multiply, programs, left, scales[rows], right, *tensors, count, outputs, inputs, **tiling)
        del left
    return out


@triton.jit(do_not_specialize=["tokens"])
def _round_groups(
    x: tl.tensor,
    codes: tl.tensor,
    weight_scales: tl.tensor,
    tiles: tl.tensor,
    weight_tiles: tl.tensor,
    tokens: tl.int32,
    outputs: tl.int32,
    inputs: tl.int32,
) -> None:
    """Each program fills one of cuBLAS's tiles, of 128 rows by 4 groups: first those of `x`, then the weight's."""
    across, entries = inputs // 128, tl.arange(0, 512)[:, None]
    of_x = tl.cdiv(tokens, 128) * across
    tile = tl.where(tl.program_id(0) < of_x, tl.program_id(0), tl.program_id(0) - of_x).to(tl.int64)
    rows = tile // across * 128 + entries // 4
    groups = (rows * across + tile % across) * 4 + entries % 4
    places = tile * 512 + entries // 4 % 32 * 16 + entries // 128 * 4 + entries % 4
    if tl.program_id(0) < of_x:
        offsets = groups * 32 + tl.arange(0, 32)[None, :]
        values = tl.load(x + offsets, rows < tokens, other=0.0).to(tl.float32)
        exponent = tl.max(magnitude_bits(values), 1, keep_dims=True) >> 23
        scale = tl.maximum(exponent - 8, 0)
        values *= ((254 - scale) << 23).to(tl.float32, bitcast=True)
        tl.store(codes + offsets, tl.clamp(values, -FP8_MOST, FP8_MOST).to(codes.dtype.element_ty), rows < tokens)
        tl.store(tiles + places, tl.where(exponent == 255, 255, scale).to(tl.uint8))
    else:
        tl.store(weight_tiles + places, tl.load(weight_scales + groups, rows < outputs, other=0))


def round_to_mxfp8(x: Tensor, weight_scale: Tensor, weight_tiles: Tensor | None = None) -> tuple[Tensor, ...]:
    """The codes of `x`, whose width is a multiple of 128, and the scales of both factors as cuBLAS reads them.

    The same launch tiles the weight's scales, unless it is given `weight_tiles` from an earlier call.
    """
    (tokens, inputs), outputs = x.shape, len(weight_scale)
    counts = [triton.cdiv(rows, 128) * (inputs // 128) for rows in (tokens, outputs if weight_tiles is None else 0)]
    codes, tiles = torch.empty_like(x, dtype=torch.float8_e4m3fn), [weight_scale.new_empty(512 * n) for n in counts]
    tiles[1] = tiles[1] if weight_tiles is None else weight_tiles.view(torch.uint8)
    launch(_round_groups, sum(counts), x, codes, weight_scale, *tiles, tokens, outputs, inputs, num_warps=8)
    return codes, *(each.view(torch.float8_e8m0fnu) for each in tiles)

"""Rounds BNSD tensors to 8 bits, with one scale for each tile of tokens and channels.

A scale comes from its tile's finite entries. The others become NaN and spoil no neighbour.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments import warn_once
from .._registry import register_step
from .groups import by_heads
from .tables import count_blocks

FP8 = torch.float8_e4m3fn
SCALED_CHANNELS = 128  # as in csrc/ops/attention.h
_MOST = {FP8: 448, torch.int8: 127}


class Format(NamedTuple):
    dtype: torch.dtype  # FP8 or int8
    tokens: int  # of a tile
    channels: int = SCALED_CHANNELS


def say_it_gains_no_speed() -> None:
    warn_once(
        "this device has no 8-bit attention kernel for this precision and block size, so it only imitates the "
        "rounding: that shows the error and gains no speed"
    )


def _largest(x: Tensor, size: int, axis: int) -> Tensor:
    """Of each stretch along an axis counted from the end."""
    size = min(size, x.shape[axis])
    if missing := -x.shape[axis] % size:
        x = pad(x, (0, 0) * (-1 - axis) + (0, missing))
    return x.unflatten(axis, (-1, size)).amax(axis)


def _for_each_entry(scale: Tensor, form: Format, shape: Sequence[int]) -> Tensor:
    for axis, size in ((-2, form.tokens), (-1, form.channels)):
        if 1 < scale.shape[axis] < shape[axis]:
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scale


def _scaled(x: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """The float32 entries, yet to be rounded, and the scales."""
    x, most = x.float().nan_to_num(torch.nan, torch.nan, torch.nan), _MOST[form.dtype]
    scale = _largest(_largest(x.abs().nan_to_num_(0), form.channels, -1), form.tokens, -2) / most
    return x.div_(_for_each_entry(scale.masked_fill(scale == 0, 1), form, x.shape)).clamp_(-most, most), scale


def round_to_fp8_(x: Tensor) -> Tensor:
    """Without the dtype, which A2 and A3 lack: a large enough addend pushes out all but three bits of the fraction."""
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2**-6)
    return x.add_(power, alpha=1.5 * 2**20).sub_(power, alpha=1.5 * 2**20)


def rounded(x: Tensor, form: Format) -> Tensor:
    """The values that an 8-bit kernel would compute with, in the dtype of `x`."""

    def of_heads(part: Tensor) -> list[Tensor]:
        entries, scale = _scaled(part, form)
        entries = round_to_fp8_(entries) if form.dtype == FP8 else entries.round_()
        return [entries.mul_(_for_each_entry(scale, form, part.shape)).to(x.dtype)]

    return by_heads(of_heads, x)[0]


def _empty_quantised(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    tiles = count_blocks(x.shape[2], block), count_blocks(x.shape[3], SCALED_CHANNELS)
    return x.new_empty(x.shape, dtype=FP8), x.new_empty((*x.shape[:2], *tiles), dtype=torch.float32)


def quantize_blocks(x: Tensor, block: int) -> tuple[Tensor, ...]:
    """FP8 codes, and the float32 scale of each `block` tokens by SCALED_CHANNELS channels."""

    def of_heads(part: Tensor) -> list[Tensor]:
        entries, scale = _scaled(part, Format(FP8, block))
        return [entries.to(FP8), scale]

    return tuple(y.contiguous() for y in by_heads(of_heads, x)) if x.numel() else _empty_quantised(x, block)


def _dequantised(block: int, codes: Tensor, scale: Tensor) -> list[Tensor]:
    return [codes.float().mul_(_for_each_entry(scale, Format(FP8, block), codes.shape)).bfloat16()]


def _empty_dequantised(codes: Tensor, *_: Any) -> Tensor:
    return codes.new_empty(codes.shape, dtype=torch.bfloat16)


def dequantize_blocks(codes: Tensor, scale: Tensor, block: int) -> Tensor:
    """Its inverse, in bfloat16, for the attention kernels that take no FP8."""
    say_it_gains_no_speed()
    if not codes.numel():
        return _empty_dequantised(codes)
    return by_heads(functools.partial(_dequantised, block), codes, scale)[0].contiguous()


def refuse_gradient(*_: Any) -> NoReturn:
    raise RuntimeError("FP8 tensors and their scales have no gradient; use sparse_attention(precision='fp8') to train")


register_step("quantize_blocks", quantize_blocks, _empty_quantised, refuse_gradient)
register_step("dequantize_blocks", dequantize_blocks, _empty_dequantised)

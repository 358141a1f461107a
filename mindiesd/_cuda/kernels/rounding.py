"""Rounding to 8 bits, for the kernels of attention and of layers."""

import triton
import triton.language as tl

from ..._attention.mix import TINY

_TINY, FP8_MOST = tl.constexpr(TINY), tl.constexpr(448.0)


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

"""`x @ weight.T + bias`, with both factors in MXFP8: FP8 values, of which every 32 in a row share a power of two.

`x` is `[M, K]`, and gives the result its dtype. `weight` holds the bits of `float8_e4m3fn` as int8. `weight_scale` is
uint8 `[N, ceil(K / 32)]`, where `b` means `2 ** (b - 127)` and 255 means NaN. `bias` is `[N]`, in float32 or, on
CUDA, the dtype of `x`.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .._arguments import call_checked, warn_once
from .._attention.tables import count_blocks, pieces
from .._registry import register_step
from .int8 import empty_product

GROUP, NAN_SCALE = 32, 255
_LARGEST, _LARGEST_EXPONENT = 448, 8  # of FP8
_FRACTION_BITS = 23  # of float32
_ELEMENTS = 2**24  # of a piece


def _in_groups(x: Tensor) -> Tensor:
    return (pad(x, (0, -x.shape[1] % GROUP)) if x.shape[1] % GROUP else x).unflatten(1, (-1, GROUP))


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales of a matrix. A group that is not finite gets the scale NaN."""
    groups = _in_groups(x)
    largest = groups.abs().amax(2).float()
    scale = ((largest.view(torch.int32) >> _FRACTION_BITS) - _LARGEST_EXPONENT).clamp_(min=0)
    reciprocal = ((254 - scale) << _FRACTION_BITS).view(torch.float32)
    values = (groups * reciprocal[..., None]).float().clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    scale = scale.masked_fill_(~largest.isfinite(), NAN_SCALE).to(torch.uint8)
    return values.view(torch.int8).flatten(1)[:, : x.shape[1]].contiguous(), scale


def dequantize(values: Tensor, scale: Tensor) -> Tensor:
    powers = (scale.float() - 127).exp2_().masked_fill_(scale == NAN_SCALE, torch.nan)
    groups = _in_groups(values).view(torch.float8_e4m3fn).float().mul_(powers[..., None])
    return groups.flatten(1)[:, : values.shape[1]]


def by_dequantizing(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    if len(x):  # an empty call comes here on a GPU that has the kernel too
        warn_once(
            f"W8A8_MXFP8 layers have no 8-bit kernel here ({x.device.type}), so they dequantise at each call. "
            "That saves memory and shows the error, but is slower than a float layer"
        )
    # bfloat16 holds every dequantised value exactly. A CPU may lack the instructions for it.
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 and not x.is_cpu else torch.float32
    out, weight = empty_product(x, weight), dequantize(weight, weight_scale).to(dtype)
    for rows in pieces(len(x), count_blocks(len(x) * max(weight.shape), _ELEMENTS)):
        rounded = dequantize(*quantize(x[rows].contiguous())).to(dtype)
        out[rows] = linear(rounded, weight, None if bias is None else bias.to(dtype))
    return out


def product(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    bias = bias if bias is None or x.is_cuda else bias.float()
    return call_checked(torch.ops.mindiesd_internal.linear_mxfp8.default, x, weight, weight_scale, bias)


register_step("linear_mxfp8", by_dequantizing, empty_product)

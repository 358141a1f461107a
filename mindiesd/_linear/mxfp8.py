"""`x @ weight.T + bias`, with both factors in MXFP8: FP8 values, of which every 32 in a row share a power of two.

`x` is `[M, K]`, and gives the result its dtype. `weight` holds the bits of `float8_e4m3fn` as int8. `weight_scale` is
uint8 `[N, ceil(K / 32)]`, where `b` means `2 ** (b - 127)` and 255 means NaN. `bias` is float32 `[N]`.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .._arguments import call_checked, warn_once
from .._attention.tables import count_blocks, pieces
from .._registry import register_step
from .._torch import scaled_mm, without_autocast
from .int8 import empty_product

GROUP, NAN_SCALE = 32, 255
_LARGEST, _LARGEST_EXPONENT = 448, 8  # of FP8
_FRACTION_BITS = 23  # of float32
_ELEMENTS = 2**24  # of a piece
_library = torch.library.Library("mindiesd_internal", "IMPL")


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


def _by_dequantizing(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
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


def as_cublas_tiles(scale: Tensor) -> Tensor:
    """cuBLAS reads scales in tiles of 128 rows by 4 groups, and in each tile interleaves four stretches of 32 rows."""
    padded = pad(scale, (0, -scale.shape[1] % 4, 0, -len(scale) % 128))
    tiles = padded.reshape(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(torch.float8_e8m0fnu)


def _on_cuda(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    has_kernel = torch.cuda.get_device_capability(x.device)[0] >= 10 and torch.version.hip is None  # Blackwell
    with without_autocast():
        if not (has_kernel and x.dtype == torch.bfloat16 and len(x) and x.shape[1] % 128 == len(weight) % 16 == 0):
            return _by_dequantizing(x, weight, weight_scale, bias)
        values, scale = quantize(x.contiguous())
        factors = values.view(torch.float8_e4m3fn), weight.contiguous().view(torch.float8_e4m3fn).T
        scales = as_cublas_tiles(scale), as_cublas_tiles(weight_scale)
        return scaled_mm(*factors, *scales, bias=None if bias is None else bias.to(x.dtype), out_dtype=x.dtype)


def product(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.float()
    return call_checked(torch.ops.mindiesd_internal.linear_mxfp8.default, x, weight, weight_scale, bias)


register_step("linear_mxfp8", _by_dequantizing, empty_product)
_library.impl("linear_mxfp8", _on_cuda, "CUDA")

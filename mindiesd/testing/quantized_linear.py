"""The records of the quantised layers' products, and their rounding from its definition."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .record import Arguments, Draw
from .rounding import nearest_e4m3
from .step import Step

_ROWS, _OUTPUTS, _INPUTS = 5, 11, 72


def rounded_to_int8(x: Tensor) -> Tensor:
    """The quotient is taken in float32, as the definition says, because that decides ties."""
    step = x.float().abs().amax(-1, keepdim=True) / 127
    return torch.where(step == 0, 0, (x.float() / step).round().double() * step)


def rounded_to_mxfp8(x: Tensor) -> Tensor:
    def rounded(group: Tensor) -> Tensor:
        power = 2 ** (group.abs().amax(-1, keepdim=True).log2().floor() - 8).clamp(min=-127)
        return nearest_e4m3(group / power) * power

    return torch.cat([rounded(group) for group in x.double().split(32, -1)], -1)


def as_cublas_tiles(scale: Tensor) -> Tensor:
    """cuBLAS reads scales in tiles of 128 rows by 4 groups, and in each tile interleaves four stretches of 32 rows."""
    padded = pad(scale, (0, -scale.shape[1] % 4, 0, -len(scale) % 128))
    return padded.reshape(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()


def _sample(draw: Draw, weight: Tensor, weight_scale: Tensor) -> Arguments:
    bias = draw(len(weight), dtype=torch.float32)
    return {"x": draw(_ROWS, weight.shape[1]), "weight": weight, "weight_scale": weight_scale, "bias": bias}


def _int8_sample(draw: Draw) -> Arguments:
    weight = (draw(_OUTPUTS, _INPUTS).tanh() * 127).to(torch.int8)
    return _sample(draw, weight, draw(_OUTPUTS, 1, dtype=torch.float32).abs() / 256)


def _mxfp8_sample(draw: Draw) -> Arguments:
    """Its sizes are such that Blackwell's kernel takes it."""
    weight = (draw(16, 128) * 64).to(torch.float8_e4m3fn).view(torch.int8)
    return _sample(draw, weight, (draw(16, 4) + 120).to(torch.uint8))


def _mxfp8_product(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor) -> Tensor:
    powers = 2 ** (weight_scale.double() - 127).repeat_interleave(32, 1)
    return linear(rounded_to_mxfp8(x), weight.view(torch.float8_e4m3fn).double() * powers, bias)


QUANTIZED_LINEAR = (
    Step(
        "linear_int8",
        _int8_sample,
        lambda x, weight, weight_scale, bias: linear(rounded_to_int8(x), weight * weight_scale, bias),
    ),
    Step("linear_mxfp8", _mxfp8_sample, _mxfp8_product, needs_fp8=True),
)

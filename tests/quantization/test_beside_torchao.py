"""torchao's opinion on the rounding."""

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

from mindiesd._linear import int8 as linear_int8
from mindiesd._linear import mxfp8 as linear_mxfp8
from mindiesd.testing.quantized_linear import as_cublas_tiles

from .toys import tokens

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def rows_of_many_sizes(dtype):
    return tokens(41, 256, dtype=dtype) ** 3 * torch.logspace(-20, 20, 41, dtype=dtype)[:, None]


@each_dtype
def test_int8(dtype):
    x, row = rows_of_many_sizes(dtype), (1, 256)
    scale, zero = choose_qparams_affine(x.float(), MappingType.SYMMETRIC, row, torch.int8, -127, 127, eps=1e-37)
    values, our_scale = linear_int8.quantize(x)
    torch.testing.assert_close(our_scale.flatten(), scale.flatten(), rtol=1e-7, atol=0)
    differs = values != quantize_affine(x.float(), row, scale, zero, torch.int8, -127, 127)
    # It multiplies by the reciprocal, which moves some ties.
    assert (((x / our_scale)[differs].frac().abs() - 0.5).abs() < 1e-4).all()


@each_dtype
def test_mxfp8(dtype):
    scale, values = to_mx(rows_of_many_sizes(dtype), torch.float8_e4m3fn, 32)
    ours = linear_mxfp8.quantize(rows_of_many_sizes(dtype))
    assert torch.equal(ours[0], values.view(torch.int8))
    assert torch.equal(ours[1], scale.view(torch.uint8))
    assert torch.equal(linear_mxfp8.dequantize(*ours), to_dtype(values, scale, values.dtype, 32, torch.float32))


@pytest.mark.parametrize("shape", [(1, 4), (128, 8), (300, 9)])
def test_the_order_of_scales_for_cublas(shape):
    scale = (tokens(*shape) * 20 + 128).to(torch.uint8)
    assert torch.equal(as_cublas_tiles(scale), to_blocked(scale))

"""The 8-bit kernels beside their plain forms. They run in the interpreter, and on a GPU."""

import math

import torch

from mindiesd._attention.attend_8bit import attend_8bit
from mindiesd._attention.tables import BlockTables
from mindiesd._cuda import support
from mindiesd._cuda.kernels.linear import round_to_mxfp8
from mindiesd._linear import int8, mxfp8
from mindiesd.testing.quantized_linear import as_cublas_tiles
from mindiesd.testing.record import Draw, find_operator, to_device

from .workloads import as_on_cuda

# The dtype, head size, block, scale, and whether there are means.
ATTENTION = {
    "ragged": (torch.bfloat16, 40, 128, 0.3, False),
    "means_and_a_negative_scale": (torch.float16, 16, 64, -0.4, True),
    "huge_scores": (torch.float32, 8, 192, 1e9, False),
    "zero_scale": (torch.float16, 8, 128, 0.0, False),
}
# The dtype, head size, and keys in a pooled block.
REORDERING = [(torch.bfloat16, 40, None), (torch.float16, 16, 192)]
INT8_LAYERS = [(torch.bfloat16, 131, 72, 259, True), (torch.float32, 5, 1100, 3, False)]


def check_attention(name, device):
    dtype, size, block, scale, has_means = ATTENTION[name]
    draw, blocks = Draw(dtype), [math.ceil(tokens / block) for tokens in (70, 150)]
    q, k, v = (draw(2, tokens, heads, size).transpose(1, 2) for tokens, heads in ((70, 2), (150, 1), (150, 1)))
    k[:, :, 64:128] *= 3
    q[0, 0, 5, 0], k[1, 0, 140, 1], v[0, 0, 3, 2] = math.inf, math.nan, math.inf
    mask = draw(2, 2, *blocks) > -0.5
    mask[0, 0, 0, 0], mask[1, 1, 0] = True, False
    means = (draw(2, 1, 5, size), draw(2, 1, 5, size), draw(2, 1, 5).float(), draw(2, 1, size, size).float() / 8)
    arguments = {"query": q, "key": k, "value": v, "blocks": mask, "counts": None}
    arguments |= zip(("key_means", "value_means", "bias", "slope"), means if has_means else [None] * 4, strict=True)
    arguments |= {"block": block, "scale": scale, "precision": "mix", "rotate": False}
    found = as_on_cuda("mindiesd_internal::attend_8bit")(**to_device(arguments, device)).cpu().double()
    plain = find_operator("mindiesd_internal::attend_8bit")(**arguments).double()
    assert torch.equal(found.isfinite(), plain.isfinite())
    assert 0.3 < plain.isfinite().float().mean() < 1
    has_fp8 = (support.capability(torch.device(device)) or 0) >= 89
    error = (found - plain).nan_to_num().norm() / plain.nan_to_num().norm()
    assert error < (0.002 if has_fp8 else 0.04)


def check_rounding_while_reordering(dtype, size, k_block, device):
    draw = Draw(dtype)
    half = (8 * draw(2, 2, 105, size)).round() / 8  # in opposite pairs, so that the mean is exact in any order
    q, k, v = draw(2, 40, 4, size).transpose(1, 2), 2 + torch.cat([half, -half], 2), draw(2, 2, 210, size) ** 3
    v[0, 0, 3, 2], v[1, 1, :, 5] = math.inf, 0
    sources = {"q_source": draw(40).float().argsort().int(), "k_source": draw(2, 2, 210).float().argsort().int()}
    arguments = {"query": q, "key": k, "value": v, **sources, "q_block": 32, "k_block": k_block, "rounds": True}
    found = as_on_cuda("mindiesd_internal::reorder_operands")(**to_device(arguments, device))
    for ours, plain in zip(found, find_operator("mindiesd_internal::reorder_operands")(**arguments), strict=True):
        if plain.dtype == torch.float8_e4m3fn:  # Ampere rounds less
            step = 0 if ours.dtype == plain.dtype else 1 / 15
            torch.testing.assert_close(ours.cpu().float(), plain.float(), rtol=step, atol=step / 50, equal_nan=True)
        else:
            torch.testing.assert_close(ours.cpu(), plain)


def check_the_end_of_float16(device):
    q, k = Draw(torch.float16)(2, 1, 1, 60, 8).to(device)
    v = torch.full_like(k, 65504)
    out = attend_8bit(q, k, v, BlockTables(), block=64, scale=1.0, precision="mix", rotate=False)
    torch.testing.assert_close(out, v, rtol=0.03, atol=0)


def _rows(dtype, tokens, inputs):
    x = Draw(dtype)(tokens, inputs) ** 3
    x[0], x[1, 5], x[2, -1], x[3] = 0, math.nan, -math.inf, torch.arange(inputs) % 255 / 2 - 63.5
    x[3, 0] = 127  # so that half of this row are ties
    return x


def check_int8_layer(dtype, tokens, inputs, outputs, has_bias, device):
    x, (weight, scale) = _rows(dtype, tokens, inputs), int8.quantize(Draw(dtype)(outputs, inputs))
    arguments = {"x": x.T.contiguous().T, "weight": weight, "weight_scale": scale}
    arguments["bias"] = Draw(dtype)(outputs, 2)[:, 0] if has_bias else None
    found = as_on_cuda("mindiesd_internal::linear_int8")(**to_device(arguments, device)).cpu()
    plain = find_operator("mindiesd_internal::linear_int8")(**arguments)
    assert not found[1:3].isfinite().any()
    found[1:3] = plain[1:3] = 0
    torch.testing.assert_close(found, plain)


def check_mxfp8_rounding(device):
    x, weight_scale = _rows(torch.bfloat16, 131, 256), (Draw(torch.float32)(144, 8) * 20 + 128).to(torch.uint8)
    x[4] *= 1e-37
    codes, *tiles = (y.view(torch.uint8).cpu() for y in round_to_mxfp8(x.to(device), weight_scale.to(device)))
    plain, scale = mxfp8.quantize(x)
    is_finite = (scale != mxfp8.NAN_SCALE).repeat_interleave(mxfp8.GROUP, 1)
    assert torch.equal(codes[is_finite], plain.view(torch.uint8)[is_finite])
    assert all(map(torch.equal, tiles, map(as_cublas_tiles, (scale, weight_scale))))

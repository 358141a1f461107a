"""`fa_block_quant_preprocess`, and its results as the inputs of block-sparse attention."""

import pytest
import torch

from mindiesd import ParametersInvalid, ops
from mindiesd.layers.flash_attn.sparse_flash_attn_rf_v3 import rain_fusion_attention_v3
from mindiesd.layers.quant.block_quant import fa_block_quant_preprocess
from mindiesd.testing.record import Draw, to_device
from mindiesd.testing.rounding import quantise

from ..helpers import has_fp8

FP8, NAMES = torch.float8_e4m3fn, ("query", "key", "value")


def fp8_call(size=64):
    """Its arguments, and the result in float64. The blocks' magnitudes differ, so a wrong scale shows."""
    draw, arguments, exact = Draw(torch.float32), {"block_shape": [128, 256], "scale_value": 0.1}, []
    for name, heads, tokens, block in zip(NAMES, (4, 2, 2), (140, 530, 530), (128, 256, 256), strict=True):
        codes, scale, values = quantise(draw(2, heads, tokens, size) * (1 + torch.arange(tokens)[:, None] / 300), block)
        arguments |= {name: codes.to(FP8), f"{name[0]}_dequant_scale": scale.float()}
        exact.append(values.repeat_interleave(4 // heads, 1))
    mask = arguments["block_sparse_mask"] = (draw(2, 4, 2, 3) > 0) | torch.eye(2, 3, dtype=torch.bool)
    seen = mask.repeat_interleave(128, 2).repeat_interleave(256, 3)[:, :, :140, :530]
    scores = (exact[0] @ exact[1].mT * 0.1).masked_fill(~seen, -torch.inf)
    return arguments, scores.softmax(3) @ exact[2], scores.logsumexp(3, keepdim=True)


def assert_near(out, exact):
    assert out.dtype == torch.bfloat16
    assert (out.cpu() - exact).norm() < 0.008 * exact.norm()


@pytest.mark.parametrize(("layout", "block", "size"), [("BNSD", 128, 64), ("BSND", 256, 130), ("BSND", 512, 8)])
def test_block_quantisation(layout, block, size, device):
    x = Draw(torch.bfloat16)(2, 2, 300, size)
    x[1, 0, :block] = 0
    given = x.to(device).transpose(layout.index("S"), 2)
    if not has_fp8(device):
        with pytest.raises(ParametersInvalid, match="need an Ascend 950"):
            fa_block_quant_preprocess(given, block, layout=layout)
        return
    codes, scale = fa_block_quant_preprocess(given, block, layout=layout)
    assert (codes.dtype, codes.is_contiguous(), scale.dtype) == (FP8, True, torch.float32)
    exact_codes, exact_scale, _ = quantise(x, block)
    torch.testing.assert_close(scale.cpu().double(), exact_scale, rtol=2e-7, atol=0)
    assert (codes.cpu().double() != exact_codes).float().mean() <= 0.002 * (device == "cuda")


@pytest.mark.npu
def test_torch_npus_own_constant():
    import torch_npu

    x = Draw(torch.float16)(1, 1, 4, 4)
    assert fa_block_quant_preprocess(x, dst_type=torch_npu.float8_e4m3fn)[0].dtype == FP8
    with pytest.raises(ParametersInvalid, match="dst_type"):
        fa_block_quant_preprocess(x, dst_type=torch_npu.hifloat8)


def test_a_number_that_is_not_finite_becomes_nan_alone(device):
    x = Draw(torch.float16)(1, 1, 9, 4)
    x[0, 0, 1, 1], x[0, 0, 2, 2] = torch.nan, -torch.inf
    if not has_fp8(device):
        with pytest.raises(ParametersInvalid, match="need an Ascend 950"):
            fa_block_quant_preprocess(x.to(device))
        return
    codes, scale = (y.cpu() for y in fa_block_quant_preprocess(x.to(device)))
    assert torch.equal((codes.float() * scale).isnan(), ~x.isfinite())


def test_no_tokens():
    assert [list(x.shape) for x in fa_block_quant_preprocess(torch.ones(2, 3, 0, 8))] == [[2, 3, 0, 8], [2, 3, 0, 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_tensor": torch.ones(2, 2, 2)}, "4 dimensions"),
        ({"input_tensor": torch.ones(1, 1, 1, 1, dtype=torch.int8)}, "got torch.int8"),
        ({"input_tensor": torch.ones(1).expand(1, 2**20, 2**20, 1)}, r"fewer than 2\^34"),
        ({"block_size": 0}, "block_size"),
        ({"dst_type": torch.float8_e5m2}, "got torch.float8_e5m2"),
        ({"layout": "TND"}, "layout"),
    ],
)
def test_bad_arguments_of_block_quantisation(change, message):
    with pytest.raises(ParametersInvalid, match=message):
        fa_block_quant_preprocess(**{"input_tensor": torch.ones(1, 1, 1, 1)} | change)


@pytest.mark.parametrize("size", [64, 40])
def test_attention_over_fp8_operands(size, device):
    arguments, exact, exact_lse = fp8_call(size)
    arguments = to_device(arguments, device)
    if not has_fp8(device):
        with pytest.raises(ParametersInvalid, match="need an Ascend 950"):
            ops.block_sparse_attention(**arguments)
        return
    out, lse = ops.block_sparse_attention(**arguments, softmax_lse_flag=1)
    assert_near(out, exact)
    torch.testing.assert_close(lse.cpu().double(), exact_lse, rtol=0, atol=0.03)
    del arguments["block_shape"]
    assert torch.equal(rain_fusion_attention_v3(scale=arguments.pop("scale_value"), **arguments), out)


def test_wide_heads_have_two_scales():
    arguments, exact, _ = fp8_call(136)
    assert_near(ops.block_sparse_attention(**arguments)[0], exact)


def test_autocast_leaves_them_alone():
    arguments, exact, _ = fp8_call()
    with torch.autocast("cpu", torch.float16):
        assert_near(ops.block_sparse_attention(**arguments)[0], exact)


@pytest.mark.parametrize("dynamic", [False, True])
def test_they_compile(dynamic):
    def call(x, mask):
        (q, q_scale), (k, k_scale) = (fa_block_quant_preprocess(x, block, layout="BSND") for block in (128, 256))
        scales = {"q_dequant_scale": q_scale, "k_dequant_scale": k_scale, "v_dequant_scale": k_scale}
        return rain_fusion_attention_v3(q, k, k, mask, input_layout="BSND", **scales).view(torch.bfloat16)

    torch.compiler.reset()
    arguments = Draw(torch.float32)(2, 300, 2, 8), torch.ones(2, 2, 3, 2, dtype=torch.int8)
    compiled = torch.compile(call, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert torch.equal(compiled(*arguments), call(*arguments))


def test_they_have_no_gradient():
    arguments = fp8_call()[0]
    arguments["v_dequant_scale"].requires_grad_()
    scale = fa_block_quant_preprocess(torch.ones(1, 1, 1, 1, requires_grad=True))[1]
    for result in (scale, ops.block_sparse_attention(**arguments)[0]):
        with pytest.raises(RuntimeError, match="have no gradient"):
            result.sum().backward()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda a: {"k_dequant_scale": None}, "k_dequant_scale is needed"),
        (lambda a: {"value": a["value"].bfloat16()}, "value must have query's dtype"),
        (lambda a: {name: a[name].bfloat16() for name in NAMES}, "q_dequant_scale must be None"),
        (lambda a: {name: a[name].float().to(torch.float8_e5m2) for name in NAMES}, "got Float8_e5m2"),
        (lambda a: {"block_shape": [128, 128]}, r"k_dequant_scale must be float32 of shape \[2, 2, 5, 1\]"),
        (lambda a: {"v_dequant_scale": a["v_dequant_scale"].half()}, "v_dequant_scale must be float32"),
        (
            lambda a: {n: a[n][0].transpose(0, 1) for n in NAMES} | {"q_input_layout": "TND", "kv_input_layout": "TND"},
            "must be 'BNSD'",
        ),
    ],
)
def test_bad_fp8_operands(edit, message):
    arguments = fp8_call(8)[0]
    with pytest.raises(ParametersInvalid, match=message):
        ops.block_sparse_attention(**arguments | edit(arguments))

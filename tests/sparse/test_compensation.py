import pytest
import torch
import torch.nn.functional as F

from mindiesd import sparse_attention
from mindiesd._attention import means
from mindiesd.testing.accuracy import assert_accurate

from . import reference
from .test_sparse_attention import CALLS, operands, tokens_and_clips

SMALL_BLOCKS = {"latent_shape_q": (3, 9, 10), "txt_len": 3, "block_size": 45}


def uneven_operands(q_tokens, k_tokens, dtype):
    """Keys whose spread differs from block to block, so that it decides the selection."""
    q, k, v = operands(q_tokens, k_tokens, torch.float32)
    return [x.to(dtype) for x in (q, k * (1 + torch.arange(k_tokens).div(90).sin()[:, None] / 2), v)]


def plain_formula(q, k, options):
    q_clips, k_clips = (tokens_and_clips(options, side)[1] for side in "qk")
    scale, block = options.get("scale", 48**-0.5), options.get("block_size", 128)
    settings = (options["sparsity"], scale, block, options.get("protect_first_frame", True))
    mask = reference.token_mask(q, k.repeat_interleave(2, 1), q_clips, k_clips, *settings, compensate=True)
    assert not mask.all()

    def attend(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return reference.compensated_attention(q, k, v, mask, k_clips, block, scale, q.dtype)

    return attend


def check_call(options, layout, device, dtype=torch.float16, function=sparse_attention):
    options = {"sparse_type": "rf_v2", "sparsity": 0.7, "input_layout": layout, "compensate": True} | options
    q, k, v = uneven_operands(*(tokens_and_clips(options, side)[0] for side in "qk"), dtype)
    axis, plain = layout.index("S"), plain_formula(q, k, options)
    out = function(*(x.to(device).transpose(axis, 2) for x in (q, k, v)), **options)
    assert (out.dtype, out.is_contiguous()) == (dtype, True)
    assert_accurate(out.transpose(axis, 2), plain(q.double(), k.double(), v.double()), plain(q, k, v))


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("one_token", "spans")])
def test_matches_the_reference(name, device):
    check_call(CALLS[name], "BSND" if len(name) % 2 else "BNSD", device)


@pytest.mark.parametrize(
    "options",
    [
        SMALL_BLOCKS | {"scale": 0.0},
        SMALL_BLOCKS | {"block_size": 7},
        {"latent_shape_q": (1, 8, 40), "latent_shape_k": (1, 40, 110), "block_size": 200, "protect_first_frame": False},
    ],
    ids=["zero_scale", "blocks_smaller_than_a_group", "more_groups_than_a_tile"],
)
def test_odd_settings(options):
    check_call(options, "BNSD", "cpu", torch.float32)


@pytest.mark.parametrize("sparsity", [0, 1])
def test_it_is_exact_when_each_group_has_one_key(sparsity, device):
    q, k, v = operands(512, 16)
    k, v = k.repeat_interleave(32, 2), operands(512, 512)[2]
    grid = {"latent_shape_q": (8, 8, 8), "protect_first_frame": False}
    out = sparse_attention(
        *(x.to(device) for x in (q, k, v)), sparse_type="rf_v2", sparsity=sparsity, compensate=True, **grid
    )
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True)
    assert_accurate(out, exact, F.scaled_dot_product_attention(q, k, v, enable_gqa=True))


@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
def test_gradients(layout, device, monkeypatch):
    monkeypatch.setattr(means, "_SCORES_PER_STEP", 20000)
    options = {"sparse_type": "rf_v2", "sparsity": 0.7, "latent_shape_q": (4, 9, 13), "txt_len": 7}
    options |= {"block_size": 45} if layout == "BSND" and device != "npu" else {}
    (q, k, v), axis = uneven_operands(475, 475, torch.float16), layout.index("S")

    def gradients(attend, dtype, device="cpu"):
        leaves = [x.to(device, dtype, copy=True).requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(attend(*leaves), leaves, q.flip(2).to(device, dtype))

    def ours(*qkv):
        laid_out = (x.transpose(axis, 2) for x in qkv)
        return sparse_attention(*laid_out, input_layout=layout, compensate=True, **options).transpose(axis, 2)

    expected = (gradients(plain_formula(q, k, options), dtype) for dtype in (torch.float64, torch.float16))
    for results in zip(gradients(ours, torch.float16, device), *expected, strict=True):
        assert_accurate(*results)


def test_compiles_whole(device):
    layout, dynamic = ("BNSD", True) if device == "cpu" else ("BSND", False)
    torch.compiler.reset()
    compiled = torch.compile(sparse_attention, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    check_call(CALLS["text_and_ragged_grid"], layout, device, function=compiled)

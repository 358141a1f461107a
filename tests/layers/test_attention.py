import pytest
import torch

from mindiesd import ParametersInvalid, attention_forward, attention_forward_varlen
from mindiesd.layers.flash_attn.sparse_flash_attn_rf_v3 import rain_fusion_attention_v3

from ..helpers import LargestTensor
from .reference import assert_attention, draw


def operands(device, queries=20, keys=24, size=16):
    return [
        draw(2, n, heads, size, seed=i).to(device) for i, (n, heads) in enumerate([(queries, 4), (keys, 2), (keys, 2)])
    ]


@pytest.mark.parametrize("causal", [{}, {"causal": True}, {"is_causal": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.bool, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(24,), (20, 24), (2, 1, 1, 24), (2, 1, 20, 1), (2, 4, 20, 24)], ids=str)
def test_masks(shape, kind, causal, device):
    q, k, v = operands(device)
    keep = draw(*shape) > -0.3
    bias = draw(*shape, seed=1).float().masked_fill(~keep, -torch.inf) if kind == torch.float32 else None
    out = attention_forward(q, k, v, (keep.to(kind) if bias is None else bias).to(device), **causal)
    assert_attention(out, q, k, v, keep & torch.ones(20, 24, dtype=torch.bool).tril(0 if causal else 99), bias)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("scale", [1, -0.5, 0.0])
def test_head_first_scale_and_causal(scale, fused, device):
    q, k, v = operands(device)
    out = attention_forward(*(x.transpose(1, 2) for x in (q, k, v)), None, scale, fused, True, causal=True)
    assert_attention(out.transpose(1, 2), q, k, v, torch.ones(20, 24, dtype=torch.bool).tril(), scale=scale)


def test_a_mask_and_causal_over_several_chunks(device):
    q, k, v = operands(device, 1100, 1100, 8)
    keep = draw(1100, 1100) > -1
    assert_attention(attention_forward(q, k, v, keep.to(device), causal=True), q, k, v, keep.tril())


@pytest.mark.parametrize("expanded", [False, True])
def test_a_padding_mask_is_never_made_square(expanded):
    q, k, v = operands("cpu", 512, 512)
    keep = (torch.arange(512) < 400).expand(2, 1, 512 if expanded else 1, 512)
    with LargestTensor() as seen:
        attention_forward(q, k, v, keep)
    assert seen.elements <= q.numel()


@pytest.mark.parametrize("causal", [False, True])
def test_varlen(causal, device):
    q, k, v = (x[0] for x in operands(device))
    bounds_q, bounds_k = [0, 5, 5, 12, 17, 20], [0, 9, 11, 18, 18, 24]
    bounds = (bounds_q, torch.tensor(bounds_k, dtype=torch.int32).to(device))
    out = attention_forward_varlen(q, k, v, *bounds, 7, 9, causal=causal, deterministic=False, window_size=(-1, -1))
    keep = torch.zeros(20, 24, dtype=torch.bool)
    for a, b, c, d in zip(bounds_q, bounds_q[1:], bounds_k, bounds_k[1:], strict=False):
        keep[a:b, c:d] = torch.ones(b - a, d - c).tril(d - c - (b - a) if causal else 99)
    assert_attention(out[None], q[None], k[None], v[None], keep)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": None}, "query must be a tensor"),
        ({"key": torch.zeros(2, 3, 4)}, "key must have 4 dimensions"),
        ({"attn_mask": [1]}, "attn_mask must be a tensor"),
        ({"attn_mask": torch.ones(3, 24)}, "attn_mask must broadcast"),
        ({"fused": 1}, "fused must be a bool"),
        ({"scale": "big"}, "scale must be a number"),
        ({"opt_mode": "fast"}, "opt_mode must be one of"),
        ({"opt_mode": "manual", "op_type": "flash"}, "op_type must be one of"),
        ({"opt_mode": "manual", "layout": "TND"}, "layout must be one of"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ParametersInvalid, match=message):
        attention_forward(**dict(zip(("query", "key", "value"), operands("cpu"), strict=True)) | change)


@pytest.mark.parametrize(
    "change",
    [
        {"dropout_p": 0.1},
        {"window_size": (4, 4)},
        {"softcap": 30.0},
        {"alibi_slopes": torch.ones(4)},
        {"return_attn_probs": True},
        {"block_table": torch.ones(1)},
        {"cu_seqlens_q": [5, 15]},
        {"cu_seqlens_q": [0, 30, 20]},
        {"cu_seqlens_k": [0, 4, 24]},
        {"q": torch.zeros(2, 2)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_varlen_arguments(change):
    arguments = dict(zip("qkv", (x[0] for x in operands("cpu")), strict=True))
    with pytest.raises(ParametersInvalid, match=rf"invalid\. {next(iter(change))} "):
        attention_forward_varlen(**arguments | {"cu_seqlens_q": [0, 20], "cu_seqlens_k": [0, 24]} | change)


def test_v3_in_bsnd_with_grouped_heads_and_uneven_blocks(device):
    q, k, v = operands(device, 100, 300)
    mask = draw(2, 4, 2, 3) > -0.5
    settings = {"input_layout": "BSND", "block_size_q": 64, "block_size_kv": 128, "head_num": 4}
    out = rain_fusion_attention_v3(q, k, v, mask.to(device, torch.int8), **settings)
    assert_attention(out, q, k, v, mask.repeat_interleave(64, 2).repeat_interleave(128, 3)[:, :, :100, :300])
    with pytest.raises(ParametersInvalid, match="k_dequant_scale must be None"):
        rain_fusion_attention_v3(q, k, v, mask, k_dequant_scale=q, **settings)

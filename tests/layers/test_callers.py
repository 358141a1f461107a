"""The imports and calls of projects that use MindIE-SD, each as that project makes them."""

import importlib
import importlib.util
import inspect

import pytest
import torch
import torch.nn.functional as F

import mindiesd
from mindiesd.testing.rotary import rotate

from .reference import assert_attention, assert_computes, draw

DEEP = "mindiesd.layers.flash_attn.attention_forward"
FUSED = {"opt_mode": "manual", "op_type": "fused_attn_score", "layout": "BNSD"}
LASER = FUSED | {"op_type": "ascend_laser_attention"}
pytestmark = pytest.mark.filterwarnings("error:.*unknown argument")


@pytest.fixture
def qkv(device):
    """BSND: 8 text tokens and a 2 x 8 x 16 video."""
    return draw(3, 1, 264, 2, 64).to(device).unbind()


def check_rope(x, mode="rotated_interleaved", expanded=False, **options):
    cos, sin = draw(2, 1, x.shape[1], 1, x.shape[3], dtype=torch.float32).to(x.device)
    cos, sin = (cos.expand(x.shape), sin.expand(x.shape)) if expanded else (cos, sin)
    out = mindiesd.rotary_position_embedding(x, cos, sin, rotated_mode=mode, **options)
    assert_computes(out, lambda *inputs: rotate(*inputs, mode != "rotated_half"), x, cos, sin)


def check_adaln(x, **options):
    x, norm = x.flatten(2), torch.nn.LayerNorm(128, eps=1e-6, elementwise_affine=False)
    out = mindiesd.layernorm_scale_shift(norm, x, x[:, 0], x[:, 1:2], **options)
    assert_computes(out, lambda x: F.layer_norm(x, [128], eps=1e-6) * (1 + x[:, :1]) + x[:, 1:2], x)


def check_layer_norm_subclass(x):
    class LayerNorm(torch.nn.LayerNorm):
        def forward(self, x):
            return mindiesd.fast_layernorm(self, x)

    assert_computes(LayerNorm(64).to(x.device)(x), lambda x: F.layer_norm(x, [64]), x)


def check_chosen_blocks(qkv, layout, width):
    """Every query block takes key blocks 0 and 2, and everything arrives as a transposed view."""
    device = qkv[0].device
    indices = torch.tensor([0, 2, -1][:width]).repeat(2, 3, 1).to(device).transpose(0, 1)
    out = mindiesd.layers.flash_attn.sparse_flash_attn_rf_v2.rain_fusion_attention(
        *(x.transpose(1, 2) if layout == "BNSD" else x[0] for x in qkv),
        scale=0.125,
        head_num=2,
        input_layout=layout,
        select_idx=indices,
        select_num_idx=torch.full((2, 3), 2).to(device).transpose(0, 1),
        blockshape=[128, 128],
        actual_seq_lengths=[264],
        actual_seq_lengths_kv=[264],
    )
    assert_attention(out.transpose(1, 2) if layout == "BNSD" else out[None], *qkv, torch.arange(264) // 128 != 1)


@pytest.mark.parametrize("name", ["fused_moe", "frequency_regulator"])
def test_what_is_not_implemented_cannot_be_imported(name):
    with pytest.raises(ImportError):
        exec(f"from mindiesd import {name}")


def test_one_name_is_a_function_and_a_module():
    assert mindiesd.layers.flash_attn.attention_forward is mindiesd.attention_forward
    assert importlib.import_module(DEEP).attention_forward is mindiesd.attention_forward


@pytest.mark.parametrize(
    "path",
    [
        "layers.rope:rotary_position_embedding",
        "layers.norm:RMSNorm",
        "layers.norm:fast_layernorm",
        "layers.adalayernorm:layernorm_scale_shift",
        "layers.activation:get_activation_layer",
        "layers.muls_add:muls_add",
        "layers.residual_gate_add:residual_gate_add",
        "layers.flash_attn.attention_forward_varlen:attention_forward_varlen",
        "layers.flash_attn.sparse_flash_attn:sparse_attention",
    ],
)
def test_home_modules(path):
    module, name = path.split(":")
    assert getattr(importlib.import_module(f"mindiesd.{module}"), name) is getattr(mindiesd.layers, name)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("utils.logs", "logger"),
        ("utils.logs.logging", "logger"),
        ("utils.exception", "ParametersInvalid"),
        ("quantization.utils", "TimestepManager"),
        ("cache_agent.cache", "CacheConfig"),
        ("cache_agent.cache_agent", "CacheAgent"),
        ("compilation.mindie_sd_backend", "MindieSDBackend"),
        ("compilation.compiliation_config", "CompilationConfig"),
    ],
)
def test_home_modules_outside_layers(path, name):
    package = importlib.import_module(f"mindiesd.{path.split('.')[0]}")
    assert getattr(importlib.import_module(f"mindiesd.{path}"), name) is getattr(package, name)


def test_vllm_omni(qkv):
    assert importlib.util.find_spec("mindiesd")
    assert {"video_spans", "precision"} <= set(inspect.signature(mindiesd.sparse_attention).parameters)
    keep = (torch.arange(264) < 250).expand(1, 1, 264, 264).contiguous().to(qkv[0].device)
    for layout in ("BNSD", "BSND"):
        assert_attention(mindiesd.attention_forward(*qkv, attn_mask=keep, **FUSED | {"layout": layout}), *qkv, keep)
    assert_attention(mindiesd.attention_forward(*qkv, scale=0.2, **LASER), *qkv, scale=0.2)
    packed = mindiesd.attention_forward_varlen(*(x[0] for x in qkv), [0, 264], [0, 264], softmax_scale=0.2)
    assert_attention(packed[None], *qkv, scale=0.2)
    common = {"scale": 0.2, "head_num": 2, "input_layout": "BSND", "inner_precise": 0, "block_size": 128}
    common |= {"sparsity": 0.0, "precision": "bf16", "sparse_type": "rf_v2"}
    for geometry in (
        {"video_spans": [{"start": 8, "latent_shape": [2, 8, 16]}]},
        {"txt_len": 8, "latent_shape_q": [2, 8, 16], "latent_shape_k": [2, 8, 16]},
    ):
        assert_attention(mindiesd.sparse_attention(*qkv, **common, **geometry), *qkv, scale=0.2)
    for mode in ("rotated_half", "rotated_interleaved"):
        check_rope(qkv[0][..., :48], mode, head_first=False, fused=True)
    check_adaln(qkv[0], fused=True)
    check_layer_norm_subclass(qkv[0])


def test_sglang(qkv):
    keywords = {"scale": None, "is_causal": False, "head_num": 2, "input_layout": "BSND", "inner_precise": 4}
    keywords |= {"sparse_type": "rf_v3", "txt_len": 8, "block_size": 128, "video_spans": None, "sparsity": 0.0}
    keywords |= {"latent_shape_q": (2, 8, 16), "latent_shape_k": (2, 8, 16), "keep_sink": True, "keep_recent": True}
    keywords |= {"cdf_threshold": 1.0, "precision": "bf16", "mxfp4_dst_type_max": 0.0, "mxfp4_scale_alg": 0}
    assert_attention(mindiesd.sparse_attention(*qkv, **keywords), *qkv)


def test_cache_dit(qkv):
    keep = (draw(264, 264) > 0).to(qkv[0].device)
    out = mindiesd.layers.attention_forward(*qkv, attn_mask=keep, scale=0.1, fused=True, head_first=False, **LASER)
    assert_attention(out, *qkv, keep, scale=0.1)


def test_lightx2v(qkv):
    from mindiesd.layers.flash_attn.attention_forward import attention_forward
    from mindiesd.layers.flash_attn.sparse_flash_attn_rf_v3 import rain_fusion_attention_v3

    assert_attention(attention_forward(*qkv, **LASER), *qkv)
    check_chosen_blocks(qkv, "BNSD", width=3)
    mask = torch.tensor([1, 0, 1], dtype=torch.int8).repeat(1, 2, 3, 1).to(qkv[0].device)
    out = rain_fusion_attention_v3(*(x.transpose(1, 2) for x in qkv), mask, head_num=2, sparse_size=128)
    assert_attention(out.transpose(1, 2), *qkv, torch.arange(264) // 128 != 1)


def test_ascends_wan_port(qkv):
    from mindiesd import CacheAgent, CacheConfig, attention_forward
    from mindiesd.quantization import TimestepManager
    from mindiesd.utils import ParametersInvalid

    TimestepManager.set_timestep_idx_max(40)
    TimestepManager.set_timestep_idx(3)
    assert (TimestepManager.get_timestep_idx(), TimestepManager.get_timestep_idx_max()) == (3, 40)
    with pytest.raises(ParametersInvalid, match="at most the maximum, 40"):
        TimestepManager.set_timestep_idx(41)
    agent = CacheAgent(CacheConfig(method="attention_cache", blocks_count=80, steps_count=40))
    for kernel in (FUSED, LASER):
        assert_attention(agent.apply(attention_forward, *qkv, **kernel), *qkv)
    check_rope(qkv[0], fused=True)
    check_layer_norm_subclass(qkv[0])
    check_chosen_blocks(qkv, "BNSD", width=3)


def test_diffsynth_engine(qkv, device):
    attention_forward = importlib.import_module(DEEP).attention_forward
    probe = draw(1, 128, 8, 128).to(device)
    assert_attention(attention_forward(probe, probe, probe), probe, probe, probe)
    causal, (q, k, v) = torch.ones(264, 264, dtype=torch.bool).tril().to(device), qkv
    out = attention_forward(query=q, key=k, value=v, attn_mask=causal, scale=None, **FUSED | {"layout": "BSND"})
    assert_attention(out, *qkv, causal)
    check_rope(q)
    check_adaln(q)


def test_rlinf_sends_cross_attention_to_laser(qkv):
    q, k, v = qkv[0], qkv[1][:, :77], qkv[2][:, :77]
    assert_attention(importlib.import_module(DEEP).attention_forward(q, k, v, **LASER), q, k, v)
    check_rope(q)


def test_telefuser_aisbench_and_huaweis_ports(qkv):
    agent = mindiesd.CacheAgent(mindiesd.CacheConfig("attention_cache", 1, 4, step_interval=2))
    first = agent.apply(mindiesd.attention_forward, *qkv)
    assert_attention(first, *qkv)
    assert torch.equal(agent.apply(mindiesd.attention_forward, 0.9 * qkv[0], *qkv[1:]).cpu(), first.cpu())
    check_rope(qkv[0], "rotated_half")


@pytest.mark.parametrize("mode", ["runtime", "static", "manual"])
def test_the_ltx_port(mode, qkv):
    keep = (draw(1, 2, 264, 264) > 0).to(qkv[0].device)
    assert_attention(mindiesd.attention_forward(*qkv, attn_mask=keep, opt_mode=mode), *qkv, keep)
    check_rope(qkv[0], expanded=True)


def test_longlive_and_bernini(qkv):
    check_chosen_blocks(qkv, "TND", width=2)


def test_a_flash_attn_call_site(qkv):
    q, k, v = (x[0] for x in qkv)
    out = mindiesd.attention_forward_varlen(q=q, k=k, v=v, cu_seqlens_q=[0, 64, 264], cu_seqlens_k=[0, 64, 264])
    assert_attention(out[None], *qkv, (torch.arange(264) < 64)[:, None] == (torch.arange(264) < 64))


@pytest.mark.parametrize("tokens", [8, 256])
def test_dense_attention_is_laid_out_like_its_query_and_has_sdpas_tangents(tokens):
    q = torch.randn(1, tokens, 2, 16, generator=torch.Generator().manual_seed(0))
    assert mindiesd.attention_forward(q, q, q).is_contiguous()
    assert mindiesd.sparse_attention(q, q, q, input_layout="BSND").is_contiguous()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out, tangent = torch.func.jvp(lambda v: mindiesd.attention_forward(q, q, v), (q,), (q,))
    torch.testing.assert_close(tangent, out)

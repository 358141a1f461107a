import functools

import pytest
import torch
from torch.autograd.functional import hvp

from mindiesd import ParametersInvalid, attention_forward, attention_forward_varlen, ops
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
        ({"causal": "False"}, "causal must be a bool"),
        ({"causal": True, "is_causal": "no"}, "is_causal must be a bool"),
        ({"attn_mask": torch.ones(24, dtype=torch.complex64)}, "attn_mask must be boolean"),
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
        {"causal": "False"},
        {"alibi_slopes": torch.ones(4)},
        {"return_attn_probs": True},
        {"block_table": torch.ones(1)},
        {"cu_seqlens_q": [5, 15]},
        {"cu_seqlens_q": [0, 30, 20]},
        {"cu_seqlens_k": [0, 4, 24]},
        {"cu_seqlens_k": torch.tensor(0).expand(2**40)},
        {"q": torch.zeros(2, 2)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_varlen_arguments(change):
    arguments = dict(zip("qkv", (x[0] for x in operands("cpu")), strict=True))
    with pytest.raises(ParametersInvalid, match=rf"invalid\. {next(iter(change))} "):
        attention_forward_varlen(**arguments | {"cu_seqlens_q": [0, 20], "cu_seqlens_k": [0, 24]} | change)


def varlen(q, k, v, **options):
    return attention_forward_varlen(q[0], k[0], v[0], [0, q.shape[1]], [0, k.shape[1]], **options)[None]


def v3(q, k, v):
    mask = q.new_ones((), dtype=torch.int8).expand(len(q), q.shape[2], -(-q.shape[1] // 128), -(-k.shape[1] // 128))
    return rain_fusion_attention_v3(q, k, v, mask, input_layout="BSND")


def la(q, k, v):
    lse, out = ops.la(*(x.transpose(1, 2) for x in (q, k, v)), scale_value=q.shape[3] ** -0.5)
    return (out + lse[..., None]).transpose(1, 2)


# They take BSND.
FUNCTIONS = {
    "plain": attention_forward,
    "unfused": functools.partial(attention_forward, fused=False),
    "causal": functools.partial(attention_forward, causal=True),
    "padded": lambda q, k, v: attention_forward(q, k, v, torch.arange(k.shape[1], device=q.device) != 1),
    "varlen": varlen,
    "causal_varlen": functools.partial(varlen, causal=True),
    "v3": v3,
    "la": la,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
def test_a_view_gives_the_result_of_its_copy(function, device):
    storage = draw(4000).to(device, torch.float32 if device == "cpu" else torch.float16)
    # Expanded along each axis, overlapping in three ways, with the channels apart, and misaligned.
    steps = [(0, 16, 1), (32, 0, 1), (2, 1, 0), (0, 0, 1), (1, 1, 1), (1, 16, 1), (16, 16, 1), (1, 9, 18), (35, 17, 1)]
    for strides in steps:
        views = [storage.as_strided((1, 9, 2, 16), (0, *strides), start) for start in (1, 500, 1000)]
        found = []
        for given in (views, [x.clone(memory_format=torch.contiguous_format) for x in views]):
            out = function(*(leaves := [x.detach().requires_grad_() for x in given]))
            found.append([x.cpu() for x in (function(*given), out, *torch.autograd.grad(out.sum(), leaves))])
        torch.testing.assert_close(*found, msg=lambda message, strides=strides: f"{strides}: {message}")


@each_function
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_nan_is_not_swallowed(function, tokens, device):
    q, k = draw(2, 1, tokens, 2, 16).to(device)
    q[0, 0, 0, 3], k[0, :, 1, 5] = torch.nan, torch.nan
    expected = torch.tensor([[token == 0, True] for token in range(tokens)])[..., None].expand(-1, -1, 16)
    assert torch.equal(function(q, k, torch.ones_like(k))[0].isnan().cpu(), expected)


def test_a_nan_bias_is_not_swallowed(device):
    q, bias = draw(1, 2, 1, 16).to(device), torch.tensor([[torch.nan] * 2, [0, 0]]).to(device)
    assert attention_forward(q, q, q, bias).isnan().all(3).flatten().tolist() == [True, False]


@each_function
@pytest.mark.parametrize(("queries", "keys"), [(2**30, 4), (4, 2**30), (2**24, 2**24)])
def test_an_absurd_size_is_refused_before_any_allocation(function, queries, keys):
    q, k = (torch.zeros(()).expand(1, tokens, 2, 16) for tokens in (queries, keys))
    if function is FUNCTIONS["padded"]:
        function = functools.partial(attention_forward, attn_mask=torch.ones(1, dtype=torch.bool))
    with pytest.raises(ParametersInvalid, match=r"fewer than 2\^"):
        function(q, k, k)


def test_an_absurd_block_mask_is_refused():
    q, mask = torch.zeros(()).expand(1, 1, 2**20, 1), torch.ones((), dtype=torch.int8).expand(1, 1, 2**20, 2**20)
    with pytest.raises(ParametersInvalid, match="block_sparse_mask must have fewer"):
        rain_fusion_attention_v3(q, q, q, mask, block_size_q=1)


def compiled(function, dynamic):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")


def assert_same_with_gradients(function, eager, tensors):
    found = []
    for each in (function, eager):
        out = each(*(leaves := [x.detach().requires_grad_() for x in tensors]))
        found.append([x.cpu() for x in (out, *torch.autograd.grad(out.square().sum(), leaves))])
    torch.testing.assert_close(*found)


def biased_and_causal(q, k, v):
    return attention_forward(q, k, v, q[0, :, :1, 0] * k[0, :, 0, 0], causal=True)


def assert_one_graph_serves(function, *calls):
    traced = compiled(function, dynamic=True)
    for index, arguments in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(traced(*arguments).cpu(), function(*arguments).cpu())


@pytest.mark.parametrize("function", [FUNCTIONS["padded"], biased_and_causal, v3, la], ids=lambda f: f.__name__)
def test_one_graph_serves_all_lengths(function):
    assert_one_graph_serves(function, operands("cpu"), operands("cpu", 31, 37))


def test_one_graph_serves_all_lengths_on_every_device(device):
    assert_one_graph_serves(attention_forward, operands(device), operands(device, 31, 37))


@pytest.mark.parametrize("container", [list, torch.tensor])
def test_one_graph_serves_all_offsets(container):
    def call(*offsets):
        return *(x[0] for x in operands("cpu", offsets[-1], offsets[-1])), container(offsets), container(offsets)

    assert_one_graph_serves(attention_forward_varlen, call(0, 3, 9), call(0, 5, 12))


@pytest.mark.parametrize("name", ["causal", "causal_varlen"])
def test_compiled_gradients(name, device):
    assert_same_with_gradients(compiled(FUNCTIONS[name], dynamic=False), FUNCTIONS[name], operands(device))


def test_compiled_offsets_are_still_checked():
    q, offsets = draw(9, 2, 16), torch.tensor([0, 10, 9])
    with pytest.raises(ParametersInvalid, match="cu_seqlens_q must rise"):
        compiled(attention_forward_varlen, dynamic=False)(q, q, q, offsets, offsets)


def test_torch_func_sees_through_a_causal_call():
    q, k, v = (x.float() for x in operands("cpu"))
    loss = lambda q: attention_forward(q, k, v, causal=True).square().sum()  # noqa: E731
    (expected,) = torch.autograd.grad(loss(q.requires_grad_()), q)
    torch.testing.assert_close(torch.func.grad(loss)(q), expected)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the one that has forward mode
        torch.testing.assert_close(torch.func.jvp(loss, (q,), (q,))[1], (expected * q).sum())
        torch.testing.assert_close(torch.func.jvp(torch.func.grad(loss), (q,), (q,))[1], hvp(loss, q, q)[1])


def test_v3_in_bsnd_with_grouped_heads_and_uneven_blocks(device):
    q, k, v = operands(device, 100, 300)
    mask = draw(2, 4, 2, 3) > -0.5
    settings = {"input_layout": "BSND", "block_size_q": 64, "block_size_kv": 128, "head_num": 4}
    out = rain_fusion_attention_v3(q, k, v, mask.to(device, torch.int8), **settings)
    assert_attention(out, q, k, v, mask.repeat_interleave(64, 2).repeat_interleave(128, 3)[:, :, :100, :300])
    with pytest.raises(ParametersInvalid, match="k_dequant_scale must be None"):
        rain_fusion_attention_v3(q, k, v, mask, k_dequant_scale=q, **settings)


@pytest.mark.parametrize("given", [{"attention_mask": torch.ones(2, 2)}, {"softmax_scale": 1.0}, {"dropout_p": 0.1}])
def test_another_librarys_keyword_is_not_dropped(given):
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(ParametersInvalid, match=f"no argument '{next(iter(given))}'"):
        attention_forward(x, x, x, **given)
    with pytest.warns(UserWarning, match="unknown argument"):
        attention_forward(x, x, x, dropout_p=0.0, window_size=(-1, -1), attention_mask=None)

import math

import pytest
import torch

from mindiesd import ParametersInvalid, sparse_attention
from mindiesd._attention.tables import Blocking
from mindiesd.sparse.rainfusion.selection import best_blocks
from mindiesd.testing.accuracy import assert_accurate

from ..helpers import peak_bytes
from . import reference

SPANS = [{"start": 50, "latent_shape": [3, 9, 16]}, {"start": 600, "latent_shape": [4, 8, 10]}]
CALLS = {
    "video": {"latent_shape_q": (6, 8, 16)},
    "text_and_ragged_grid": {"latent_shape_q": (7, 9, 13), "txt_len": 77, "sparse_type": "rf_v3"},
    "narrow_grid": {"latent_shape_q": (30, 3, 7)},
    "image": {"latent_shape_q": (1, 27, 30), "txt_len": 1, "protect_first_frame": False},
    "one_token": {"latent_shape_q": (1, 1, 1)},
    "spans": {"video_spans": SPANS},
    "other_key_grid": {"latent_shape_q": (3, 8, 16), "latent_shape_k": (9, 8, 10), "txt_len": 5},
    "large_blocks": {"latent_shape_q": (9, 8, 16), "block_size": 256},
    "everything_dropped": {"latent_shape_q": (6, 8, 16), "sparsity": 1.0},
    "negative_scale": {"latent_shape_q": (6, 8, 16), "scale": -0.2},
}


def tokens_and_clips(options, side):
    if "video_spans" in options:
        return 1100, [(span["start"], *span["latent_shape"]) for span in options["video_spans"]]
    grid, text = options.get(f"latent_shape_{side}", options["latent_shape_q"]), options.get("txt_len", 0)
    return text + math.prod(grid), [(text, *grid)]


def operands(q_tokens, k_tokens, dtype=torch.float16, size=48):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 4, q_tokens, size), (2, 2, k_tokens, size), (2, 2, k_tokens, size)]
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_attends(out, q, k, v, mask, scale):
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    assert out.dtype == q.dtype
    assert_accurate(out, *(reference.attention(q, k, v, mask, scale, dtype) for dtype in (torch.float64, q.dtype)))


def check_call(options, layout, device, dtype=torch.float16, function=sparse_attention):
    options = {"sparse_type": "rf_v2", "sparsity": 0.7, "input_layout": layout} | options
    (q_tokens, q_clips), (k_tokens, k_clips) = tokens_and_clips(options, "q"), tokens_and_clips(options, "k")
    q, k, v = operands(q_tokens, k_tokens, dtype)
    axis = layout.index("S")
    out = function(*(x.to(device).transpose(axis, 2) for x in (q, k, v)), **options)
    assert out.is_contiguous()
    scale = options.get("scale", 48**-0.5)
    settings = (options["sparsity"], scale, options.get("block_size", 128), options.get("protect_first_frame", True))
    mask = reference.token_mask(q, k.repeat_interleave(2, 1), q_clips, k_clips, *settings)
    assert q_tokens == 1 or options["sparsity"] == 0 or not mask.all()
    assert_attends(out.transpose(axis, 2), q, k, v, mask, scale)


@pytest.mark.parametrize("name", CALLS)
def test_matches_the_reference(name, device):
    check_call(CALLS[name], "BNSD" if len(name) % 2 else "BSND", device)


def test_small_blocks_in_float32():
    check_call({"latent_shape_q": (3, 9, 10), "txt_len": 3, "block_size": 20}, "BSND", "cpu", torch.float32)


def test_sparsity_zero_is_dense(device):
    check_call(CALLS["text_and_ragged_grid"] | {"sparsity": 0}, "BNSD", device, torch.bfloat16)


def test_autocast_does_not_change_the_selection():
    q, k, v = operands(4096, 4096, torch.bfloat16, size=8)
    options = {"sparse_type": "rf_v2", "sparsity": 0.5, "latent_shape_q": (64, 8, 8), "block_size": 32}
    with torch.autocast("cpu"):
        inside = sparse_attention(q.float(), k.float(), v, **options)
    assert torch.equal(inside, sparse_attention(q, k, v, **options))


@pytest.mark.parametrize("score", [0.0, torch.nan])
def test_tied_scores_have_exactly_k_winners(score, device):
    means, none = torch.full((1, 2, 10, 16), score, device=device), torch.zeros(10, dtype=torch.bool, device=device)
    indices, counts = best_blocks(means, means, none, none, scale=1.0, keep=3).lists(Blocking(means, means, (1, 1)))
    assert counts.eq(3).all()
    assert indices[..., :3].diff().gt(0).all()


@pytest.mark.parametrize("compensate", [False, True])
def test_memory_is_a_few_copies_of_the_operands(compensate):
    q = torch.randn(1, 8, 4096, 32)
    options = {"sparse_type": "rf_v2", "sparsity": 0.9, "latent_shape_q": (64, 8, 8), "compensate": compensate}
    assert 4 * q.nbytes < peak_bytes(lambda: sparse_attention(q, q, q, **options)) < 5 * q.nbytes


@pytest.mark.parametrize("sparsity", [0.5, 0.9])
def test_a_pair_of_blocks_takes_at_most_six_bytes(sparsity):
    q = torch.randn(1, 2, 1024, 1)
    options = {"sparse_type": "rf_v2", "sparsity": sparsity, "latent_shape_q": (16, 8, 8), "block_size": 1}
    assert 4 < peak_bytes(lambda: sparse_attention(q, q, q, **options)) / (2 * 1024**2) <= 6


@pytest.mark.parametrize(
    ("shape", "block", "message"),
    [((1, 64, 2**28, 16), 128, "q must have"), ((1, 1, 2**21, 1), 1, "key blocks"), ((1, 8, 2**23, 1), 128, "pairs")],
)
def test_absurd_sizes_are_refused_before_anything_is_allocated(shape, block, message):
    q = torch.zeros(1).expand(shape)
    with pytest.raises(ParametersInvalid, match=f"{message}.* (at most|fewer than)"):
        sparse_attention(q, q, q, sparse_type="rf_v2", latent_shape_q=(1, 1, shape[2]), block_size=block)


@pytest.mark.parametrize(("name", "dynamic"), [("text_and_ragged_grid", False), ("spans", True)])
def test_compiles_whole(name, dynamic, device):
    torch.compiler.reset()
    compiled = torch.compile(sparse_attention, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    check_call(CALLS[name], "BSND", device, function=compiled)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["none", "bool", "integer", "additive"])
def test_dense_honours_masks(kind, causal, device):
    q, k, v = operands(40, 40)
    keep = torch.arange(40) % 3 != 1 if kind != "none" else torch.ones(40, dtype=torch.bool)
    given = {"bool": keep, "integer": keep.int(), "additive": keep.float().log()}.get(kind)
    out = sparse_attention(
        *(x.to(device) for x in (q, k, v)), attn_mask=None if given is None else given.to(device), is_causal=causal
    )
    mask = keep.expand(40, 40)
    assert_attends(out, q, k, v, mask.tril() if causal else mask, 48**-0.5)


def test_gradients(device):
    options = {"sparse_type": "rf_v2", "sparsity": 0.7, "latent_shape_q": (4, 9, 13), "txt_len": 7}
    q, k, v = operands(475, 475)
    mask = reference.token_mask(q, k.repeat_interleave(2, 1), *[[(7, 4, 9, 13)]] * 2, 0.7, 48**-0.5)

    def gradients(attend, dtype, device="cpu"):
        leaves = [x.to(device, dtype, copy=True).requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(attend(*leaves), leaves, q.flip(2).to(device, dtype))

    def plain(q, k, v):
        return reference.attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask, 48**-0.5, q.dtype)

    ours = gradients(lambda *x: sparse_attention(*x, **options), torch.float16, device)
    for results in zip(ours, gradients(plain, torch.float64), gradients(plain, torch.float16), strict=True):
        assert_accurate(*results)


def test_an_empty_batch_has_a_result_and_gradients():
    leaves = [torch.zeros(0, 2, 64, 8, requires_grad=True) for _ in range(3)]
    out = sparse_attention(*leaves, sparse_type="rf_v2", latent_shape_q=(1, 8, 8))
    assert [x.shape for x in (out, *torch.autograd.grad(out.sum(), leaves))] == [leaves[0].shape] * 4


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:1, :1].expand(2, 2, -1, -1),
        lambda x: x.as_strided(x.shape, (5, 3, 1, 1)),
        lambda x: x.as_strided(x.shape, (96, 48, 48, 1), 7),
        lambda x: x[..., :1].expand(x.shape),
        lambda x: x.mT.contiguous().mT,
    ],
    ids=["expanded", "overlapping", "overlapping_rows", "one_channel", "channels_first"],
)
def test_any_view_gives_the_result_of_its_copy(view, device):
    x, options = (
        view(operands(1, 384)[1].to(device)),
        {"sparse_type": "rf_v2", "latent_shape_q": (6, 8, 8), "sparsity": 0.7},
    )
    assert torch.equal(sparse_attention(x, x, x, **options), sparse_attention(*[x.contiguous()] * 3, **options))


@pytest.mark.filterwarnings("error")
def test_only_unknown_keywords_warn():
    sparse_attention(*operands(4, 4), mxfp4_dst_type_max=0.0, mxfp4_scale_alg=None)
    with pytest.warns(UserWarning, match="sparsty"):
        sparse_attention(*operands(4, 4), sparsty=0.5)


@pytest.mark.parametrize("ignored", [{"sparsity": 0.5}, {"cdf_threshold": 0.9}], ids=str)
def test_an_argument_that_does_nothing_warns_once_even_when_compiled(ignored, monkeypatch):
    monkeypatch.setattr("mindiesd._arguments._warned", set())
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=next(iter(ignored))) as caught:
        torch.compile(sparse_attention, fullgraph=True, backend="eager")(*operands(4, 4), **ignored)
        sparse_attention(*operands(4, 4), **ignored)
    assert len([warning for warning in caught if "sparse_attention" in str(warning.message)]) == 1


def spans(*starts_and_shapes):
    return {"latent_shape_q": None, "video_spans": [{"start": s, "latent_shape": g} for s, g in starts_and_shapes]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparse_type": "sla"}, "'sla' is not supported"),
        ({"compensate": "yes"}, "compensate must be a bool"),
        ({"protect_first_frame": "False"}, "protect_first_frame must be a bool"),
        ({"is_causal": "False", "sparse_type": None}, "is_causal must be a bool"),
        ({"precision": "mxfp4"}, "precision .* got 'mxfp4'"),
        ({"precision": "fp8", "sparse_type": None, "is_causal": True}, "is_causal need precision='bf16'"),
        ({"input_layout": "TND"}, "input_layout"),
        ({"sparsity": 80}, "sparsity must be between"),
        ({"sparsity": math.nan}, "sparsity must be between"),
        ({"scale": math.inf}, "scale must be finite"),
        ({"block_size": 0}, "block_size"),
        ({"txt_len": -1}, "txt_len"),
        ({"txt_len": 3}, "describe 259 tokens, but the sequence has 256"),
        ({"latent_shape_q": None}, "latent_shape_q"),
        ({"latent_shape_q": (16, 16)}, "latent_shape_q must be .frames"),
        ({"latent_shape_k": (1, 8, 8)}, "latent_shape_k"),
        ({"head_num": 2}, "head_num must be q's head count, 4"),
        ({"is_causal": True}, "is_causal"),
        ({"attn_mask": torch.ones(1)}, "attn_mask"),
        ({"attn_mask": torch.ones(7), "sparse_type": None}, "attn_mask must broadcast"),
        ({"q": torch.zeros(2, 2)}, "q must have 4 dimensions"),
        ({"k": None}, "k must be a tensor"),
        ({"v": torch.zeros(2, 2, 256, 48)}, "v must be torch.float16"),
        ({"v": torch.zeros(2, 2, 255, 48).half()}, "v must have k's shape"),
        ({"q": torch.zeros(2, 3, 256, 48).half()}, "head count that divides"),
        ({"video_spans": SPANS}, "excludes"),
        (spans(), "non-empty"),
        (spans((0, (1, 8, 8)), (60, (1, 8, 8))), r"video_spans\[1\] must lie between tokens 64"),
        (spans((200, (1, 8, 8))), r"video_spans\[0\] must lie"),
        (spans((0, (1, 8, 8)), (64, (3, 8, 8))), "must leave 64 other tokens"),
        ({"latent_shape_q": None, "video_spans": [(0, (1, 8, 8))]}, "must be a dict"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip("qkv", operands(256, 256), strict=True)) | {"latent_shape_q": (4, 8, 8)}
    with pytest.raises(ParametersInvalid, match=message):
        sparse_attention(**arguments | {"sparse_type": "rf_v2"} | change)

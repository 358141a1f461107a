import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mindiesd import ParametersInvalid, sparse_attention
from mindiesd._attention.geometry import Clip, Geometry
from mindiesd.sparse import Clustered, Problem, attend_sparsely, select_blocks
from mindiesd.sparse.clustered import clusters
from mindiesd.testing import clustering
from mindiesd.testing.accuracy import assert_accurate

from ..helpers import DTYPES, peak_bytes
from .test_sparse_attention import operands

CALLS = {  # queries, keys and options
    "video": (700, 700, {}),
    "text": (810, 810, {"txt_len": 77, "input_layout": "BSND"}),
    "other_keys": (300, 900, {"txt_len": 5, "scale": -0.2}),
    "spans": (
        900,
        900,
        {"video_spans": [{"start": 3, "latent_shape": (3, 9, 16)}, {"start": 440, "latent_shape": (5, 8, 10)}]},
    ),
}
SMALL_BLOCKS = (330, 330, {"txt_len": 3, "block_size": 45, "scale": -0.2})


def clustered(q, k, v, sparsity=0.7, **options):
    return sparse_attention(q, k, v, sparse_type="clustered", sparsity=sparsity, **options)


def error(result, exact):
    return ((result.cpu().double() - exact).norm() / exact.norm()).item()


def dense(q, k, v):
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True)


def selection_of(q, k, v, options, sparsity=0.7):
    def geometry(tokens):
        text = options.get("txt_len", 0)
        clips = [Clip(span["start"], *span["latent_shape"]) for span in options.get("video_spans", ())]
        return Geometry(tokens, options.get("block_size", 128), tuple(clips) or (Clip(text, 1, 1, tokens - text),))

    scale = options.get("scale", q.shape[3] ** -0.5)
    problem = Problem(geometry(q.shape[2]), geometry(k.shape[2]), sparsity, scale)
    order, selection = select_blocks(q, k, v, Clustered(), problem)
    return problem, order.queries.source.cpu(), order.keys.source.cpu(), selection.tables.blocks.cpu()


def plain_formula(problem, q_order, k_order, kept):
    """With the order and the choice as constants. They have references of their own, in the steps' records."""
    block, scale = problem.keys.block, problem.scale

    def attend(q, k, v):
        dtype, shared, wide = q.dtype, q.shape[1] // k.shape[1], torch.promote_types(q.dtype, torch.float32)
        q, k, v = (
            x.to(wide).take_along_dim(order.long()[..., None], 2)
            for x, order in ((q, q_order), (k, k_order), (v, k_order))
        )
        moment = clustering.score_metric(q, torch.arange(problem.queries.video_tokens), 1.0)
        moment = moment.unflatten(1, (-1, shared)).mean(2)
        lengths = q[:, :, : problem.queries.video_tokens].norm(dim=3).view(*k.shape[:2], -1)
        summaries = clustering.summarise_groups(k, v, moment, lengths, problem.keys.video_tokens, block, 32, scale)
        k, v, keys, values, bias, _, slope = (x.repeat_interleave(shared, 1) for x in (k, v, *summaries))
        keys, values, slope = (x.to(dtype).to(wide) for x in (keys, values, slope))
        rows = kept[:, :, torch.arange(q.shape[2]) // block]
        of_groups = [members[0].item() // block for members in clustering.groups_of(k.shape[2], block, 32)]
        exact = (q @ k.mT * scale).masked_fill(~rows[..., torch.arange(k.shape[2]) // block], -torch.inf)
        rest = (q @ keys.mT * scale + bias[:, :, None]).masked_fill(rows[..., of_groups], -torch.inf)
        exact, rest = torch.cat([exact, rest], 3).softmax(3).to(dtype).to(wide).tensor_split([k.shape[2]], 3)
        out = exact @ v + rest @ values + rest.sum(3, keepdim=True) * (q @ slope)
        return out.take_along_dim(q_order.argsort()[..., None], 2).to(dtype)

    return attend


def check_call(call, device, dtype=torch.float16, function=clustered, with_gradients=False, size=48, batch=2):
    *tokens, options = call
    qkv, axis = [x[:batch] for x in operands(*tokens, dtype, size)], options.get("input_layout", "BNSD").index("S")
    plain = plain_formula(*selection_of(*(x.to(device) for x in qkv), options))

    def ours(*qkv):
        out = function(*(x.transpose(axis, 2) for x in qkv), **options)
        assert (out.dtype, out.is_contiguous()) == (dtype, True)
        return out.transpose(axis, 2)

    def results(attend, dtype, device="cpu"):
        leaves = [x.to(device, dtype, copy=True).requires_grad_(with_gradients) for x in qkv]
        out = attend(*leaves)
        return [out, *(torch.autograd.grad(out, leaves, qkv[0].flip(2).to(out)) if with_gradients else ())]

    for found in zip(results(ours, dtype, device), results(plain, torch.float64), results(plain, dtype), strict=True):
        assert_accurate(*found)


@pytest.mark.parametrize("name", CALLS)
def test_matches_the_formula(name, device):
    check_call(CALLS[name], device, with_gradients=name == "other_keys")


@settings(max_examples=12)
@given(
    tokens=st.tuples(st.integers(4, 200), st.integers(4, 200)),
    block=st.sampled_from([7, 32, 45, 64, 300]),
    size=st.sampled_from([1, 5, 33, 256]),
    text=st.integers(0, 3),
    dtype=st.sampled_from(DTYPES),
)
def test_any_shape(tokens, block, size, text, dtype):
    check_call((*tokens, {"block_size": block, "txt_len": text}), "cpu", dtype, size=size)


def test_gradients_with_small_blocks():
    check_call(SMALL_BLOCKS, "cpu", torch.float32, with_gradients=True)


@settings(max_examples=10)
@given(tokens=st.integers(1, 700), block=st.sampled_from([5, 48, 128, 1000]))
def test_the_plain_order_and_the_cpus_equal_the_reference(tokens, block):
    x, members = operands(1, tokens, torch.float32, 32)[1][:1], torch.arange(tokens)
    expected = clustering.cluster_tokens(x.double(), members, block, 32)
    assert torch.equal(torch.ops.mindiesd_internal.cluster_tokens(x, members, block, 32), expected)
    assert torch.equal(clusters.cluster_tokens(x, members, block, 32), expected)


@pytest.mark.parametrize("units", [(1, 1), (1e4, 1e-4)], ids=str)
def test_the_features_keep_the_directions_that_move_the_scores(units):
    """The keys vary most where no query looks, and the queries' second moment is singular."""
    generator = torch.Generator().manual_seed(0)
    k, q = torch.randn(2, 1, 1, 500, 64, generator=generator)
    rotation, channels = torch.linalg.qr(torch.randn(64, 64, generator=generator)).Q, torch.arange(64)
    k = (k * torch.where(channels < 50, 0.7**channels, 3) + 5) @ rotation * units[0]
    q, members = (q * (channels < 50)) @ rotation * units[1], torch.arange(500)
    metric = clustering.score_metric(q, members, 0.4)
    features = torch.ops.mindiesd_internal.token_features(k, q, members, metric)
    assert error(features @ features.mT, clustering.cosines(k.double(), q.double(), members, metric.double())) < 0.05


@pytest.mark.parametrize("name", ["text", "spans"])
def test_the_budget_is_met_and_text_stays_exact(name, device):
    *tokens, options = CALLS[name]
    q, k, v = operands(*tokens)
    problem, q_order, _, kept = selection_of(*(x.to(device) for x in (q, k, v)), options)
    video, free = problem.keys.video_tokens, problem.keys.video_tokens // 128
    assert kept[:, :, :free, :free].sum((1, 2, 3)).tolist() == [math.ceil(0.3 * q.shape[1] * free**2)] * len(q)
    assert kept[:, :, :free, :free].any(3).all() and kept[:, :, free:].all() and kept[..., free:].all()
    text = problem.keys.context_of(torch.arange(tokens[0]))
    assert (q_order[..., video:] == text).all()
    out = clustered(*(x.to(device) for x in (q, k, v)), **options | {"input_layout": "BNSD"})
    assert error(out.cpu()[:, :, text], dense(q, k, v)[:, :, text]) < 1e-3


@pytest.mark.parametrize(
    "options", [{"sparsity": 0}, {"txt_len": 300}, {"txt_len": 299}, {"block_size": 2**62}], ids=str
)
def test_with_nothing_to_drop_it_is_dense(options):
    q, k, v = operands(300, 300, torch.float32)
    assert error(clustered(q, k, v, **options), dense(q, k, v)) < 1e-6


def test_it_finds_clusters_that_no_grid_shows():
    generator = torch.Generator().manual_seed(0)
    centres, noise = torch.randn(16, 32, generator=generator), torch.randn(2, 1, 2, 2048, 32, generator=generator)
    k, v = centres[torch.randperm(2048, generator=generator) % 16] + 0.3 * noise[0], noise[1]
    by_position = sparse_attention(k, k, v, sparse_type="rf_v2", sparsity=0.5, latent_shape_q=(8, 16, 16))
    assert error(clustered(k, k, v, 0.8), dense(k, k, v)) < 0.3 * error(by_position, dense(k, k, v))


@pytest.mark.parametrize(("dtype", "unit"), [(torch.float32, 1), (torch.float16, 5e4)], ids=str)
def test_the_slope_recovers_what_equal_weights_would_lose(dtype, unit):
    """With small scores, attention is nearly linear in the query."""
    q, k, _ = operands(1024, 1024, torch.float32, 16)
    q, k, v = (x.to(dtype) for x in (q / 4 * unit, k / unit, k))
    assert error(clustered(q, k, v, 0.9), dense(q, k, v)) < 0.15


def test_a_sample_is_independent_of_its_batch_and_a_call_repeats(device):
    q, k, v = (x.to(device) for x in operands(600, 600))
    out = clustered(q, k, v)
    assert torch.equal(clustered(q, k, v), out)
    assert torch.equal(clustered(q[1:], k[1:], v[1:]), out[1:])


@pytest.mark.parametrize("operand", [1, 2], ids=["keys", "values"])
@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_a_head_that_gains_nothing_from_blocks_leaves_them_to_the_others(operand, value):
    qkv = [x[:1, :2] for x in operands(640, 640)]
    qkv[operand][:, 0] = value
    assert selection_of(*qkv, {}, sparsity=0.5)[3].sum((2, 3)).tolist() == [[5, 20]]


def test_a_kept_order_serves_other_tensors():
    q, k, v = operands(600, 600, torch.float32)
    problem = selection_of(q, k, v, {"txt_len": 9})[0]
    order = Clustered().order(q.flip(2), torch.full_like(k, torch.nan), problem)
    result = attend_sparsely(q, k, v, Clustered(), problem, order)
    plain = plain_formula(problem, order.queries.source, order.keys.source, result.tables.blocks)
    assert error(result.out, plain(q.double(), k.double(), v.double())) < 1e-5


def test_queries_that_look_up_other_tokens_share_blocks():
    """Their own keys say nothing of what they attend to, as in a head that follows motion."""
    generator = torch.Generator().manual_seed(0)
    centres, noise = torch.randn(8, 32, generator=generator), torch.randn(2, 1, 1, 2048, 32, generator=generator)
    k, v = centres[torch.randperm(2048, generator=generator) % 8] + 0.3 * noise[0], noise[1]
    q, repeated = k.roll(256, 2), k.roll(256, 2).expand(-1, 2, -1, -1)  # heads that share keys order by them alone
    errors = [error(clustered(x, k, v, 0.8, block_size=32), dense(x, k, v)) for x in (q, repeated)]
    assert errors[0] < 0.5 * errors[1]


def test_keys_are_ordered_by_their_scores_when_all_queries_are_equal():
    q, k, v = (x[:1, :1] for x in operands(1024, 1024, size=32))
    q = q[:, :, :1].expand_as(k)
    scores = (k.float() @ q[0, 0, 0].float()).gather(2, selection_of(q, k, v, {})[2].long())
    assert scores.view(-1, 32).std(1).mean() < 0.1 * scores.std()


def test_shared_keys_are_not_copied_for_each_query_head():
    q, k = (torch.randn(1, heads, 2048, 64) for heads in (8, 1))
    assert peak_bytes(lambda: clustered(q, k, k, 0.9)) - q.nbytes < 2 * q.nbytes


def test_too_many_tokens_are_refused_before_anything_is_copied():
    q, k = (torch.zeros(1).expand(1, heads, 2**23 + 1, 128) for heads in (8, 1))
    with pytest.raises(ParametersInvalid, match="at most 8388608"):
        clustered(q, k, k, block_size=1024)


@pytest.mark.parametrize("value", [0.0, 1.0, 60000.0])
def test_identical_keys_give_the_mean_value(value, device):
    q, k, v = operands(512, 512)
    k = torch.full_like(k, value)
    out = clustered(*(x.to(device) for x in (q.abs() / 1e4, k, v + 3)))
    assert error(out, dense(q, 0 * k, v + 3)) < 2e-3


@pytest.mark.parametrize("factors", [(1e4, 1e4, 1e4), (1e-4, 1e4, 1e4), (1e4, 1e-4, 1e4), (30, 30, 1)], ids=str)
def test_large_half_precision_values_stay_in_range(factors):
    q, k, v = (x * factor for x, factor in zip(operands(512, 512), factors, strict=True))
    assert clustered(q, k, v).abs().max() <= 1.2 * v.abs().max()


def test_queries_that_dwarf_the_others_stay_in_range():
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 1, 4096, 4, generator=generator)
    k += 3 * torch.randn(8, 4, generator=generator).repeat(512, 1)
    q[0, 0, 7:9] *= 300
    assert clustered(q, k, k, 0.95).abs().max() < 2 * k.abs().max()


def test_one_huge_query_does_not_spoil_the_others():
    generator = torch.Generator().manual_seed(0)
    centres, noise = torch.randn(16, 32, generator=generator), torch.randn(2, 1, 1, 1000, 32, generator=generator)
    k, v = centres[torch.randperm(1000, generator=generator) % 16] + 0.3 * noise[0], noise[1]
    q, exact = torch.cat([k[:, :, :1] * 1000, k[:, :, 1:]], 2), dense(k, k, v)[:, :, 1:]
    errors = [error(clustered(x, k, v, 0.8, block_size=64)[:, :, 1:], exact) for x in (k, q)]
    assert errors[1] < 1.5 * errors[0]


def test_values_at_the_end_of_float16s_range_stay_finite(device):
    q, k, _ = (x[:1, :1] for x in operands(2048, 2048, size=16))
    assert clustered(*(x.to(device) for x in (4 * q, k, 60000 * k.sign())), 0.9).isfinite().all()


def test_float16_gradients_survive_a_loss_scale(device):
    q, k, v = (x[:1, :1].to(device) for x in operands(2048, 2048, size=16))
    leaves = [x.requires_grad_() for x in (q + 1, k, v)]
    grads = torch.autograd.grad(clustered(*leaves, 0.9), leaves, torch.full_like(q, 64))
    assert all(grad.isfinite().all() for grad in grads)


def test_every_way_to_take_a_gradient_agrees_whatever_the_default_dtype():
    qkv = [x.requires_grad_() for x in operands(200, 200, torch.float32, 8)]
    attend = functools.partial(clustered, block_size=32)
    expected = torch.autograd.grad(attend(*qkv), qkv, qkv[0])
    torch.set_default_dtype(torch.bfloat16)
    try:
        torch.testing.assert_close(torch.func.vjp(attend, *qkv)[1](qkv[0]), expected)
        torch.testing.assert_close(torch.autograd.grad(attend(*qkv), qkv, qkv[0]), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", range(3))
def test_a_nan_goes_where_dense_attention_sends_it(operand, poison, device):
    qkv = operands(512, 512)
    qkv[operand][0, 0, 100, 3] = poison
    out, exact = clustered(*(x.to(device) for x in qkv)).cpu(), dense(*qkv)
    if operand == 1 and poison == torch.inf:  # the mean of its group is lost to the whole head
        out, exact = out[:, 2:], exact[:, 2:]
    assert torch.equal(out.isfinite(), exact.isfinite())


def test_compiles_whole(device):
    torch.compiler.reset()
    compiled = torch.compile(clustered, fullgraph=True, dynamic=False, backend="aot_eager")
    check_call((390, 390, CALLS["text"][2]), device, function=compiled, with_gradients=device == "cpu", size=16)


def test_one_graph_serves_every_length():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(clustered, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    for tokens in (700, 1000):
        qkv = operands(tokens, tokens)
        assert torch.equal(compiled(*qkv), clustered(*qkv))
    assert len(graphs) == 1


def test_memory_beyond_the_result_is_under_four_times_the_query():
    q = torch.randn(1, 8, 4096, 64).bfloat16()
    assert 3 * q.nbytes < peak_bytes(lambda: clustered(q, q, q, 0.9)) - q.nbytes < 4 * q.nbytes


def test_a_grid_is_only_checked():
    qkv = operands(384, 384)
    assert torch.equal(clustered(*qkv, latent_shape_q=(6, 8, 8)), clustered(*qkv))
    with pytest.raises(ParametersInvalid, match="describe 320 tokens"):
        clustered(*qkv, latent_shape_q=(5, 8, 8))
    with pytest.raises(ParametersInvalid, match="txt_len must be at most"):
        clustered(*qkv, txt_len=385)

"""The NPU's own forms of the steps of sparse attention."""

import itertools

import pytest
import torch

from mindiesd import ParametersInvalid, rain_fusion_attention, sparse_attention
from mindiesd._attention import means
from mindiesd._attention.geometry import Clip, Geometry
from mindiesd.sparse.clustered.clusters import LONG_SEQUENCE
from mindiesd.sparse.rainfusion.windows import window_order
from mindiesd.testing.accuracy import judge
from mindiesd.testing.attention import RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import Draw, to_device
from mindiesd.testing.routes import ROUTES

from .. import cann

pytestmark = [pytest.mark.npu, pytest.mark.stand_in]
(GRADIENTS,) = (route for route in ROUTES if route.name == "block_sparse_gradients")


@pytest.mark.parametrize("sample", GRADIENTS.samples, ids=lambda sample: sample.name)
def test_the_backward_pass_is_canns_kernel(sample):
    arguments = sample.make(torch.float16)
    with cann.Controls().counting() as ledger:
        judge(GRADIENTS, arguments, "npu", GRADIENTS.wrapper).check()
    is_refused = cann.is_950() and arguments["query"].shape[::2] != arguments["key"].shape[::2]
    assert ledger.count("aclnnBlockSparseAttentionGrad") == (0 if is_refused else 1 + arguments["softmax_lse_flag"])


def test_what_canns_backward_kernel_refuses_is_composed():
    controls, case = cann.Controls(), AttentionCase(q_lens=(140,), kv_lens=(140,), head_size=16)
    arguments = to_device(case.with_mask(torch.float16), "npu")
    query = arguments["query"].requires_grad_()
    out = torch.ops.mindiesd.block_sparse_attention(**arguments)[0]

    def gradient():
        with controls.counting() as ledger:
            return torch.autograd.grad(out, query, out, retain_graph=True)[0].cpu(), ledger

    fused, _ = gradient()
    torch.use_deterministic_algorithms(True)
    try:
        found, ledger = gradient()
    finally:
        torch.use_deterministic_algorithms(False)
    assert ledger.count("aclnnBlockSparseAttentionGrad") == 0
    torch.testing.assert_close(found, fused, rtol=0, atol=2e-3)
    controls.fail("prepare")
    with pytest.warns(UserWarning, match="composing the gradient.*injected failure"):
        torch.testing.assert_close(gradient()[0], found)


def test_a_batch_too_large_for_canns_backward_kernel_is_split():
    with cann.Controls().counting(only=True) as ledger:
        q = torch.empty(6, 40, 75_600, 128, dtype=torch.bfloat16, device="npu").requires_grad_()
        torch.autograd.grad(torch.ops.mindiesd.block_sparse_attention(q, q, q)[0], q, q)
    del q
    torch.npu.empty_cache()
    assert (ledger.count("aclnnBlockSparseAttentionGrad"), ledger.waits) == (2, 0)


@pytest.mark.parametrize("return_lse", [False, True])
def test_tables_in_any_order_and_their_gradient(return_lse):
    """A repeated block counts once where the kernel takes a mask, and so does a repeated short block."""
    arguments = AttentionCase(head_size=16).with_tables(torch.float16)
    counts_twice = not (return_lse or cann.is_950())

    def call(device, row):
        leaves = [arguments[name].to(device).requires_grad_() for name in ("query", "key", "value")]
        indices = torch.tensor(row, device=device).expand(3, 2, -1)
        results = rain_fusion_attention(*leaves, select_idx=indices, return_lse=return_lse)
        results = results if return_lse else (results,)
        return [x.cpu() for x in (*results, *torch.autograd.grad([y.sum() for y in results], leaves))]

    for given, meant in (([2, 0, -1], [0, 2]), ([2, 0, 2, 1, 0], [0, 0, 1, 2] if counts_twice else [0, 1, 2])):
        torch.testing.assert_close(call("npu", given), call("cpu", meant), rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("layout", ["TND", "BNSD"])
@pytest.mark.parametrize("return_lse", [False, True])
def test_a_bad_table_value_gives_nan_in_its_row_without_a_wait(layout, return_lse):
    case = AttentionCase(q_lens=(300, 100, 9), kv_lens=(300, 100, 0), head_size=16, layout=layout, density=1)
    arguments = case.with_tables(torch.float16)
    expected = list(RAINFUSION.reference(arguments, torch.float64))
    indices, counts = arguments["select_idx"], arguments["select_num_idx"]
    indices[0, 0, 1], indices[0, 1, 2], indices[1, 0, 0], indices[3, 1, 0] = -1, 3, 2**32, 1
    counts[2, 0], counts[2, 1], counts[4, 0] = -1, 4, 1
    rows = {(0, 0): (0, 1), (0, 128): (0,), (0, 256): (0, 1), (1, 0): (1,), (2, 0): (0,)}
    for result, ((sample, first), heads) in itertools.product(expected, rows.items()):
        own = result.split(case.q_lens)[sample].transpose(0, 1) if layout == "TND" else result[sample]
        own[list(heads), first : min(first + 128, case.q_lens[sample])] = torch.nan
    operator = (
        torch.ops.mindiesd_internal.rainfusionattention_with_lse
        if return_lse
        else torch.ops.mindiesd.rainfusionattention
    )
    given = to_device(arguments, "npu")
    with cann.Controls().counting() as ledger:
        found = operator(**given)
    assert ledger.waits == 0
    for ours, exact in zip(found[: 1 + return_lse], expected, strict=False):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=0, atol=2e-3, equal_nan=True)


def test_a_padded_batch_gets_the_composed_backward_pass():
    arguments = AttentionCase(q_lens=(20, 7), kv_lens=(9, 30), layout="BNSD", density=1).with_mask(torch.float16)
    with cann.Controls().counting() as ledger:
        judge(GRADIENTS, arguments | {"softmax_lse_flag": 0}, "npu", GRADIENTS.wrapper).check()
    assert ledger.count("aclnnBlockSparseAttentionGrad") == 0


@pytest.mark.parametrize(
    ("tokens", "block", "group", "scale"),
    [(2 * 300 + 1, 2, 1, 0.25), (50, 20, 8, -0.3), (48, 16, 8, 1e-5), (5, 16, 8, 0.0), (40, 16, 8, 30.0)],
    ids=["more_blocks_than_cann_has_heads", "short_groups", "tiny_scale", "one_short_block", "large_scale"],
)
def test_the_fused_means_and_their_gradients_equal_the_plain_ones(tokens, block, group, scale):
    draw, keys = Draw(torch.float16), 45
    groups, shape = means.count_groups(keys, block, group), (2, 4, -(-tokens // block), -(-keys // block))
    mask = (draw(*shape) > 0).index_fill(2, torch.tensor(shape[2] // 2), shape[2] > 1)  # a row that keeps every block
    arguments = {
        "out": draw(2, 4, tokens, 8),
        "lse": draw(2, 4, tokens, dtype=torch.float32) + 2,
        "query": draw(2, tokens, 4, 8).transpose(1, 2),
        "mask": mask,
        "key_means": draw(2, 2, groups, 8),
        "value_means": draw(2, 2, groups, 8),
        "bias": draw(2, 2, groups, dtype=torch.float32),
        "slope": draw(2, 2, 8, 8) / 8,
    }
    given = to_device(arguments, "npu")
    with cann.Controls().counting() as ledger:
        torch.ops.mindiesd_internal.merge_means(**given, block=block, group=group, scale=scale)
    means.merge_means(**arguments, block=block, group=group, scale=scale)
    assert ledger.count("flash_attention") == -(-(tokens // block) // 256) + (tokens % block > 0)
    for name in ("out", "lse"):
        torch.testing.assert_close(given[name].cpu(), arguments[name], rtol=2e-3, atol=6e-3)

    arguments |= {"grad_out": draw(2, 4, tokens, 8), "grad_lse": draw(2, 4, tokens, dtype=torch.float32)}
    arguments |= {"key": draw(2, 2, keys, 8), "blocks": arguments.pop("mask"), "counts": None}
    settings, given = {"block": block, "group": group, "scale": scale}, to_device(arguments, "npu")
    with cann.Controls().counting() as backward:
        found = torch.ops.mindiesd_internal.means_backward(**given, **settings)
    assert backward.count("flash_attention_grad") == ledger.count("flash_attention")
    for ours, plain in zip(found, means.means_backward(**arguments, **settings), strict=True):
        assert (ours.dtype, ours.shape, ours.is_contiguous()) == (plain.dtype, plain.shape, True)
        assert (ours.cpu() - plain).float().norm() <= 5e-3 * plain.float().norm() + 1e-4


def test_the_spread_survives_a_large_common_offset():
    key = Draw(torch.bfloat16)(1, 2, 200, 16) / 4 + 8
    found = torch.ops.mindiesd_internal.pool_groups(key.npu(), key.npu(), 128, 32)[2]
    torch.testing.assert_close(found.cpu(), means.pool_groups(key, key, 128, 32)[2], rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_clusters_a_long_sequence_as_tightly_as_float32(dtype):
    draw, tokens = Draw(torch.float32), LONG_SEQUENCE + 70
    centres = draw(1, 2, 100, 8)[:, :, draw(tokens).argsort() % 100]
    x, members = (300 * centres + 30 * draw(1, 2, tokens, 8) + 2000).to(dtype), torch.arange(6, tokens)
    metric, steps = 1e4 * torch.eye(8).expand(1, 2, -1, -1), torch.ops.mindiesd_internal

    def spread(device):
        features = steps.token_features(x.to(device), None, members.to(device), metric.to(device))
        order = steps.cluster_tokens(features, members.to(device), 128, 32).cpu()
        assert (order.sort().values == members).all()
        return x.float().take_along_dim(order[..., None], 2).unflatten(2, (-1, 32)).var(3).mean()

    assert spread("npu") < 1.1 * spread("cpu") < 0.3 * x.float().var(2).mean()


def test_a_captured_graph_reads_the_token_order_of_an_earlier_call():
    controls, geometry = cann.Controls(), Geometry(192, 128, (Clip(0, 3, 8, 8),))
    earlier = window_order(geometry, True, torch.device("npu", 0))
    controls.pretend_to_capture(True)
    try:
        with torch.npu.stream(torch.npu.Stream()), controls.counting() as ledger:
            captured = window_order(geometry, True, torch.device("npu", 0))
    finally:
        controls.pretend_to_capture(False)
    assert [name for name, _ in ledger.launches] == ["clone", "clone"]
    assert torch.equal(captured.source.cpu(), earlier.source.cpu())


def test_the_950_gets_the_mask_as_it_is():
    q = torch.empty(1, 2, 512, 64, dtype=torch.float16, device="npu").zero_()
    with cann.Controls().counting() as ledger:
        sparse_attention(q, q, q, sparse_type="rf_v2", sparsity=0.5, latent_shape_q=(8, 8, 8))
    assert (ledger.count("sort"), ledger.count("aclnnBlockSparseAttention")) == ((0, 1) if cann.is_950() else (1, 0))


def test_a_call_past_the_npus_limits_blames_its_arguments():
    q = torch.zeros(1, 2, 256, 16, device="npu")
    with pytest.raises(ParametersInvalid, match="float16 or bfloat16 on the NPU"):
        sparse_attention(q, q, q, sparse_type="rf_v2", sparsity=0.5, latent_shape_q=(4, 8, 8))

"""The NPU's own forms of the steps of sparse attention."""

import os

import pytest
import torch

from mindiesd import ParametersInvalid, sparse_attention
from mindiesd._attention import means
from mindiesd._attention.geometry import Clip, Geometry
from mindiesd.sparse.clustered.clusters import LONG_SEQUENCE
from mindiesd.sparse.rainfusion.windows import window_order
from mindiesd.testing.accuracy import judge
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
    assert ledger.count("aclnnBlockSparseAttentionGrad") == 1 + arguments["softmax_lse_flag"]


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
def test_the_fused_means_equal_the_plain_ones(tokens, block, group, scale):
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


def test_the_spread_survives_a_large_common_offset():
    key = Draw(torch.bfloat16)(1, 2, 200, 16) / 4 + 8
    found = torch.ops.mindiesd_internal.pool_groups(key.npu(), key.npu(), 128, 32)[2]
    torch.testing.assert_close(found.cpu(), means.pool_groups(key, key, 128, 32)[2], rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_clusters_a_long_sequence_as_tightly_as_float32(dtype):
    draw, tokens = Draw(torch.float32), LONG_SEQUENCE + 70
    centres = draw(1, 2, 100, 8)[:, :, draw(tokens).argsort() % 100]
    x, members = (300 * centres + 30 * draw(1, 2, tokens, 8) + 2000).to(dtype), torch.arange(6, tokens)
    metric = 1e4 * torch.eye(8).expand(1, 2, -1, -1)

    def spread(device):
        order = torch.ops.mindiesd_internal.cluster_tokens(*(t.to(device) for t in (x, members, metric)), 128, 32).cpu()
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
    is_950 = os.environ.get("STAND_IN_CHIP", "").startswith("Ascend950")
    assert (ledger.count("sort"), ledger.count("aclnnBlockSparseAttention")) == ((0, 1) if is_950 else (1, 0))


def test_a_call_past_the_npus_limits_blames_its_arguments():
    q = torch.zeros(1, 2, 256, 16, device="npu")
    with pytest.raises(ParametersInvalid, match="float16 or bfloat16 on the NPU"):
        sparse_attention(q, q, q, sparse_type="rf_v2", sparsity=0.5, latent_shape_q=(4, 8, 8))

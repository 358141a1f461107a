import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindiesd import ParametersInvalid, sparse_attention, sparsify
from mindiesd.sparse.ada_bsa.heaviest_blocks import Rule, keep_by_weight
from mindiesd.testing import rounding
from mindiesd.testing.record import Draw

from ..helpers import peak_bytes
from .test_sparse_attention import assert_attends, operands

ROW = torch.tensor([4, 0.5, 3, 0.25, 2, 1, 0.125, 1.5, 0.75, 0.375, 0.0625, 2.4375])
select = torch.ops.mindiesd_internal.heaviest_blocks


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        (Rule(0.6, 0, True), [0, 2, 4, 7, 11]),
        (Rule(0.6, 0, False), [0, 2, 4, 11]),
        (Rule(0.9, 0, True), [0, 1, 2, 4, 5, 7, 8, 11]),
        (Rule(1, 0.5, True), [0, 1, 2, 4, 5, 7, 8, 11]),
        (Rule(0.9, 0.75, True), [0, 2, 4, 7, 11]),
        (Rule(1, 0, True), list(range(12))),
        (Rule(1, 1, True), [0, 2, 11]),
        (Rule(0, 0, True), [0, 2, 11]),
    ],
    ids=str,
)
def test_the_rule_on_one_row(rule, kept, device):
    assert keep_by_weight(ROW.to(device), rule).cpu().nonzero().flatten().tolist() == kept


def test_the_cap_rounds_down_in_float32_and_spares_short_rows():
    assert keep_by_weight(ROW[:10], Rule(1, 0.8, True)).sum() == 3  # 10 * (1 - 0.8) is just under 2
    assert keep_by_weight(ROW[:9], Rule(1, 0.8, True)).all()


@given(
    queries=st.integers(1, 90),
    keys=st.integers(8, 300),
    block=st.sampled_from([8, 16, 24, 2**30]),
    threshold=st.sampled_from([0.3, 0.85, 1.0]),
    sparsity=st.sampled_from([0.0, 0.5, 0.75, 1.0]),
    keep_sink=st.booleans(),
)
def test_the_selection_follows_its_reference(queries, keys, block, **rule):
    q, k, _ = operands(queries, keys, torch.float32, size=12)
    expected = rounding.heaviest_blocks(q.double(), k.double(), block, -1.5, **rule)
    assert torch.equal(select(q, k, block, -1.5, **rule), expected)


@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
def test_as_sglang_calls_it(layout, device):
    q, k, v = operands(300, 1413)
    q, axis = 4 * q, layout.index("S")
    settings = {"scale": 0.2, "is_causal": False, "head_num": 4, "input_layout": layout, "inner_precise": 0}
    settings |= {"txt_len": 0, "block_size": 128, "latent_shape_q": (3, 10, 10), "latent_shape_k": (3, 10, 10)}
    settings |= {"video_spans": None, "keep_sink": True, "keep_recent": True, "precision": "bf16"}
    settings |= {"mxfp4_dst_type_max": 0.0, "mxfp4_scale_alg": None, "cdf_threshold": 0.5, "sparsity": 0.5}
    out = sparse_attention(*(x.to(device).transpose(axis, 2) for x in (q, k, v)), sparse_type="ada_bsa", **settings)
    mask = select(q.to(device), k.to(device), 128, 0.2, 0.5, 0.5, True).cpu()
    expected = rounding.heaviest_blocks(q.double(), k.double(), 128, 0.2, threshold=0.5, sparsity=0.5, keep_sink=True)
    assert (mask != expected).float().mean() <= 0.02 * (device != "cpu") < 0.3 < (~mask).float().mean()
    assert out.is_contiguous()
    by_token = mask.repeat_interleave(128, 2).repeat_interleave(128, 3)[:, :, :300, :1413]
    assert_attends(out.transpose(axis, 2), q, k, v, by_token, 0.2)


@pytest.mark.parametrize(("keys", "options"), [(300, {}), (7, {"cdf_threshold": 0.1})], ids=["defaults", "under_a_run"])
def test_when_it_is_dense(keys, options, device):
    q, k, v = operands(20, keys)
    out = sparse_attention(*(x.to(device) for x in (q, k, v)), sparse_type="ada_bsa", **options)
    assert_attends(out, q, k, v, torch.tensor(True), 48**-0.5)


def test_every_device_protects_text(device):
    q, k, v = operands(20, 520)
    out = sparse_attention(*(x.to(device) for x in (q, k, v)), sparse_type="ada_bsa", cdf_threshold=0, txt_len=1)
    assert_attends(out, q, k, v, torch.tensor(True), 48**-0.5)


def test_a_nan_is_not_selected_away():
    q, k, v = operands(64, 256, torch.float32)
    k[0, 0, 100, 0] = q[1, 3, 9, 0] = torch.nan
    out = sparse_attention(q, k, v, sparse_type="ada_bsa", block_size=16, sparsity=0.8)
    assert torch.equal(out.isnan(), sparse_attention(q, k, v).isnan())


def test_beside_the_mask_memory_is_that_of_one_piece(monkeypatch):
    monkeypatch.setattr("mindiesd.sparse.ada_bsa.heaviest_blocks._SCORES_PER_PIECE", {True: 2**14, False: 2**14})
    q = Draw(torch.float32)(1, 2, 2**11, 1)
    assert peak_bytes(lambda: select(q, q[:, :1], 8, 1.0, 0.5, 0.0, True)) < 2 * 2 * (2**11 // 8) ** 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_with_gradients(dynamic):
    def call(q, k, v):
        return sparse_attention(q, k, v, sparse_type="ada_bsa", block_size=16, cdf_threshold=0.6)

    torch.compiler.reset()
    leaves = [x.requires_grad_() for x in operands(70, 200, torch.float32)]
    outs = [f(*leaves) for f in (call, torch.compile(call, fullgraph=True, dynamic=dynamic, backend="aot_eager"))]
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), leaves)) for out in outs))


@pytest.mark.parametrize(
    ("text", "blocks"),
    [({"txt_len": 17}, [0, 1]), ({"video_spans": [{"start": 0, "latent_shape": (1, 10, 14)}]}, [8, 9])],
    ids=["first", "last"],
)
def test_text_is_exact(text, blocks):
    q, k, v = operands(160, 160)
    out = sparse_attention(q, k, v, sparse_type="ada_bsa", block_size=16, sparsity=0.9, **text)
    mask = select(q, k, 16, 48**-0.5, 1.0, 0.9, True)
    mask[:, :, blocks] = mask[..., blocks] = True
    assert_attends(out, q, k, v, mask.repeat_interleave(16, 2).repeat_interleave(16, 3), 48**-0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_causal": True}, "is_causal .* got 'ada_bsa'"),
        ({"block_size": 100}, "block_size must be a multiple of 8"),
        ({"cdf_threshold": 90}, "cdf_threshold must be between 0 and 1"),
        ({"keep_sink": "False"}, "keep_sink must be a bool"),
        ({"compensate": True}, "compensate"),
        ({"txt_len": 10}, "txt_len must be at most"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ParametersInvalid, match=message):
        sparse_attention(*operands(9, 9), sparse_type="ada_bsa", **change)


def test_sparsify_offers_only_methods_that_keep_text_exact():
    with pytest.raises(ParametersInvalid, match="method must be one of 'clustered', 'rainfusion', got"):
        sparsify(torch.nn.Linear(2, 2), method="ada_bsa")

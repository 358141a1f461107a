import dataclasses
import os
import signal
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mindiesd
from mindiesd.testing.accuracy import assert_accurate
from mindiesd.testing.attention import BLOCK_SPARSE, CASES, RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import to_device

from .. import cann
from ..helpers import DTYPES, check_against_reference, peak_bytes

rainfusion = torch.ops.mindie.rainfusionattention_mindie_sd

RAINFUSION_SIGNATURE = (
    "(Tensor query, Tensor key, Tensor value, Tensor select_idx, Tensor select_num_idx, int[] blockshape, "
    "Tensor? attn_mask=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, Tensor? block_table=None, "
    "str q_input_layout='TND', str kv_input_layout='TND', int head_num=1, int mask_type=0, float scale=1.0, "
    "int inner_precise=1, int block_size=0) -> (Tensor, Tensor)"
)


@st.composite
def cases(draw, for_npu=False):
    samples, kv_heads = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    lengths = st.tuples(*[st.integers(0, 280)] * samples)
    return AttentionCase(
        q_lens=draw(lengths),
        kv_lens=draw(lengths),
        heads=kv_heads * draw(st.sampled_from([1, 2] if for_npu else [1, 2, 3])),
        kv_heads=kv_heads,
        head_size=draw(st.integers(1, 128 if for_npu else 256)),
        block=(draw(st.integers(8, 300)), draw(st.sampled_from([128, 256]) if for_npu else st.integers(1, 300))),
        layout=draw(st.sampled_from(["TND", "BNSD"])),
        density=draw(st.sampled_from([0.7, 0.3, 1.0])),
        seed=draw(st.integers(0, 1000)),
    )


@pytest.mark.parametrize("name", RAINFUSION.operators)
def test_the_schema_is_the_vendors(name):
    assert torch._C._get_schema(name, "") == torch._C.parse_schema(name + RAINFUSION_SIGNATURE)


def test_the_reference_agrees_with_masked_sdpa():
    arguments = CASES["even_batch"].with_mask(torch.float64)
    mask = arguments["block_sparse_mask"].bool().repeat_interleave(128, -1).repeat_interleave(128, -2)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(arguments[n] for n in ("query", "key", "value")), mask
    )
    torch.testing.assert_close(BLOCK_SPARSE.reference(arguments, torch.float64)[0], expected)


@settings(
    max_examples=10 if torch.cuda.is_available() or cann.in_use() else 25
)  # a GPU compiles, and the stand-in is slow
@given(data=st.data())
def test_random_calls(device, data):
    case = data.draw(cases(for_npu=device == "npu"))
    dtype = data.draw(st.sampled_from(DTYPES[1:] if device == "npu" else DTYPES))
    check_against_reference(RAINFUSION, case.with_tables(dtype), device)
    check_against_reference(BLOCK_SPARSE, case.with_mask(dtype), device)


@pytest.mark.parametrize("case", ["ragged_last_block", "even_batch"])
def test_lengths_and_precision_may_be_omitted(case, device):
    arguments = CASES[case].with_tables(torch.bfloat16)
    for name in ("actual_seq_qlen", "actual_seq_kvlen", "inner_precise"):
        del arguments[name]
    check_against_reference(RAINFUSION, arguments, device)


def test_a_strided_head_axis(device):
    arguments = AttentionCase(head_size=128).with_tables(torch.float16)
    arguments |= {name: arguments[name][..., 1::2] for name in ("query", "key", "value")}
    check_against_reference(RAINFUSION, arguments, device)


def test_keys_broadcast_over_heads_and_unaligned(device):
    arguments = AttentionCase(head_size=65).with_tables(torch.float16)
    arguments["query"] = arguments["query"][..., 1:]
    arguments |= {name: arguments[name][:, :1, 1:].expand(-1, 2, -1) for name in ("key", "value")}
    check_against_reference(RAINFUSION, arguments, device)


@pytest.mark.parametrize("lengths", [(130, 130), (130, 140)])
def test_nan_stays_in_its_sample(lengths, device):
    arguments = AttentionCase(q_lens=lengths, kv_lens=lengths, density=1).with_tables(torch.bfloat16)
    arguments["value"][130] = torch.nan
    out = rainfusion(**to_device(arguments, device))[0].cpu()
    assert out[:130].isfinite().all()
    assert out[130:].isnan().all()


@pytest.mark.parametrize("operand", ["query", "key"])
def test_a_nan_score_is_not_swallowed(operand, device):
    arguments = AttentionCase(density=1).with_tables(torch.bfloat16)
    arguments[operand][7, 0, 3] = torch.nan
    out = rainfusion(**to_device(arguments, device))[0].cpu()
    assert out[7, 0].isnan().all()
    assert out[:, 1].isfinite().all()


def test_any_order_and_duplicates(device):
    arguments = AttentionCase(kv_lens=(384 if device == "npu" else 300,)).with_tables(torch.bfloat16)
    row = [2, 0, 1, 99] if device == "npu" and cann.is_950() else [2, 0, 2, 1, 99]  # it counts a block once
    tables = {"select_idx": torch.tensor(row).expand(3, 2, -1), "select_num_idx": torch.full((3, 2), len(row) - 1)}
    check_against_reference(RAINFUSION, arguments | tables, device)


@pytest.mark.parametrize(
    ("table", "value"),
    [("select_idx", -1), ("select_idx", 3), ("select_idx", 2**32), ("select_num_idx", -1), ("select_num_idx", 4)],
)
def test_bad_table_values_raise(table, value, device, monkeypatch):
    if device != "cpu":
        monkeypatch.setenv("MINDIESD_CHECK_INDICES", "1")
    arguments = AttentionCase(density=1).with_tables(torch.bfloat16)
    arguments[table][2, 1] = value
    with pytest.raises(RuntimeError, match=rf"{table}\[2, 1.*got {value}"):
        rainfusion(**to_device(arguments, device))


def test_an_index_is_judged_by_its_own_sample():
    arguments = AttentionCase(q_lens=(1, 1), kv_lens=(300, 100), density=1).with_tables(torch.float32)
    arguments["select_idx"][1, 0, 0] = 1
    with pytest.raises(RuntimeError, match="its sample's 1 key blocks, got 1"):
        rainfusion(**arguments)


def test_backward_memory_is_linear():
    def peak(tokens):
        arguments = AttentionCase((tokens,), (tokens,), density=1).with_tables(torch.bfloat16)
        query = arguments["query"].requires_grad_()
        out, _ = rainfusion(**arguments)
        return peak_bytes(lambda: torch.autograd.grad(out, query, query))

    assert 2 * peak(512) < peak(2048) <= 4 * peak(512)


def test_a_result_may_be_changed_in_place_before_the_backward_pass():
    arguments = AttentionCase().with_tables(torch.float32)
    query = arguments["query"].requires_grad_()
    doubled, plain = rainfusion(**arguments)[0].mul_(2), rainfusion(**arguments)[0]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), query) for out in (doubled, 2 * plain)))


@pytest.mark.parametrize("operand", ["query", "key", "value", "upstream"])
def test_a_nan_crosses_no_pair_of_blocks_that_is_dropped(operand, device):
    """The short last block and the rows of unequal length are padded inside the backward pass."""
    arguments = AttentionCase().with_mask(torch.float16)
    arguments["block_sparse_mask"] = torch.tensor([[[1, 1, 0], [1, 1, 0], [0, 0, 1]], torch.eye(3).tolist()])[
        None
    ].bool()
    arguments["upstream"] = torch.ones_like(arguments["query"])
    for poisoned, clean in ((0, slice(256, None)), (299, slice(0, 256))):
        given = to_device(arguments, device)
        given[operand][poisoned] = torch.nan
        upstream, leaves = given.pop("upstream"), [given[name].requires_grad_() for name in ("query", "key", "value")]
        out = mindiesd.ops.block_sparse_attention(**given)[0]
        grads = torch.autograd.grad(out, leaves, upstream)
        assert all(x[clean].isfinite().all() for x in (out, *grads))
        assert grads[0][poisoned].isnan().all()


def test_a_scale_of_zero_keeps_a_nan(device):
    arguments = AttentionCase(density=1, scale=0.0).with_tables(torch.float16)
    arguments["query"][7, 0, 3] = torch.nan
    assert rainfusion(**to_device(arguments, device))[0].cpu().isnan().any(2).nonzero().tolist() == [[7, 0]]


class TestWrapper:
    arguments = AttentionCase().with_tables(torch.bfloat16)

    def call(self, device="cpu", **options):
        given = to_device({n: self.arguments[n] for n in ("query", "key", "value", "select_idx")}, device)
        return mindiesd.rain_fusion_attention(**given | options)

    def test_defaults(self, device):
        exact, plain = (RAINFUSION.reference(self.arguments, dtype)[0] for dtype in (torch.float64, torch.bfloat16))
        assert_accurate(self.call(device), exact, plain)

    def test_returns_the_log_sum_exp(self, device):
        record = dataclasses.replace(RAINFUSION, nan_on_npu=())
        check_against_reference(record, self.arguments, device, lambda **_: self.call(device, return_lse=True))

    @pytest.mark.parametrize("lengths", [(300,), np.array([300]), torch.tensor([300])])
    def test_lengths_may_be_any_host_sequence(self, lengths):
        assert torch.equal(self.call(actual_seq_lengths=lengths, head_num=2), self.call())

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("query", [1.0]),
            ("key", torch.zeros(3)),
            ("select_idx", None),
            ("select_num_idx", torch.zeros(1)),
            ("input_layout", "BSND"),
            ("scale", "1"),
            ("head_num", 3),
            ("blockshape", 128),
            ("blockshape", [128.0, 128]),
            ("blockshape", [128, 2**70]),
            ("actual_seq_lengths", [100, 300]),
            ("actual_seq_lengths_kv", [7]),
        ],
    )
    def test_errors_name_the_argument(self, name, value):
        with pytest.raises(mindiesd.ParametersInvalid, match=f"{name} must") as caught:
            self.call(**{name: value})
        assert isinstance(caught.value, ValueError)

    def test_one_graph_serves_every_length(self):
        torch.compiler.reset()
        graphs = []
        compiled = torch.compile(
            mindiesd.rain_fusion_attention, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
        )
        for tokens in (400, 700):
            a = AttentionCase(q_lens=(tokens,), kv_lens=(tokens,)).with_tables(torch.float32)
            out = compiled(a["query"], a["key"], a["value"], select_idx=a["select_idx"])
            assert torch.equal(out, rainfusion(**a)[0])
        assert len(graphs) == 1


def test_a_signal_handler_stops_a_long_call_on_the_cpu():
    """The whole call would take many minutes, and run into the tests' time limit."""

    def interrupt(*_):
        raise KeyboardInterrupt

    x, before = torch.zeros(1, 1, 2**22, 8), signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            mindiesd.ops.block_sparse_attention(x, x, x, block_shape=(2**16, 2**16))
    finally:
        signal.signal(signal.SIGUSR1, before)

"""What only a real GPU can show. The record-driven tests run there too, on the default kernel."""

import pytest
import torch

from mindiesd import attention_forward, attention_forward_varlen, ops, sparse_attention
from mindiesd._cuda.attention import SWITCH
from mindiesd._native.builder import find_nvcc
from mindiesd.cli.info import collect
from mindiesd.testing.attention import CASES, RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import to_device

from ..helpers import DTYPES, check_against_reference
from . import checks_8bit
from .bad_tables import check_bad_rows_are_nan

pytestmark = pytest.mark.cuda
rainfusion = torch.ops.mindiesd.rainfusionattention
VIDEO = {"sparse_type": "rf_v2", "sparsity": 0.8, "txt_len": 8, "input_layout": "BSND"}


@pytest.fixture(params=["triton", "hopper"])
def kernel(request, monkeypatch):
    if request.param == "hopper" and (torch.cuda.get_device_capability() != (9, 0) or find_nvcc() is None):
        pytest.skip("needs a Hopper GPU and nvcc")
    monkeypatch.setenv(SWITCH, request.param)
    return request.param


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_each_kernel(name, dtype, kernel):
    case = CASES[name]
    if kernel == "hopper" and (case.head_size not in (64, 128) or case.block[0] % 128 or case.block[1] % 128):
        with pytest.raises(RuntimeError, match="cannot serve this call: it needs"):
            rainfusion(**to_device(case.with_tables(dtype), "cuda"))
    else:
        check_against_reference(RAINFUSION, case.with_tables(dtype), "cuda")


@pytest.mark.parametrize("block", [128, 256])
def test_bad_entries(kernel, block):
    check_bad_rows_are_nan(rainfusion, "cuda", block)


def test_bad_entries_in_a_table_of_no_width():
    arguments = to_device(AttentionCase((300,), (300,)).with_tables(torch.float16), "cuda")
    arguments["select_num_idx"].zero_()[1, 0] = 1
    out, lse = rainfusion(**arguments | {"select_idx": arguments["select_idx"][..., :0]})
    assert out[128:256, 0].isnan().all() and lse.isnan().sum() == 128 and not out.nan_to_num().any()


@pytest.mark.parametrize("size", [64, 128])
def test_many_uneven_jobs_are_right_and_repeatable(size, kernel):
    case = AttentionCase((5000, 5000), (4500, 4500), heads=8, head_size=size, density=0.06, magnitude=2)
    arguments = case.with_tables(torch.bfloat16)
    arguments["select_idx"][::17], arguments["select_num_idx"][::17] = torch.arange(36), 36
    check_against_reference(RAINFUSION, arguments, "cuda")
    on_gpu = to_device(arguments, "cuda")
    first = rainfusion(**on_gpu)[0]
    assert all(torch.equal(rainfusion(**on_gpu)[0], first) for _ in range(20))


def test_offsets_past_32_bits(kernel):
    arguments = to_device(AttentionCase(density=1).with_tables(torch.bfloat16), "cuda")
    spread = arguments["key"].new_empty(300 * 2**24).as_strided((300, 2, 64), (2**24, 64, 1)).copy_(arguments["key"])
    expected = rainfusion(**arguments | {"query": arguments["key"], "value": arguments["key"]})
    result = rainfusion(**arguments | dict.fromkeys(("query", "key", "value"), spread))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_no_synchronisation_even_for_a_new_geometry(kernel):
    q = torch.randn(2, 8 + 5 * 9 * 30, 2, 64, device="cuda").half()
    ragged = to_device(CASES["packed_batch"].with_mask(torch.float16), "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = [
                sparse_attention(q, q, q, latent_shape_q=(5, 9, 30), **VIDEO),
                sparse_attention(q, q, q, **VIDEO | {"sparse_type": "clustered"}),
                sparse_attention(q, q, q, **VIDEO | {"sparse_type": "ada_bsa"}),
                torch.ops.mindiesd.block_sparse_attention(**ragged)[0],
            ]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(result.isfinite().all() for result in results)


def test_graph_capture(kernel):
    """Capture also fails for any launch that is not on the current stream."""
    q = torch.randn(1, 8 + 8 * 16 * 16, 2, 128, device="cuda").bfloat16()
    ragged = to_device(CASES["packed_batch"].with_tables(torch.float16), "cuda")

    def work():
        return (
            sparse_attention(q, q, q, latent_shape_q=(8, 16, 16), **VIDEO),
            sparse_attention(q, q, q, **VIDEO | {"sparse_type": "clustered"}),
            attention_forward_varlen(q[0], q[0], q[0], [0, 56, 2056], [0, 1000, 2056], causal=True),
            rainfusion(**ragged),
        )

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work()
    for _ in range(2):
        q.normal_()
        ragged["value"].normal_()
        graph.replay()
        torch.testing.assert_close(captured, work(), rtol=0, atol=0)


def test_a_second_gpu(kernel):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU only")
    check_against_reference(RAINFUSION, AttentionCase().with_tables(torch.float16), "cuda:1")


def test_long_dense_attention_goes_to_the_hopper_kernel(kernel):
    q, k, v = torch.randn(3, 1, 8200, 2, 128, device="cuda").bfloat16()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = attention_forward(q, k, v)
    assert any("attend_run_hopper" in event.name for event in profile.events()) == (kernel == "hopper")
    assert out.is_contiguous()
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2).double() for x in (q, k, v)))
    torch.testing.assert_close(out.double(), exact.transpose(1, 2), rtol=0.01, atol=1e-3)


def test_layers_reach_past_32_bits_and_can_be_captured():
    x = torch.empty(2**16 + 2, 2**16, device="cuda", dtype=torch.bfloat16)[:, :128].normal_()
    expected, graph = ops.rms_norm(x.contiguous()), torch.cuda.CUDAGraph()
    ops.rms_norm(x)
    with torch.cuda.graph(graph):
        captured = ops.rms_norm(x)
    graph.replay()
    assert torch.equal(captured, expected)


def test_a_remembered_launch_is_not_reused_for_other_alignments():
    buffer = torch.randn(8 * 64 + 8, device="cuda").half()
    for start in (0, 8, 0, 1, 8, 1):
        x = buffer[start : start + 8 * 64].view(8, 64)
        torch.testing.assert_close(ops.rms_norm(x).cpu(), ops.rms_norm(x.cpu()))


def test_info_names_the_kernel(kernel):
    report = collect()["cuda"]
    assert report["status"] == "works"
    assert f"{kernel} serves" in report["attention"].lower()
    assert report["backward"] == "Triton serves every call"


@pytest.mark.parametrize("name", checks_8bit.ATTENTION)
def test_attention_in_8_bits(name):
    checks_8bit.check_attention(name, "cuda")


@pytest.mark.parametrize("case", [*checks_8bit.REORDERING, (torch.bfloat16, 128, 128)], ids=str)
def test_rounding_while_reordering(case):
    checks_8bit.check_rounding_while_reordering(*case, "cuda")


@pytest.mark.parametrize("case", [*checks_8bit.INT8_LAYERS, (torch.bfloat16, 1300, 512, 768, True)], ids=str)
def test_int8_layer(case):
    checks_8bit.check_int8_layer(*case, "cuda")


def test_mxfp8_rounding():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU that has FP8")
    checks_8bit.check_mxfp8_rounding("cuda")

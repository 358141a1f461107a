"""What a quantised layer computes, on every device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from mindiesd import ParametersInvalid
from mindiesd._linear import int8 as linear_int8
from mindiesd._linear import mxfp8 as linear_mxfp8
from mindiesd.bench import SUBJECTS
from mindiesd.bench.race import Setting
from mindiesd.bench.timing import time_race

from .checks import (
    INT8,
    MXFP8,
    ROUNDING,
    assert_rounds_to,
    each_algorithm,
    exact_output,
    float_layer,
    online,
    quantized_copy,
    refused,
)
from .toys import tokens

sizes = st.sampled_from([1, 2, 7, 8, 16, 17, 32, 33, 96, 128])
leading_axes = st.lists(st.sampled_from([0, 1, 1, 2, 5, 17]), max_size=2)


@given(leading_axes, sizes, sizes, st.booleans(), st.sampled_from([torch.bfloat16, torch.float16]))
def test_matches_the_definition(device, served, leading, inputs, outputs, bias, dtype):
    original, x = float_layer(inputs, outputs, bias), tokens(*leading, inputs, dtype=torch.float32)
    y = quantized_copy(original, served, device, dtype)(x.to(device))
    assert y.dtype == dtype
    assert_rounds_to(y, exact_output(original, served, x.to(dtype)))


@each_algorithm
def test_rows_in_several_pieces(algorithm, monkeypatch):
    monkeypatch.setattr(linear_int8, "_CPU_ROWS", 16)
    monkeypatch.setattr(linear_int8, "_STRIP_ELEMENTS", 16)
    monkeypatch.setattr(linear_mxfp8, "_ELEMENTS", 8 * 72)
    x = tokens(37, 72, dtype=torch.float32)
    assert_rounds_to(quantized_copy(float_layer(), algorithm).float()(x), exact_output(float_layer(), algorithm, x))


@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_row_affects_only_itself(device, served, poison):
    original, x = float_layer(), tokens(6, 72)
    x[1], x[2], x[3] = 0, x[2] * 1e30, x[3] * 1e-30
    exact = exact_output(original, served, x)
    x[4, 70] = poison
    y = quantized_copy(original, served, device)(x.to(device)).cpu()
    assert not y[4].isfinite().any()
    assert torch.equal(y[1], original.bias.bfloat16())
    for row in (0, 2, 3, 5):
        assert_rounds_to(y[row].to(device), exact[row])


def test_a_row_of_the_weight_affects_only_its_column(device, served):
    original, x = float_layer(), tokens(3, 72)
    original.weight.data[0] = 0
    exact = exact_output(original, served, x)
    original.weight.data[10, 3] = torch.nan
    y = quantized_copy(original, served, device)(x.to(device))
    assert y[:, 10].isnan().all()
    assert_rounds_to(y[:, :10], exact[:, :10])


def test_views_give_the_result_of_their_copies(device, served):
    layer, x = quantized_copy(float_layer(), served, device), tokens(144, 144).to(device)
    for view in (
        x[:72, :5].T,
        x[:5, ::2],
        x[:1, 1:73].expand(4, 72),
        x.as_strided((5, 72), (1, 1)),
        x[:3, :1].expand(3, 72),
    ):
        assert torch.equal(layer(view), layer(view.contiguous()))


def test_the_longest_sums_do_not_overflow(device):
    longest = 65535 if device == "npu" else 2**17  # the limit of A2 and A3
    original = float_layer(longest, 2, bias=False)
    original.weight.data[0], original.weight.data[1] = 1, -1
    y = quantized_copy(original, INT8, device)(torch.ones(longest).to(device))
    assert y.tolist() == pytest.approx([longest, -longest], rel=0, abs=int(device == "npu"))
    with refused(wider := float_layer(2**17 + 1, 1), "131073 input features.*at most 131072"):
        online(wider)


def test_autocast_changes_nothing(device, served):
    layer, x = quantized_copy(float_layer(), served, device), tokens(3, 72).to(device)
    with torch.autocast(device, torch.float16):
        y = layer(x)
    torch.testing.assert_close(y, layer(x), rtol=0, atol=0)


def test_the_gradient_passes_straight_through(device, served):
    original, x, grad = float_layer(), tokens(2, 3, 72).to(device).requires_grad_(), tokens(2, 3, 11)
    quantized_copy(original, served, device)(x).backward(grad.to(device))
    exact = grad.double() @ ROUNDING[served](original.weight.detach())
    torch.testing.assert_close(x.grad.cpu().double(), exact, rtol=0, atol=2**-7 * exact.abs().max().item())


@each_algorithm
def test_transforms(algorithm):
    layer, x = quantized_copy(float_layer(), algorithm).float(), tokens(3, 72, dtype=torch.float32)
    assert torch.equal(torch.vmap(layer)(x), layer(x))
    jacobians = torch.vmap(torch.func.jacrev(layer))(x)
    assert_rounds_to(jacobians[2], ROUNDING[algorithm](float_layer().weight.detach()))
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(layer, (x,), (x,))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(3, 144), r"end in 72 features, got shape \[3, 144\]"),
        (torch.zeros(()), "end in 72 features"),
        (torch.zeros(3, 72, dtype=torch.int8), "must be floating-point"),
        (torch.zeros(3, 72, device="meta"), "on the layer's device"),
    ],
)
def test_bad_inputs(x, message):
    with pytest.raises(ParametersInvalid, match=message):
        quantized_copy(float_layer(), INT8)(x)


def test_a_cpu_without_vnni_multiplies_floats(monkeypatch):
    monkeypatch.setattr("mindiesd._arguments._warned", set())
    monkeypatch.setattr(linear_int8, "_cpu_multiplies_int8", lambda: False)
    layer, x = quantized_copy(float_layer(), INT8), tokens(5, 72)
    with pytest.warns(UserWarning, match="lacks AVX-512 VNNI") as said:
        assert_rounds_to(layer(x), exact_output(float_layer(), INT8, x))
    assert len(said) == 1


def test_dequantising_is_said_once_when_it_first_happens(monkeypatch):
    monkeypatch.setattr("mindiesd._arguments._warned", set())
    model = quantized_copy(nn.Sequential(float_layer(8, 8), float_layer(8, 8)), MXFP8)  # it may yet move to a device
    with pytest.warns(UserWarning, match="W8A8_MXFP8 layers have no 8-bit kernel") as said:
        model(tokens(8))
    assert len(said) == 1


@given(st.sampled_from([0, 1, 16, 17, 33]), sizes, sizes)
def test_the_route_for_cuda_meets_the_rules_of_cublas(rows, inputs, outputs):
    def strict_int_mm(a, b):
        assert len(a) > 16
        assert b.shape[0] % 8 == b.shape[1] % 8 == 0
        assert a.is_contiguous()
        assert b.T.is_contiguous()
        return a.int() @ b.int()

    original, x = float_layer(inputs, outputs), tokens(rows, inputs)
    layer = quantized_copy(original, INT8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear_int8, "int_mm", strict_int_mm)
        patch.setattr(linear_int8, "_CUDA_ELEMENTS", 2048)
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        y = linear_int8.through_cublas(x, layer.weight.codes, layer.weight.scale, layer.bias)
    assert_rounds_to(y, exact_output(original, INT8, x))


@pytest.mark.parametrize("has_vnni", [False, True])
def test_the_compiler_sees_the_parts_if_the_product_is_fast(has_vnni, monkeypatch):
    monkeypatch.setattr(linear_int8, "_cpu_multiplies_int8", lambda: has_vnni)
    layer, targets = quantized_copy(float_layer(), INT8), []

    def record(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return make_boxed_func(graph)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=aot_autograd(fw_compiler=record), fullgraph=True, dynamic=True)
    for rows in (40, 7):
        assert_rounds_to(compiled(tokens(rows, 72)), exact_output(float_layer(), INT8, tokens(rows, 72)))
    assert targets.count(torch.ops.aten._int_mm.default) == has_vnni


def test_the_benchmark_times_it_beside_float_layers():
    (case,) = SUBJECTS["quantized_linear"](setting := Setting(torch.device("cpu"), torch.bfloat16, quick=True))
    result = time_race(case.prepare(), setting, 1)
    assert "float32 nn.Linear" in result.peers
    assert not result.notes, "the peers' results must agree with ours"
    assert result.facts["weight memory over bfloat16's"] == pytest.approx((64 + 6) / (2 * 64 + 2))

"""Gradients against autograd through the float64 references, and autocast."""

from dataclasses import replace

import pytest
import torch

from mindiesd import ops
from mindiesd.testing import RECORDS
from mindiesd.testing.accuracy import assert_accurate
from mindiesd.testing.attention import CASES
from mindiesd.testing.record import find_operator, to_device

from ..helpers import DTYPES, as_tuple

# With these the softmax is one-hot, and its gradient is rounding noise times a huge factor.
ILL_CONDITIONED = ("large_scores", "huge_scores")
SAMPLES = [
    pytest.param(record, sample, id=f"{record.name}-{sample.name}")
    for record in RECORDS
    for sample in record.samples
    if sample.name not in ILL_CONDITIONED and sample.runs_on_npu
]


def gradients(call, arguments, ignored_outputs):
    leaves = {
        n: v.detach().requires_grad_() for n, v in arguments.items() if torch.is_tensor(v) and v.is_floating_point()
    }
    outputs = [
        y for i, y in enumerate(as_tuple(call(arguments | leaves))) if y.requires_grad and i not in ignored_outputs
    ]
    # Exact in every dtype, and different along every axis.
    upstream = [(torch.arange(y.numel()) * 5 % 7 - 3).view(y.shape).div(4).to(y) for y in outputs]
    if not outputs:
        return [torch.zeros_like(leaf) for leaf in leaves.values()]
    return torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)


@pytest.mark.parametrize(("record", "sample"), SAMPLES)
def test_gradients(record, sample, device, dtype=None):
    dtype = dtype or (torch.float16 if device == "npu" else torch.float32)
    arguments, operator = sample.make(dtype), find_operator(record.operators[0])
    ignored = record.nan_on_npu if device == "npu" else ()
    doubled = {n: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for n, v in arguments.items()}
    ours = gradients(lambda a: operator(**a), to_device(arguments, device), ignored)
    exact = gradients(lambda a: record.reference(a, torch.float64), doubled, ignored)
    plain = gradients(lambda a: record.reference(a, dtype), arguments, ignored)
    for result, expected, rounded in zip(ours, exact, plain, strict=True):
        assert result.dtype == rounded.dtype
        coarsest = max(dtype, result.dtype, key=lambda candidate: torch.finfo(candidate).eps)
        assert_accurate(result, expected, rounded, coarsest)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["small_blocks", "uneven_key_block", "head_size_256"])
def test_attention_gradients_past_the_npus_limits(name, dtype):
    test_gradients(RECORDS[0], next(sample for sample in RECORDS[0].samples if sample.name == name), "cpu", dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_gradients_in_16_bits(record, dtype):
    for sample in record.samples[:3]:
        test_gradients(record, sample, "cpu", dtype)


def test_the_values_gradient_is_right_for_huge_scores():
    case = replace(CASES["head_size_256"], magnitude=3000)
    arguments = case.with_tables(torch.float16)
    ours = gradients(lambda a: find_operator(RECORDS[0].operators[0])(**a), arguments, (1,))
    plain = gradients(lambda a: RECORDS[0].reference(a, torch.float64), arguments, (1,))
    torch.testing.assert_close(ours[2], plain[2])


def test_a_tensor_passed_twice_and_second_derivatives():
    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (first,) = torch.autograd.grad(ops.mul_add(x, x, x).sum(), x, create_graph=True)
    torch.testing.assert_close(first, 1 + 2 * x)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], torch.full_like(x, 2))


def test_unsupported_derivatives_raise():
    arguments = CASES["one_token"].with_mask(torch.float32)
    query = arguments["query"].requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ops.block_sparse_attention(**arguments)[0].sum(), query, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ops.fast_gelu(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


F = torch.nn.functional
AUTOCAST_PAIRS = {
    "attention": (lambda x: ops.block_sparse_attention(x, x, x)[0], lambda x: F.scaled_dot_product_attention(x, x, x)),
    "layernorm": (lambda x: ops.layernorm(x, [8])[0], lambda x: F.layer_norm(x, [8])),
    "adaln": (lambda x: ops.adaln(x, x, x), lambda x: F.layer_norm(x, [8])),
    "rms_norm": (ops.rms_norm, lambda x: F.rms_norm(x, [8])),
    "matmul": (lambda x: ops.matmulv2(x[0, 0], x[0, 0].float()), lambda x: x[0, 0] @ x[0, 0].float()),
    "mul_add": (lambda x: ops.mul_add(x, x, x), lambda x: torch.addcmul(x, x, x)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", AUTOCAST_PAIRS)
def test_autocast_gives_the_dtype_of_the_matching_torch_function(name, dtype, device):
    x = torch.ones(1, 2, 8, 8, dtype=dtype).to(device).requires_grad_()
    with torch.autocast(device, torch.float16):
        ours, theirs = (function(x) for function in AUTOCAST_PAIRS[name])
    assert ours.dtype == theirs.dtype
    assert torch.autograd.grad(ours.sum(), x)[0].dtype == dtype

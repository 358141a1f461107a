"""The operators outside attention, on awkward values, views and sizes."""

import random

import pytest
import torch

from mindiesd import ParametersInvalid, ops
from mindiesd.testing import RECORDS
from mindiesd.testing.record import ATTENTION_KERNELS, Draw, find_operator

from ..helpers import DTYPES, as_tuple, check_against_reference, run_python

each_record = pytest.mark.parametrize(
    "record",
    [r for r in RECORDS if r.implementation != ATTENTION_KERNELS and r.name.split("_")[0] != "la"],
    ids=lambda record: record.name,
)


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def normalised(x, eps, centred=True):
    x = x.double() - x.double().mean(-1, keepdim=True) * centred
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


LAYER_NORMS = {
    "layernorm": lambda x: ops.layernorm(x, x.shape[-1:], eps=1e-6)[0],
    "adaln": lambda x: ops.adaln(x, torch.zeros_like(x), torch.zeros_like(x), epsilon=1e-6),
    "norm_rope_concat": lambda x: ops.norm_rope_concat(*[x[None, None]] * 3, norm_type=1, eps=1e-6)[0][0, :, 0],
}


@pytest.mark.parametrize("name", LAYER_NORMS)
@pytest.mark.parametrize("width", [3, 100, 1536, 5120])
def test_rows_far_from_zero(name, width):
    means = torch.tensor([0, 0.1, 7, -9, 1234.567, -60000.3, 1e12, 3e38])[:, None]
    for dtype in (torch.float32, torch.bfloat16):
        assert not LAYER_NORMS[name](means[4:].to(dtype).repeat(1, width)).any()
    for spread in (0, 1e-3, 1):
        x = means + spread * Draw(torch.float32)(len(means), width)
        torch.testing.assert_close(LAYER_NORMS[name](x).double(), normalised(x, 1e-6), atol=3e-6, rtol=1e-6)


@pytest.mark.parametrize("size", [1e-30, 1e-21, 1e19, 1e37])
def test_rows_whose_squares_leave_float32(size):
    x = Draw(torch.float32)(3, 70) * size
    torch.testing.assert_close(ops.rms_norm(x, None, 0), normalised(x, 0, centred=False).float())
    torch.testing.assert_close(ops.layernorm(x, [70], eps=0)[0], normalised(x, 0).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bias", [-1024.25, -65536.5])
def test_a_float32_bias_that_cancels_the_product(bias, dtype):
    a, b = torch.full((2, 3, 2), 32.0, dtype=dtype), torch.full((2, 2, 4), -int(bias) / 64, dtype=dtype)
    for out in (ops.matmulv2(a[0], b[0], torch.full((4,), bias)), ops.batchmatmulv2(a, b, torch.full((4,), bias))):
        assert out.dtype == dtype and (out == bias - int(bias)).all()


def test_the_gradient_of_a_scale_that_float16_cannot_hold():
    x = torch.ones(4, dtype=torch.float16, requires_grad=True)
    ops.muls_add(x, x.detach(), 1e5).backward(torch.full_like(x, 2**-10))
    torch.testing.assert_close(x.grad, torch.full_like(x, 1e5 / 1024))


@each_record
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_go_where_the_mathematics_sends_them(record, poison):
    choose = random.Random(0)
    for sample, dtype in zip(record.samples[:3], DTYPES, strict=False):
        for name, tensor in tensors_of(sample.make(dtype)).items():
            arguments = sample.make(dtype) | {name: tensor.contiguous()}
            arguments[name].view(-1)[choose.randrange(tensor.numel())] = poison
            results = as_tuple(find_operator(record.operators[0])(**arguments))
            for result, exact in zip(results, record.reference(arguments, torch.float64), strict=True):
                assert torch.equal(result.isfinite(), exact.isfinite()), (sample.name, name)
                assert poison == poison or torch.equal(result.isnan(), exact.isnan()), (sample.name, name)


def any_view(tensor, choose):
    """Of the same shape: transposed, expanded, overlapping, misaligned or lazily negated."""
    strides = [choose.choice([0, 1, 1, 2, 3, 7, 64]) for _ in tensor.shape]
    memory = Draw(tensor.dtype)(4 + sum(size * stride for size, stride in zip(tensor.shape, strides, strict=True)))
    view = memory.as_strided(tensor.shape, strides, choose.randrange(4))
    return torch._neg_view(view) if choose.random() < 0.1 else view


@each_record
def test_any_view_gives_the_result_of_its_copy(record):
    choose, operator = random.Random(0), find_operator(record.operators[0])
    for _ in range(30):
        arguments = choose.choice(record.samples).make(choose.choice(DTYPES))
        views = {name: any_view(x, choose) for name, x in tensors_of(arguments).items() if choose.random() < 0.7}
        copies = {name: view.resolve_neg().contiguous() for name, view in views.items()}
        if "matmul" in record.name:  # ATen's order of summation depends on the strides
            check_against_reference(record, arguments | copies, "cpu", lambda a=arguments | views, **_: operator(**a))
        else:
            torch.testing.assert_close(operator(**arguments | views), operator(**arguments | copies), atol=0, rtol=0)


def huge(*shape):
    return torch.zeros(()).expand(shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.rope(x, x, x, 3),
        lambda x: ops.adaln(x, x, x),
        lambda x: ops.adaln_v2(x[..., :0], x[..., :0], x[..., :0]),
        lambda x: ops.layernorm(x, x.shape, x),
        lambda x: ops.layernorm(x[..., :0], [0]),
        ops.rms_norm,
        ops.fast_gelu,
        lambda x: ops.mul_add(x, x, x),
        lambda x: ops.residual_gate_add(x, x, x),
        lambda x: ops.muls_add(x, x, 2.0),
        lambda x: ops.norm_rope_concat(x[:, :1], x[:, :1], x[:, :1], x),
        lambda x: ops.norm_rope_concat(*[x[..., :0]] * 3),
        lambda x: ops.matmulv2(huge(2**20, 1), huge(1, 2**20)),
        lambda x: ops.matmulv2(huge(1, 2**40), huge(2**40, 1)),
        lambda x: ops.batchmatmulv2(huge(2**20, 2**10, 0), huge(0, 2**10)),
        lambda x: ops.batchmatmulv3(huge(2**20, 1, 1), huge(1, 1, 2**20)),
        lambda x: ops.batchmatmulv3duo(x[0], x[0].mT),
    ],
)
def test_an_absurd_size_is_refused(call):
    with pytest.raises(ParametersInvalid, match=r"fewer than 2\^34 elements"):
        call(huge(1, 2**20, 2**20, 8))


@each_record
def test_text_is_no_flag_and_no_number(record):
    operator = find_operator(record.operators[0])
    for argument in operator._schema.arguments:
        if "Tensor" not in str(argument.type):
            with pytest.raises(RuntimeError, match=f"argument '{argument.name}'"):
                operator(**record.samples[0].make(torch.float32) | {argument.name: "False"})


def test_norm_rope_concat_names_what_it_ignores():
    code = """
        import mindiesd, torch
        x, w = torch.ones(1, 2, 1, 4), torch.ones(4)
        for _ in range(2):
            mindiesd.ops.norm_rope_concat(x, x, x, norm_key_weight=w, norm_query_bias=w, rope_cos=w[None])
    """
    warnings = run_python(code).stderr
    assert [warnings.count(f"ignores {name}") for name in ("norm_key_weight", "norm_query_bias", "rope_sin")] == [1] * 3

"""The backward kernels on a real GPU: the interpreter's checks, and what it cannot show."""

import pytest
import torch

from mindiesd import sparse_attention
from mindiesd.testing.attention import RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import to_device

from ..helpers import DTYPES
from . import gradient_checks as checks

pytestmark = pytest.mark.cuda
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
METHODS = [
    {"sparse_type": "rf_v2", "latent_shape_q": (5, 9, 30)},
    {"sparse_type": "rf_v2", "latent_shape_q": (5, 9, 30), "compensate": True},
    {"sparse_type": "clustered"},
]


@each_dtype
@pytest.mark.parametrize("name", checks.GRADIENT_CASES)
def test_case(name, dtype):
    checks.check_case(name, dtype, "cuda")


@each_dtype
@pytest.mark.parametrize("name", checks.MEANS_CASES)
def test_means(name, dtype):
    checks.check_means(name, dtype, "cuda")


@each_dtype
def test_bad_entries(dtype):
    checks.check_bad_entries(dtype, "cuda")


@each_dtype
@pytest.mark.parametrize("operand", checks.OPERANDS)
def test_a_nan_stays_in_its_blocks(operand, dtype):
    checks.check_a_nan_stays_in_its_blocks(operand, dtype, "cuda")


@pytest.mark.parametrize("check", checks.SINGLE_CHECKS, ids=lambda check: check.__name__)
def test_single(check):
    check("cuda")


@pytest.mark.parametrize("size", [64, 128])
def test_many_uneven_jobs_are_right_and_repeatable(size):
    case = AttentionCase((3000, 3000), (2500, 2500), 8, 2, size, density=0.2)
    arguments = case.with_tables(torch.bfloat16)
    first = checks.ours(RAINFUSION, arguments, "cuda")
    checks.compare(first, RAINFUSION, arguments)
    for _ in range(10):
        torch.testing.assert_close(checks.ours(RAINFUSION, arguments, "cuda"), first, rtol=0, atol=0)


def test_offsets_past_32_bits():
    arguments = to_device(AttentionCase(density=1).with_tables(torch.bfloat16), "cuda")
    x, grad_lse = arguments["key"], torch.ones(300, 2, device="cuda")
    spread = x.new_empty(300 * 2**24).as_strided((300, 2, 64), (2**24, 64, 1)).copy_(x)
    found, expected = (
        checks.backward(arguments | dict.fromkeys(("query", "key", "value"), y), y, grad_lse) for y in (spread, x)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", METHODS, ids=["rainfusion", "compensated", "clustered"])
def test_no_synchronisation_and_the_same_bits_each_time(options):
    leaves = [torch.randn(2, 2, 5 * 9 * 30, 64, device="cuda").half().requires_grad_() for _ in range(3)]
    out = sparse_attention(*leaves, sparsity=0.8, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (torch.autograd.grad(out, leaves, out.detach(), retain_graph=True) for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second, rtol=0, atol=0)

"""Which kernel serves a call, on an imagined Hopper GPU."""

import pytest
import torch

from mindiesd._cuda import attention
from mindiesd._cuda.run import Run


@pytest.fixture(autouse=True)
def hopper_is_there(monkeypatch):
    monkeypatch.setattr(attention, "KERNELS", [k._replace(unavailable=lambda _: None) for k in attention.KERNELS])
    monkeypatch.delenv(attention.SWITCH, raising=False)


def run_of(dtype=torch.bfloat16, size=128, block=128, offset=0):
    x, table = torch.zeros(256 * size + offset, dtype=dtype)[offset:].view(1, 1, 256, size), torch.zeros(1, 1, 2, 2)
    return Run(x, x, x, table, table[..., 0], x, x[..., 0], block, block, 1.0)


def test_the_first_kernel_is_named_for_cpp_to_launch():
    assert torch.ops.mindiesd_internal.attend_run(*run_of()) == "mindiesd_internal::attend_run_hopper"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": torch.float32}, "float16"),
        ({"size": 96}, "head size"),
        ({"block": 64}, "block"),
        ({"offset": 1}, "16 bytes"),
    ],
)
def test_a_refusal_passes_the_call_on_or_is_explained(change, reason, monkeypatch):
    assert attention.choose_kernel(run_of(**change)).name == "triton"
    monkeypatch.setenv(attention.SWITCH, "hopper")
    with pytest.raises(
        RuntimeError, match=f"hopper cannot serve this call: it needs.*{reason}.*triton cannot.*is hopper"
    ):
        attention.choose_kernel(run_of(**change))


def test_the_list_says_what_is_used(monkeypatch):
    monkeypatch.setenv(attention.SWITCH, "triton")
    described = attention.describe_kernels(torch.device("cpu"))
    assert described == {"hopper": "not used: MINDIESD_CUDA_KERNEL is triton", "triton": "serves every call"}

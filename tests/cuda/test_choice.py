"""Which kernel serves a call, on an imagined Hopper GPU."""

import pytest
import torch

from mindiesd._cuda import attention, dense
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


@pytest.mark.parametrize("token_axis", [1, 2])
def test_long_dense_attention_keeps_the_layout_of_the_query(token_axis, monkeypatch):
    monkeypatch.setattr(dense, "why_not", lambda *_: None)
    q = torch.empty(2, 8192, 3, 128, dtype=torch.bfloat16, device="meta").transpose(1, 2)
    q = q if token_axis == 1 else q.contiguous()
    assert dense._hopper_beats_sdpa(q, q, q) and dense._attend(q, q, q, None, None, 1.0).stride() == q.stride()


def test_grouped_heads_in_float32_do_not_ask_sdpa_to_group_them(monkeypatch):
    asked = []
    monkeypatch.setattr("mindiesd._attention.dense.sdpa.scaled_dot_product_attention", lambda *_, **k: asked.append(k))
    for dtype in (torch.float32, torch.float16):
        q = torch.zeros(1, 4, 8, 8, dtype=dtype)
        dense._attend(q, q[:, :2], q[:, :2], None, None, 1.0)
    assert [options["enable_gqa"] for options in asked] == [False, True]


def test_the_list_says_what_is_used(monkeypatch):
    monkeypatch.setenv(attention.SWITCH, "triton")
    described = attention.describe_kernels(torch.device("cpu"))
    assert described == {"hopper": "not used: MINDIESD_CUDA_KERNEL is triton", "triton": "serves every call"}

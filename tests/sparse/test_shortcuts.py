"""The steps that a GPU takes where no gradient is wanted, here in their plain forms."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from mindiesd import sparse_attention
from mindiesd.testing.record import Draw

GRID = {"latent_shape_q": (5, 8, 9), "txt_len": 7, "sparsity": 0.6, "block_size": 64, "input_layout": "BSND"}
METHODS = {
    "clustered": {"sparse_type": "clustered"},
    "compensated": {"sparse_type": "rf_v2", "compensate": True},
    "rainfusion": {"sparse_type": "rf_v2"},
}
mix = partial(sparse_attention, precision="mix", **GRID | METHODS["clustered"])


@pytest.fixture
def shortcuts(monkeypatch):
    monkeypatch.setattr("mindiesd.sparse.method.has_fused_steps", lambda x: True)


def operands(tokens=367):
    draw = Draw(torch.float32)
    return draw(2, tokens, 4, 24), draw(2, tokens, 2, 24) + 3, draw(2, tokens, 2, 24)


def with_its_shortcuts(call):
    with profile(activities=[ProfilerActivity.CPU]) as run:
        out = call()
    names = {event.name.removeprefix("mindiesd_internal::") for event in run.events()}
    return out, {"merge_and_undo"} & names | ({"attend_codes"} & names if "attend_8bit" not in names else set())


@pytest.mark.parametrize("precision", ["bf16", "mix", "fp8"])
@pytest.mark.parametrize("method", METHODS)
def test_they_change_no_result(method, precision, request):
    call = partial(sparse_attention, *operands(), precision=precision, **GRID | METHODS[method])
    expected = call()
    request.getfixturevalue("shortcuts")
    out, taken = with_its_shortcuts(call)
    assert ("merge_and_undo" in taken) == (method != "rainfusion" and precision != "fp8")
    assert ("attend_codes" in taken) == (precision == "mix")
    assert out.is_contiguous()
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("precision", "step"), [("mix", "attend_codes"), ("bf16", "merge_and_undo")])
def test_the_copies_of_the_keys_and_values_are_freed_before_a_result_is_allocated(precision, step, shortcuts):
    copies, alive = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.name().endswith(step):
                alive.extend(not copy.expired() for copy in copies)
            result = op(*args, **(kwargs or {}))
            if op.name().endswith("reorder_operands"):
                copies.extend(StorageWeakRef(x.untyped_storage()) for x in result[:3])
            return result

    with Watch():
        mix(*operands(), precision=precision)
    assert alive == [True, False, False]


@pytest.mark.parametrize("trained", range(3))
def test_they_lose_no_gradient(trained, request):
    qkv = operands()

    def loss(x):
        return mix(*qkv[:trained], x, *qkv[trained + 1 :]).square().sum()

    def gradients():
        leaf = qkv[trained].clone().requires_grad_()
        mapped = torch.func.grad(lambda x: torch.vmap(loss)(x[None]).sum())  # in which nothing requires a gradient
        return torch.autograd.grad(loss(leaf), leaf)[0], mapped(qkv[trained])

    expected = gradients()
    request.getfixturevalue("shortcuts")
    torch.testing.assert_close(gradients(), expected)


def test_an_exported_program_can_be_trained(shortcuts):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return mix(q, k, v)

    with torch.no_grad():
        exported = torch.export.export(Attention(), operands()).module()
    leaves = [x.requires_grad_() for x in operands()]
    torch.testing.assert_close(*(torch.autograd.grad(call(*leaves).square().sum(), leaves) for call in (exported, mix)))


@pytest.mark.parametrize(("method", "precision"), [("clustered", "bf16"), ("rainfusion", "mix")])
def test_another_trace_refuses_to_be_trained(method, precision, shortcuts):
    traced = make_fx(lambda q, k, v: sparse_attention(q, k, v, precision=precision, **GRID | METHODS[method]))(
        *operands()
    )
    with pytest.raises(RuntimeError, match="traced for inference"):
        traced(*(x.requires_grad_() for x in operands())).sum().backward()


def test_they_compile_once_for_all_lengths(shortcuts):
    call = partial(sparse_attention, sparse_type="clustered", sparsity=0.6, block_size=64, input_layout="BSND")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *qkv: call(*qkv, precision="mix"), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for tokens, stance in ((367, "default"), (500, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            out, taken = with_its_shortcuts(partial(compiled, *operands(tokens)))
        assert len(taken) == 2
        assert torch.equal(out, call(*operands(tokens), precision="mix"))


def test_the_fakes_of_the_rounded_forms():
    q, k, v = (x.transpose(1, 2) for x in operands(100))
    ops, source, check = torch.ops.mindiesd_internal, torch.arange(100).int(), {"test_utils": "test_faketensor"}
    arguments = q, k, v, source, source, 64, 64, True
    codes = ops.reorder_operands(*arguments)[5:]
    for op, given in ((ops.reorder_operands, arguments), (ops.attend_codes, (q, *codes, None, None, 100, 64, 0.2))):
        assert torch.library.opcheck(op, given, **check) == {"test_faketensor": "SUCCESS"}

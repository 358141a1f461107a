"""Other libraries' kernels within a sparsified model."""

import functools
import inspect
import sys

import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, dispatch_attention_fn
from torch.nn.attention.flex_attention import create_block_mask

from mindiesd import attention_forward_varlen, sparse_attention, sparsify

from . import stand_ins
from .expected import BLOCK, SMALL, assert_close
from .stand_ins import CALLS, early_third, exact, flash_attn_func, flash_attn_varlen_func, sageattn, third
from .toys import TOKENS, Calls, operands

SCALE = 0.4
WHOLE, EACH = torch.tensor([0, TOKENS]), torch.tensor([0, TOKENS, 2 * TOKENS])


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    for name, module in stand_ins.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    CALLS.clear()
    torch.compiler.reset()


def clustered(q, k, v):
    return sparse_attention(
        q, k, v, scale=SCALE, input_layout="BSND", sparse_type="clustered", sparsity=0.8, block_size=BLOCK
    )


def tokens_first(count=TOKENS):
    return [x.transpose(1, 2).contiguous().requires_grad_() for x in operands(count)]


def packed(kernel, *rest):
    return lambda *x: kernel(*(y.flatten(0, 1) for y in x), EACH, EACH, *rest, softmax_scale=SCALE).view(x[0].shape)


KERNELS = {
    "flash": lambda *x: flash_attn_func(*x, 0.0, SCALE, window_size=(-1, -1), deterministic=True),
    "qkv": lambda *x: stand_ins.flash_attn_qkvpacked_func(torch.stack(x, 2), softmax_scale=SCALE),
    "varlen": packed(flash_attn_varlen_func, TOKENS, TOKENS),
    "one_sample": lambda *x: torch.stack(
        [flash_attn_varlen_func(*y, WHOLE, WHOLE, TOKENS, TOKENS, softmax_scale=SCALE) for y in zip(*x, strict=True)]
    ),
    "third": lambda *x: third(*x, SCALE, num_splits=1),
    "early_third": lambda *x: early_third(*x, SCALE)[0],
    "sage_nhd": lambda q, k, v: sageattn(q=q, k=k, v=v, tensor_layout="NHD", sm_scale=SCALE),
    "sage_hnd": lambda *x: sageattn(*(y.transpose(1, 2) for y in x), sm_scale=SCALE, smooth_k=True).transpose(1, 2),
    "ours": packed(attention_forward_varlen),
}


@pytest.mark.parametrize(
    ("name", "compiled"),
    [*((name, False) for name in KERNELS), *((name, True) for name in ("varlen", "sage_hnd", "ours"))],
)
def test_sparse_and_dense_steps_with_their_gradients(name, compiled):
    def with_gradients(function):
        out = function(*inputs)
        return out, torch.autograd.grad(out.square().sum(), inputs)

    model, inputs = Calls(KERNELS[name]), tokens_first()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with sparsify(model, **SMALL, dense_steps=1) as sparse:
        with sparse.step(0, 2):
            assert_close(with_gradients(run), with_gradients(lambda *x: exact(*x, SCALE)))
        assert set(CALLS) == (set() if name == "ours" else {SCALE})
        CALLS.clear()
        with sparse.step(1, 2):
            assert_close(with_gradients(run), with_gradients(clustered))
    (layer,) = sparse.report().layers
    assert not CALLS and layer.sparse_calls == layer.dense_calls > 0


@pytest.mark.parametrize("kernel", [flash_attn_varlen_func, attention_forward_varlen])
def test_packed_samples_of_different_lengths_stay_apart(kernel):
    (q, k, v), lengths = (x.flatten(0, 1) for x in tokens_first()), [300, 0, 12, 200]
    ends = torch.tensor([0, *lengths]).cumsum(0).int()
    samples = list(zip(*(x[None].split(lengths, 1) for x in (q, k, v)), strict=True))
    wanted = torch.cat([clustered(*samples[0]), exact(*samples[2], SCALE), clustered(*samples[3])], 1)[0]
    model = Calls(kernel)
    with sparsify(model, **SMALL | {"min_tokens": 100}):
        assert_close(model(q, k, v, ends, ends, 300, 300, softmax_scale=SCALE), wanted)


def test_keys_beyond_the_last_offset_are_not_seen():
    (q, k, v), model = (x[0] for x in tokens_first()), Calls(flash_attn_varlen_func)
    with sparsify(model, **SMALL):
        found = model(q, k, v, WHOLE, torch.tensor([0, 200]), TOKENS, TOKENS, softmax_scale=SCALE)
    assert_close(found, clustered(q[None], k[None, :200], v[None, :200])[0])


def test_packed_cross_attention_to_as_many_keys_stays_with_its_kernel():
    class Reader(torch.nn.Module):
        def forward(self, x, context):
            return KERNELS["varlen"](*(y.unflatten(2, (2, -1)) for y in (x, context, context)))

    model = Reader()
    with pytest.warns(UserWarning, match="cross-attention"), sparsify(model, **SMALL):
        model(*(x.flatten(2) for x in tokens_first()[:2]))
    assert len(CALLS) == 1


@pytest.mark.filterwarnings("ignore:No attention was sparse")
def test_a_kernel_that_is_neither_a_function_nor_an_operator_is_passed_over(monkeypatch):
    monkeypatch.setattr(stand_ins, "sageattn", functools.partial(exact, scale=None))
    model = Calls(stand_ins.sageattn)
    with sparsify(model, **SMALL):
        assert_close(model(*tokens_first()), exact(*tokens_first(), None))


@pytest.mark.parametrize(
    ("kernel", "option", "value"),
    [
        (flash_attn_func, "window_size", (8, 0)),
        (flash_attn_func, "softcap", 30.0),
        (flash_attn_func, "alibi_slopes", torch.zeros(2)),
        (flash_attn_func, "return_attn_probs", True),
        (flash_attn_func, "causal", True),
        (third, "qv", torch.zeros(1)),
        (sageattn, "return_lse", True),
        (sageattn, "an_option_of_a_later_release", 2),
    ],
)
def test_an_option_that_we_lack_stays_with_its_kernel(kernel, option, value):
    model = Calls(kernel)
    with pytest.warns(UserWarning, match=option), sparsify(model, **SMALL) as sparse:
        model(*tokens_first(), **{option: value})
    assert len(CALLS) == 1 and option in sparse.report().layers[0].reason


def test_other_callers_are_unaffected_and_removal_restores_the_function(monkeypatch):
    monkeypatch.setattr("mindiesd.integrations.sparsify.models.watcher._in_use", set())  # other tests' models
    sparsify(Calls()).remove()
    before, inputs = (sageattn.__code__, sageattn.__kwdefaults__, dict(vars(sageattn))), tokens_first()
    signature = inspect.signature(sageattn)
    with sparsify(Calls(sageattn), **SMALL):
        assert torch.equal(sageattn(*inputs, "NHD"), exact(*inputs, None)) and inspect.signature(sageattn) == signature
    assert (sageattn.__code__, sageattn.__kwdefaults__, vars(sageattn)) == before


def test_a_kernel_that_was_compiled_before_and_is_compiled_after(monkeypatch):
    monkeypatch.setattr("mindiesd.integrations.sparsify.models.watcher._in_use", set())
    sparsify(Calls()).remove()
    model, inputs = Calls(KERNELS["sage_nhd"]), tokens_first()
    run = torch.compile(lambda *x: model(*x), backend="eager", fullgraph=True)
    dense = run(*inputs)
    with sparsify(model, **SMALL):
        assert_close(run(*inputs), clustered(*inputs))
    torch.compiler.reset()
    assert torch.equal(run(*inputs), dense)


@pytest.mark.parametrize("kind", ["padding", "blocks"])
def test_a_back_end_of_diffusers_gets_its_own_mask(kind, monkeypatch):
    def backend(query, attn_mask, **_):
        CALLS.append(attn_mask)
        return query

    mask = (torch.arange(TOKENS) < 200).expand(2, -1)
    mask = mask if kind == "padding" else create_block_mask(lambda b, h, q, k: q >= k, 1, 1, TOKENS, TOKENS, "cpu")
    monkeypatch.setitem(_AttentionBackendRegistry._backends, AttentionBackendName.FLEX, backend)
    model = Calls(dispatch_attention_fn)
    with pytest.warns(UserWarning, match="No attention was sparse"), sparsify(model):
        model(*tokens_first(), mask, backend="flex")
    assert len(CALLS) == 1 and CALLS[0] is mask

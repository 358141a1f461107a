"""What `sparsify` reaches, what it leaves exact, and what it reports."""

import concurrent.futures
import copy
import pickle
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention.bias import causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

from mindiesd import ParametersInvalid, attention_forward, sparse_attention, sparsify

from ..helpers import run
from .expected import BLOCK, SMALL, assert_close, differ
from .host_reads import HostReads
from .toys import TOKENS, WIDTH, Calls, Toy, operands, relative_error, sparse_names, tokens

pytestmark = pytest.mark.usefixtures("no_gradients")


def clustered(q, k, v, sparsity=0.8):
    return sparse_attention(q, k, v, sparse_type="clustered", sparsity=sparsity, block_size=BLOCK)


@pytest.mark.parametrize(
    "function",
    [
        sdpa,
        torch.ops.aten.scaled_dot_product_attention,
        lambda q, k, v: sdpa(query=q, key=k, value=v, attn_mask=torch.ones(TOKENS, TOKENS, dtype=torch.bool)),
        lambda *x: attention_forward(*x, head_first=True),
    ],
    ids=["sdpa", "aten", "keywords", "ours"],
)
def test_it_reaches(function):
    model, (q, k, v) = Calls(function), operands()
    with sparsify(model, **SMALL):
        assert_close(model(q, k, v), clustered(q, k, v))


def test_without_an_axis_of_heads_each_entry_is_a_sample():
    model, qkv = Calls(sdpa), [x.flatten(0, 1) for x in operands()]
    with sparsify(model, **SMALL):
        assert_close(model(*qkv), clustered(*(x[:, None] for x in qkv))[:, 0])


def test_grouped_heads_a_scale_and_autocast():
    model, (q, _, _), (_, k, v) = Calls(), operands(heads=4), operands()
    with sparsify(model, **SMALL):
        assert_close(model(q, k, v, scale=0.5, enable_gqa=True), clustered(2 * q, k, v))
        with torch.autocast("cpu"):
            assert torch.equal(model(k, k.bfloat16(), v), clustered(k, k, v))


def test_pytorchs_own_transformer():
    torch.manual_seed(0)
    model = nn.Transformer(WIDTH, 2, 1, 1, 8, batch_first=True).eval()
    inputs = {
        "src": tokens(),
        "tgt": tokens(seed=2),
        "src_key_padding_mask": (torch.arange(TOKENS) > 200).expand(2, -1),
    }
    inputs["memory_key_padding_mask"] = inputs["src_key_padding_mask"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nested tensors")
        dense = model(**inputs)
    with sparsify(model, 0.0, **SMALL) as sparse:
        assert_close(model(**inputs), dense)
    assert [(x.name, x.reason) for x in sparse.report().layers] == [
        ("encoder.layers.0.self_attn", None),
        ("decoder.layers.0.self_attn", None),
        ("decoder.layers.0.multihead_attn", "cross-attention"),
    ]


KEYS = torch.stack([torch.arange(TOKENS) < 200, torch.arange(TOKENS) % 5 > 0])[:, None, None]


@pytest.mark.parametrize(
    "mask",
    [
        KEYS,
        KEYS[:1],
        KEYS[1, 0],
        KEYS.repeat(1, 2, TOKENS, 1),
        KEYS & KEYS.mT,
        torch.where(KEYS, 0, -torch.inf),
        torch.where(KEYS, 0, -10000.0),
    ],
    ids=["keys", "one_sample", "two_axes", "repeated", "queries_too", "infinite", "large"],
)
def test_padding_has_no_weight(mask, monkeypatch):
    monkeypatch.setattr("mindiesd.integrations.sparsify.pieces._ROWS_PER_STEP", 100)
    model, (q, k, v) = Calls(), operands()
    wanted = sdpa(q, k, v, mask)
    for sample in range(2):
        row = mask.expand(2, 2, TOKENS, TOKENS)[sample, 0, 1]
        real = row if row.dtype == torch.bool else row == 0
        wanted[sample, :, real] = clustered(*(x[sample, :, real][None] for x in (q, k, v)))[0]
        k[sample, :, ~real] = v[sample, :, ~real] = torch.nan
    with sparsify(model, **SMALL):
        assert_close(model(q, k, v, mask), wanted)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_changes_between_layers(mode):
    model, x = Toy(), tokens()

    @model.blocks[1].register_forward_pre_hook
    def change(*_):
        mask.copy_(KEYS.flip(0))

    with mode():
        dense = model(x, attn_mask=(mask := KEYS.clone()))
        with sparsify(model, 0.0, **SMALL):
            assert_close(model(x, attn_mask=mask.copy_(KEYS)), dense)


OTHER_MASK = "a mask that is not key padding"


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v: sdpa(q, k[:, :, :99], v[:, :, :99]), "cross-attention"),
        (lambda *x: sdpa(*x, is_causal=True), "causal attention"),
        (lambda *x: attention_forward(*x, head_first=True, is_causal=True), "causal attention"),
        (lambda *x: sdpa(*x, dropout_p=0.5), "dropout"),
        (lambda *x: sdpa(*x, torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()), OTHER_MASK),
        (lambda *x: sdpa(*x, KEYS.transpose(0, 1)), OTHER_MASK),
        (lambda *x: sdpa(*x, KEYS.float()), OTHER_MASK),
        (lambda *x: sdpa(*x, torch.where(KEYS & KEYS.mT, 0, -10000.0)), OTHER_MASK),
        (lambda *x: sdpa(*x, causal_upper_left(TOKENS, TOKENS)), OTHER_MASK),
        (lambda *x: sdpa(*x, KEYS & False), OTHER_MASK),
        (lambda q, k, v: sdpa(q, k, v[..., :8]), "different shapes"),
        (lambda *x: sdpa(*(each.double() for each in x)), "dtype"),
        (lambda *x: sdpa(*(each[:, :, :99] for each in x)), "a sequence shorter than min_tokens=100"),
    ],
)
def test_what_stays_exact_says_why_and_warns_once(function, reason):
    model = Calls(function)

    def result():
        torch.manual_seed(0)
        return model(*operands())

    dense = result()
    with pytest.warns(UserWarning, match=reason) as caught, sparsify(model, **SMALL | {"min_tokens": 100}) as sparse:
        assert torch.equal(result(), dense) and len(caught) == 1
        result()
    (layer,) = sparse.report().layers
    assert len(caught) == 1 and (layer.sparse_calls, layer.dense_calls, layer.kept) == (0, 2, 1)
    assert reason in layer.reason and reason in str(sparse.report())


@pytest.mark.parametrize("shape", [(2, TOKENS), (TOKENS, 2), (2, 16, 16)], ids=str)
def test_cross_attention_to_as_many_tokens(shape):
    class Reader(nn.Module):
        def forward(self, x, context=None, cond=None):
            return sdpa(x, *[x if context is None else context.view(x.shape)] * 2)

    model, x, context = Reader(), tokens(), tokens(seed=2)
    with sparsify(model, **SMALL):
        assert differ(model(x), sdpa(x, x, x))
        with pytest.warns(UserWarning, match="cross-attention"):
            assert torch.equal(model(x, context.view(*shape, -1), tokens(7)), sdpa(x, context, context))


def test_cross_attention_to_a_longer_input_of_any_name():
    class Reader(nn.Module):
        def forward(self, x, audio):
            return sdpa(x, audio, audio)

    model, inputs = Reader(), (tokens(), tokens(2 * TOKENS, seed=2))
    with pytest.warns(UserWarning, match="cross-attention"), sparsify(model, **SMALL):
        assert torch.equal(model(*inputs), Reader()(*inputs))


@pytest.mark.parametrize("projects", [False, True])
def test_cross_attention_that_comes_as_query_key_and_value(projects):
    class Attention(nn.Module):
        def forward(self, query, key, value):
            return sdpa(query, key, value)

    model, x, memory = Attention(), tokens(), tokens(seed=2)
    model.weight, inputs = (
        nn.Parameter(torch.ones(1)) if projects else None,
        (x, memory + 1 if projects else memory, memory),
    )
    with sparsify(model, **SMALL):
        assert differ(model(x, x, x), sdpa(x, x, x))
        with pytest.warns(UserWarning, match="cross-attention"):
            assert torch.equal(model(*inputs), sdpa(*inputs))


@pytest.mark.parametrize("masked", [False, True])
def test_self_attention_over_a_kv_cache(masked):
    (q, _, _), (_, k, v) = operands(), operands(3 * TOKENS)
    real = torch.arange(3 * TOKENS) >= (99 if masked else 0)
    model = Calls(lambda q: sdpa(q, k, v, real[None] if masked else None))
    with sparsify(model, **SMALL):
        assert_close(model(q), clustered(q, k[:, :, real], v[:, :, real]))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_attention_module_whose_kernel_is_unknown_is_reported(compiled):
    class Attention(nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x

    model = nn.ModuleDict({"block": Attention()})
    with pytest.warns(UserWarning, match="a kernel that sparsify cannot see"), sparsify(model) as sparse:
        (torch.compile(model.block, backend="aot_eager", fullgraph=True) if compiled else model.block)(tokens())
    assert [(x.name, x.tokens, x.dense_calls) for x in sparse.report().layers] == [("block", TOKENS, 1)]


def test_a_model_that_never_calls_sdpa_warns():
    model = nn.Linear(WIDTH, 1)
    with sparsify(model), pytest.warns(UserWarning, match="calls neither scaled_dot_product_attention"):
        model(tokens())


def test_the_report():
    model, (q, k, v) = Calls(), operands()
    with sparsify(model, 0.75, **SMALL, measure=True) as sparse:
        with HostReads() as reads:
            results = [model(q, k, v) for _ in range(2)]
        assert reads.count == 0
        with pytest.warns(UserWarning, match="causal"):
            model(q, k, v, is_causal=True)
    (layer,) = sparse.report().layers
    assert (layer.name, layer.tokens, layer.sparse_calls, layer.dense_calls) == ("Calls", TOKENS, 2, 1)
    assert layer.kept == (0.25 + 0.25 + 1) / 3 and layer.error == pytest.approx(
        relative_error(results[0], sdpa(q, k, v)), rel=0.1
    )
    assert str(sparse.report()).splitlines()[1].split()[:5] == ["Calls", "256", "2", "1", "50.0%"]


def test_the_report_folds_like_rows_and_gives_a_total():
    model = Toy((1.0,) * 6)
    with sparsify(model, 0.75, **SMALL | {"dense_layers": [0, 3]}, dense_steps=1) as sparse:
        for index in range(2):
            with sparse.step(index):
                model(tokens(batch=1 + index))
    _, dense, folded, total = str(sparse.report()).splitlines()
    assert (dense.split()[0], folded.split()[0]) == ("blocks.{0,3}", "blocks.{1-2,4-5}")
    assert sparse.report().saved == pytest.approx(0.75 * 4 / 6 * 2 / 3) and "33.3%" in total


def test_the_report_survives_function_transforms():
    def loss(x):
        return model(x, attn_mask=torch.ones(1, TOKENS, dtype=torch.bool)).square().sum()

    model, x = Toy((1.0,)), tokens()
    with sparsify(model, 0.75, **SMALL) as sparse, torch.enable_grad():
        each = torch.vmap(torch.func.grad(loss))(x[:, None])
        assert_close(each[:, 0], torch.autograd.grad(loss(x.requires_grad_()), x)[0])
    assert sparse.report().layers[0].kept == 0.25


def test_names_stay_text_in_the_table():
    model = nn.Sequential()
    model.add_module("[bold]:smile:", Toy((1.0,)))
    with sparsify(model, **SMALL) as sparse:
        model(tokens())
    assert "[bold]:smile:.blocks.0" in str(sparse.report()) and sparse.report().layers[0].error is None


@pytest.mark.parametrize(
    ("given", "left"),
    [(None, [1, 2]), ([1], [0, 2]), (["blocks.[02]"], [1]), ("*.2", [0, 1]), ([0, "blocks.2"], [1]), ([-1], [0, 1])],
    ids=str,
)
def test_dense_layers(given, left):
    model = Toy()
    with sparsify(model, **SMALL | {"dense_layers": given}) as sparse:
        model(tokens())
    assert sparse_names(sparse) == [f"blocks.{index}" for index in left]


def test_layers_count_in_running_order():
    class Backwards(Toy):
        def forward(self, x):
            return self.blocks[0](self.blocks[1](self.blocks[2](x[:, :9]).repeat(1, 20, 1)))

    model = Backwards()
    with sparsify(model, block_size=BLOCK, min_tokens=100) as sparse:
        model(tokens())
    assert [(x.name, x.reason) for x in sparse.report().layers] == [
        ("blocks.2", "a sequence shorter than min_tokens=100"),
        ("blocks.1", "dense_layers"),
        ("blocks.0", None),
    ]


@pytest.mark.parametrize(
    "bad",
    [
        {"sparsity": 1.5},
        {"sparsity": float("nan")},
        {"method": "best"},
        {"method": "rainfusion"},
        {"block_size": 0},
        {"min_tokens": -1},
        {"dense_layers": [7]},
        {"dense_layers": [-7]},
        {"dense_layers": ["block.0"]},
        {"dense_layers": 1},
        {"dense_steps": 1.5},
        {"dense_steps": True},
        {"dense_steps": (1, 2, 3)},
        {"measure": "False"},
        {"compensate": "yes"},
        {"precision": "int4"},
        {"order_lifetime": 0},
        {"plan": 3},
    ],
    ids=str,
)
def test_a_bad_argument_leaves_the_earlier_settings(bad):
    model = Toy()
    sparsify(model, **SMALL)
    before = model(tokens())
    with pytest.raises(ParametersInvalid, match=next(iter(bad))):
        sparsify(model, **bad)
    assert torch.equal(model(tokens()), before)


def test_what_is_no_model():
    with pytest.raises(ParametersInvalid, match="or a pipeline with a transformer or a unet, got str"):
        sparsify("wan")
    with pytest.raises(ParametersInvalid, match="TorchScript"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        sparsify(torch.jit.trace(nn.Identity(), tokens()))


def test_a_scheduler_of_learning_rates_makes_no_pipeline():
    model = nn.ModuleDict({"encoder": Toy((1.0,)), "decoder": Toy((1.0,))})
    model.scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    with sparsify(model, **SMALL) as sparse:
        model.decoder(model.encoder(tokens()))
    assert sparse_names(sparse) == ["encoder.blocks.0", "decoder.blocks.0"]


def test_a_second_call_replaces_the_first_and_removal_leaves_nothing():
    model, x = Toy(), tokens()
    dense, attributes = model(x), [set(vars(module)) for module in model.modules()]
    first, second = sparsify(model, 0.9, **SMALL), sparsify(model, 0.5, **SMALL)
    first.remove()
    assert differ(model(x), dense) and not first.report().layers and second.report().layers[0].kept == 0.5
    second.remove()
    second.remove()
    assert torch.equal(model(x), dense) and [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_sparse_on_its_own(duplicate):
    model, x = Toy(), tokens()
    with sparsify(model, **SMALL) as sparse:
        wanted, other = model(x), duplicate(model)
    model.blocks[0].project.weight.zero_()
    assert torch.equal(other(x), wanted) and sparse.report().layers[0].sparse_calls == 1


def test_a_part_of_a_sparse_model_is_refused():
    model = Toy()
    with sparsify(model), pytest.raises(ParametersInvalid, match="sparse already"):
        sparsify(model.blocks[1])


def test_a_forward_method_that_is_replaced_afterwards(monkeypatch):
    model = Toy()
    with sparsify(model, **SMALL) as sparse:
        monkeypatch.setattr(Toy, "forward", lambda self, x: self.blocks[2](x))
        model(tokens())
    assert sparse_names(sparse) == ["blocks.2"] and "forward" not in vars(model)


def test_other_models_and_threads_stay_dense():
    model, other, x, found = Toy(), Toy(), tokens(), []
    dense = other(x)

    @model.blocks[1].project.register_forward_hook
    def meanwhile(*_):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(other, x).result())

    with sparsify(model, **SMALL):
        assert differ(model(x), dense) and torch.equal(other(x), dense) and torch.equal(found[0], dense)


def test_concurrent_requests_are_all_counted():
    model, requests, both_inside = Toy(), [tokens(), tokens(160, seed=2)], threading.Barrier(2, timeout=60)
    with sparsify(model, **SMALL) as sparse:
        alone = [model(x) for x in requests]

        @model.blocks[1].project.register_forward_hook
        def meet(*_):
            both_inside.wait()

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            assert_close(list(pool.map(torch.no_grad()(model), requests)), alone)
    assert [layer.sparse_calls for layer in sparse.report().layers] == [4] * 3


def test_an_interrupted_call_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, (q, k, v) = Toy(), operands()
    dense = sdpa(q, k, v)
    sparsify(model, **SMALL)
    model.blocks[1].project.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(tokens())
    assert torch.equal(sdpa(q, k, v), dense)


def test_the_core_needs_no_model_library_or_compiler():
    program = """
import sys, torch, mindiesd
model = torch.nn.TransformerEncoderLayer(32, 2, 8, batch_first=True).eval()
with mindiesd.sparsify(model, min_tokens=0, dense_layers=()) as sparse, torch.no_grad():
    model(torch.randn(1, 512, 32))
assert sparse.report().layers[0].sparse_calls == 1
assert not {"diffusers", "transformers", "torch._dynamo", "rich", "matplotlib"} & set(sys.modules)
"""
    run(sys.executable, "-c", program)

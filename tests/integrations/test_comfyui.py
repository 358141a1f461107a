"""The node, in a stand-in for ComfyUI. `make test-comfyui` runs it in the real one."""

import json
from unittest import mock

import pytest
import torch

from mindiesd.integrations import comfyui
from mindiesd.integrations.sparsify import layer
from mindiesd.utils import ParametersInvalid

from ..helpers import ROOT
from .comfyui_stand_in import TEXT, Model, Patcher, kernel, sample

((NAME, NODE),) = comfyui.NODE_CLASS_MAPPINGS.items()
INPUTS = NODE.INPUT_TYPES()["required"]
DEFAULTS = {name: options["default"] for name, (_, options) in INPUTS.items() if name != "model"}
ONE_STEP = (0.5, 0.0)


def sparse(patcher, **changes):
    (result,) = getattr(NODE(), NODE.FUNCTION)(model=patcher, **DEFAULTS | {"min_tokens": 500} | changes)
    return result


def exact_calls(model):
    return [bool((out - exact).abs().max() < 1e-5) for out, exact in model.calls]


@pytest.fixture
def log():
    with mock.patch.object(comfyui, "_log") as log:
        yield log


def test_the_example_workflow_and_the_tooltips():
    workflow = json.loads((ROOT / "examples/comfyui_wan.json").read_text())
    (inputs,) = (node["inputs"] for node in workflow.values() if node["class_type"] == NAME)
    assert inputs == DEFAULTS | {"model": mock.ANY}
    assert all(options["tooltip"] for _, options in INPUTS.values())


@pytest.mark.parametrize(
    ("changes", "options", "sparse_calls"),
    [
        ({}, {}, [0, 1, 1, 1, 1]),
        ({"start_percent": 0.3, "end_percent": 0.8}, {}, [0, 0, 1, 1, 0]),
        ({}, {"sigmas": (0.4, 0.2, 0.0)}, [1, 1]),  # a sampler that starts late
        ({}, {"sigmas": (1.0, 0.8, 0.0), "calls_per_step": 2}, [0, 0, 1, 1]),
    ],
)
def test_the_share_of_the_schedule(changes, options, sparse_calls):
    sample(sparse(Patcher(model := Model()), dense_layers="0 - 1,", **changes), **options)
    assert exact_calls(model) == [x for is_sparse in sparse_calls for x in (*[True] * 4, not is_sparse, True)]


def test_the_original_is_untouched_and_each_run_has_its_own_report_and_orders(log):
    original = Patcher(Model())
    dense, patched = sample(original, ONE_STEP), sparse(sparse(original, sparsity=0.1))
    with mock.patch.object(layer, "find_order", wraps=layer.find_order) as find:
        assert torch.equal(sample(patched, (0.6, 0.4, 0.0)), sample(patched, (0.6, 0.4, 0.0)))
    assert find.call_count == 2 * 2  # runs and sparse layers, whatever the steps
    first, second = (call.args[1] for call in log.info.call_args_list)
    assert first == second
    assert [(x.sparse_calls, x.dense_calls) for x in first.layers] == [(0, 2), (0, 6), (2, 0), (2, 0)]
    assert first.layers[-1].kept < 0.5
    assert (original.model_options, original.wrappers) == ({"transformer_options": {}}, {})
    assert torch.equal(sample(original, ONE_STEP), dense)


def test_dense_calls_reach_an_override_that_is_set_later():
    patched, other = sparse(Patcher(Model())), mock.Mock(wraps=lambda function, *a, **k: function(*a, **k))
    patched.model_options["transformer_options"]["optimized_attention_override"] = other
    sample(patched, ONE_STEP)
    assert [(x.args[0], x.args[2].shape[1]) for x in other.call_args_list] == [(kernel, 600), *[(kernel, TEXT)] * 3]
    assert other.call_args.kwargs["_inside_attn_wrapper"]


def test_joined_text_is_exact_and_its_padding_is_unseen():
    mask = torch.zeros(1, 1, 600 + TEXT)
    mask[..., -5:] = -torch.finfo().max
    sample(sparse(Patcher(model := Model(joins=True))), ONE_STEP, mask=mask)
    assert exact_calls(model) == [True, False, False]
    torch.testing.assert_close(*(x[:, :, 600:] for x in model.calls[-1]))


def test_the_scale_is_honoured(log):
    sample(sparse(Patcher(model := Model(scale=0.7)), sparsity=0.0), ONE_STEP)
    assert all(exact_calls(model))
    assert log.info.call_args.args[1].layers[-1].sparse_calls == 1


@pytest.mark.parametrize(
    ("keywords", "changes", "text_tokens", "reason"),
    [
        ({}, {"min_tokens": 601}, TEXT, "min_tokens=601"),
        ({}, {}, 600, "cross-attention"),
        ({"is_causal": True}, {}, TEXT, "causal"),
        ({"mask": torch.ones(1, 600, 600).tril()}, {}, TEXT, "not key padding"),
    ],
)
def test_a_run_without_sparse_attention_warns(log, keywords, changes, text_tokens, reason):
    sample(sparse(Patcher(model := Model(**keywords)), **changes), ONE_STEP, text_tokens)
    assert all(exact_calls(model))
    assert reason in str(log.warning.call_args.args[1])


@pytest.mark.parametrize(
    "changes",
    [
        {"dense_layers": "first"},
        {"dense_layers": "2-1"},
        {"dense_layers": "-1"},
        {"dense_layers": "3"},
        {"sparsity": 80},
        {"min_tokens": -1},
        {"start_percent": 0.9, "end_percent": 0.5},
    ],
)
def test_bad_inputs(changes):
    with pytest.raises(ParametersInvalid, match=f"{next(iter(changes))} must .* got"):
        sample(sparse(Patcher(Model()), **changes), ONE_STEP)

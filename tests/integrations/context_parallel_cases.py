"""What each rank runs inside diffusers' context parallelism."""

import sys
from unittest import mock

import mindiesd

# isort: split
import pytest
import torch

from mindiesd.utils import ModelExecError

if not hasattr(torch, "npu"):
    sys.modules["torch_npu"] = None  # diffusers would import it, which fails without CANN

from diffusers import ContextParallelConfig

from .. import models
from .expected import SMALL, assert_close, differ


def share_out(model, **degrees):
    """diffusers looks for an accelerator."""
    with mock.patch("torch.accelerator.device_count", return_value=1):
        model.enable_parallelism(config=ContextParallelConfig(**degrees))


def prepared(name, text):
    inputs = getattr(models, f"{name}_inputs")() | {"return_dict": False}
    inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][:, :text]
    if name == "flux":
        inputs["txt_ids"] = inputs["txt_ids"][:text]
    if name == "qwen_image":
        inputs["encoder_hidden_states_mask"] = torch.arange(text) < torch.tensor([[text], [2]])
    return getattr(models, name)(), inputs


@torch.no_grad()
def matches_one_process(name, method, text, sparse_first):
    model, inputs = prepared(name, text)
    dense = model(**inputs)[0]
    sparse = mindiesd.sparsify(model, method=method, **SMALL)
    wanted = model(**inputs)[0]
    if not sparse_first:
        sparse.remove()
    share_out(model, ulysses_degree=2, ulysses_anything=text % 2 == 1)
    if not sparse_first:
        mindiesd.sparsify(model, method=method, **SMALL)
    assert_close(model(**inputs)[0], wanted)
    assert differ(wanted, dense)


@torch.no_grad()
def unequal_heads_give_the_plan_and_the_result_of_one_process():
    """Ranks that planned apart would disagree on which layers are sparse, and so on their collectives."""
    model, inputs = models.wan(num_attention_heads=3), prepared("wan", 6)[1]

    def plan_and_result():
        plan = mindiesd.calibrate(model, lambda: model(**inputs), 0.05, **SMALL)
        with mindiesd.sparsify(model, plan=plan):
            return [layer.sparsity for layer in plan.layers], model(**inputs)[0]

    dense, (sparsities, wanted) = model(**inputs)[0], plan_and_result()
    share_out(model, ulysses_degree=2, ulysses_anything=True)
    found = plan_and_result()
    assert found[0] == sparsities and differ(wanted, dense)
    assert_close(found[1], wanted)


def refuses_the_backward_pass():
    model, inputs = prepared("wan", 6)
    share_out(model, ulysses_degree=2)
    mindiesd.sparsify(model, **SMALL)
    with pytest.raises(ModelExecError, match="no backward pass through diffusers' Ulysses"):
        model(**inputs)[0].sum().backward()


def refuses_ring_attention():
    model, inputs = prepared("wan", 6)
    mindiesd.sparsify(model, **SMALL)
    share_out(model, ring_degree=2)
    for attempt in (lambda: model(**inputs), lambda: mindiesd.sparsify(model)):
        with pytest.raises(mindiesd.ParametersInvalid, match="ring attention"):
            attempt()

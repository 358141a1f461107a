"""Dense steps and layers, switching, refusals, and waits for the device."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch.nn.attention import SDPBackend

from mindiesd import ParametersInvalid
from mindiesd.integrations.diffusers import disable_rainfusion, enable_rainfusion
from mindiesd.utils import ModelExecError

from .. import models
from ..models import MODELS, TEXT, VIDEO
from .expected import BLOCK, assert_close, differ, expected
from .host_reads import HostReads


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def per_token_inputs(timestep):
    """Wan 2.2's TI2V gives the first frame's tokens the timestep zero."""
    timesteps = torch.full((2, models.FRAMES, models.HEIGHT * models.WIDTH), timestep)
    timesteps[:, 0] = 0
    return models.wan_inputs() | {"timestep": timesteps.flatten(1)}


@pytest.mark.parametrize("case", [*MODELS.values(), (models.wan, per_token_inputs, VIDEO)], ids=[*MODELS, "ti2v"])
def test_the_first_steps_of_every_generation_are_dense(case):
    build, inputs, grids = case
    plain, model = build(), build()
    enable_rainfusion(model, dense_steps=2, block_size=BLOCK)
    wanted = {t: plain(**inputs(t)).sample for t in (900.0, 700.0)}
    for timestep in (900.0, 900.0, 700.0, 700.0, 500.0, 500.0, 900.0, 700.0, 500.0):  # guidance repeats them
        result = model(**inputs(timestep)).sample
        if timestep in wanted:
            assert torch.equal(result, wanted[timestep])
        else:
            assert_close(result, expected(plain, inputs(timestep), grids))


@pytest.mark.parametrize(("given", "layer"), [([0], 0), (range(1, 2), 1), ((-1,), 1)])
@pytest.mark.parametrize("name", MODELS)
def test_dense_layers(name, given, layer):
    build, inputs, grids = MODELS[name]
    model = build()
    wanted = expected(model, inputs(), grids, dense_layers=[layer])
    enable_rainfusion(model, dense_layers=given, block_size=BLOCK)
    assert_close(model(**inputs()).sample, wanted)


def test_a_second_call_replaces_every_setting_and_disabling_leaves_nothing():
    model, inputs = models.wan(), models.wan_inputs()
    wanted, processors, attributes = expected(model, inputs, VIDEO, 0.5), model.attn_processors, set(vars(model))
    enable_rainfusion(model, 0.9, dense_steps=5, dense_layers=[0], block_size=32)
    enable_rainfusion(model, 0.5, block_size=BLOCK)
    assert_close(model(**inputs).sample, wanted)
    disable_rainfusion(model)
    disable_rainfusion(model)
    assert model.attn_processors == processors
    assert set(vars(model)) == attributes
    assert not model._forward_pre_hooks and not model._forward_hooks


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_steps_and_switch(duplicate):
    model, first, second = models.wan(), models.wan_inputs(900.0), models.wan_inputs(500.0)
    dense, sparse = model(**second).sample, expected(model, second, VIDEO)
    enable_rainfusion(model, dense_steps=1, block_size=BLOCK)
    other = duplicate(model)
    model(**first)
    assert torch.equal(other(**second).sample, dense)
    assert_close(model(**second).sample, sparse)
    other(**first)
    assert_close(other(**second).sample, sparse)
    disable_rainfusion(other)
    assert torch.equal(other(**second).sample, dense)
    assert not other._forward_pre_hooks
    assert_close(model(**second).sample, sparse)


def test_cross_attention_that_shares_a_processor_stays_dense():
    model, inputs = models.wan(), models.wan_inputs()
    model.set_attn_processor(WanAttnProcessor())
    wanted = expected(model, inputs, VIDEO)
    enable_rainfusion(model, block_size=BLOCK)
    assert_close(model(**inputs).sample, wanted)


@pytest.mark.parametrize("chosen_first", [True, False])
def test_dense_steps_keep_the_chosen_back_end(chosen_first, monkeypatch):
    model, inputs = models.flux(), models.flux_inputs(500.0)
    wanted, kernels = expected(model, inputs, models.IMAGE), []
    choose = torch.nn.attention.sdpa_kernel
    monkeypatch.setattr(torch.nn.attention, "sdpa_kernel", lambda kernel: kernels.append(kernel) or choose(kernel))
    if chosen_first:
        model.set_attention_backend("_native_math")
    enable_rainfusion(model, dense_steps=1, block_size=BLOCK)
    if not chosen_first:
        model.set_attention_backend("_native_math")
    model(**models.flux_inputs(900.0))
    assert_close(model(**inputs).sample, wanted)
    assert kernels == [SDPBackend.MATH] * 2
    disable_rainfusion(model)
    model(**inputs)
    assert kernels == [SDPBackend.MATH] * 4


@pytest.mark.parametrize(
    ("name", "dense_steps", "waits"), [("wan", 0, 0), ("wan", 1, 1), ("hunyuan", 1, 1), ("flux", 1, 1)]
)
def test_at_most_one_wait_per_forward(name, dense_steps, waits):
    build, inputs, _ = MODELS[name]
    model, second = build(), inputs(500.0)
    if name == "flux":
        second["joint_attention_kwargs"] = {"attention_mask": (torch.arange(TEXT + 160) > 1).expand(2, -1)}
    with HostReads() as plain:
        dense = model(**second).sample
    enable_rainfusion(model, dense_steps=dense_steps, block_size=BLOCK)
    model(**inputs(900.0))
    with HostReads() as enabled:
        sparse = model(**second).sample
    assert differ(sparse, dense)
    assert enabled.count - plain.count == waits


@pytest.mark.parametrize(
    "bad",
    [
        {"sparsity": 1.5},
        {"sparsity": float("nan")},
        {"sparsity": "0.8"},
        {"dense_steps": -1},
        {"dense_steps": 0.2},
        {"dense_layers": [2]},
        {"dense_layers": [-3]},
        {"dense_layers": 1},
        {"block_size": 0},
        {"compensate": "yes"},
    ],
    ids=str,
)
def test_a_bad_argument_leaves_the_earlier_settings(bad):
    model, inputs = models.wan(), models.wan_inputs()
    enable_rainfusion(model, 0.5, block_size=BLOCK)
    before = model(**inputs).sample
    with pytest.raises(ParametersInvalid, match=next(iter(bad))):
        enable_rainfusion(model, **bad)
    assert torch.equal(model(**inputs).sample, before)


@pytest.mark.parametrize("switch", [enable_rainfusion, disable_rainfusion])
def test_an_unsupported_model(switch):
    supported = "WanTransformer3DModel, HunyuanVideoTransformer3DModel, FluxTransformer2DModel"
    with pytest.raises(ParametersInvalid, match=f"{supported}, got Linear"):
        switch(torch.nn.Linear(1, 1))
    with pytest.raises(ParametersInvalid, match=r"pass the pipeline's \.transformer"):
        switch(SimpleNamespace(transformer=None))


def test_a_custom_processor_is_refused_unless_its_layer_is_dense():
    class Custom(WanAttnProcessor):
        pass

    model, custom = models.wan(), Custom()
    model.blocks[1].attn1.set_processor(custom)
    processors = model.attn_processors
    with pytest.raises(ParametersInvalid, match="layer 1 has the attention processor Custom"):
        enable_rainfusion(model)
    assert model.attn_processors == processors
    enable_rainfusion(model, dense_layers=[1])
    assert model.blocks[1].attn1.processor is custom


def test_context_parallelism_is_refused_before_and_after():
    model = models.wan()
    enable_rainfusion(model)
    for processor in model.attn_processors.values():
        processor._parallel_config = object()  # as enable_parallelism does, which needs an accelerator
    with pytest.raises(ParametersInvalid, match="context parallelism"):
        model(**models.wan_inputs())
    disable_rainfusion(model)
    with pytest.raises(ParametersInvalid, match="context parallelism"):
        enable_rainfusion(model)


def test_going_round_the_hook_never_uses_an_old_layout():
    model, inputs = models.wan(), models.wan_inputs()
    enable_rainfusion(model, block_size=BLOCK)
    with torch.enable_grad():
        model(**inputs).sample.sum().backward()
    with pytest.raises(ModelExecError, match="not its forward method"):
        model.forward(**inputs)


def test_a_mask_from_elsewhere_is_refused():
    model = models.wan()
    enable_rainfusion(model)
    mask = torch.ones(240, 240, dtype=torch.bool)
    model.blocks[0].attn1.register_forward_pre_hook(lambda module, args: (*args[:2], mask, args[3]))
    with pytest.raises(ParametersInvalid, match="no mask but"):
        model(**models.wan_inputs())


def mask_of(mask):
    return {"joint_attention_kwargs": {"attention_mask": mask}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img_ids": torch.zeros(160, 3)}, "row-major grid"),
        ({"img_ids": models.image_ids(16, 10).flip(0)}, "row-major grid"),
        ({"img_ids": models.image_ids(10, 16)[:, [0, 2, 1]]}, "row-major grid"),
        ({"img_ids": models.image_ids(4, 4)}, r"img_ids must have shape \[160, 3\]"),
        ({"img_ids": None}, "img_ids must be a tensor"),
        (mask_of(torch.ones(2, 1, 167, 167, dtype=torch.bool)), "boolean padding mask"),
        (mask_of(torch.zeros(2, 167)), "boolean padding mask"),
        (mask_of((torch.arange(167) < 166).expand(2, -1)), "hides image tokens"),
        (mask_of((torch.arange(167) > 0).expand(3, -1)), "1 or 2 samples"),
    ],
)
def test_flux_inputs_that_are_refused(change, message):
    model = models.flux()
    enable_rainfusion(model)
    with pytest.raises(ParametersInvalid, match=message):
        model(**models.flux_inputs() | change)

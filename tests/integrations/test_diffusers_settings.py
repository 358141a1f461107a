"""Dense steps and layers, switching, refusals, and waits for the device."""

import copy
import pickle

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch.nn.attention import SDPBackend

from mindiesd import ParametersInvalid, sparsify
from mindiesd.utils import ModelExecError

from .. import models
from ..models import MODELS, TEXT, VIDEO
from .expected import SMALL, assert_close, differ, expected, rainfusion
from .families import CASES
from .host_reads import HostReads

pytestmark = pytest.mark.usefixtures("no_gradients")


def per_token_inputs(timestep):
    """Wan 2.2's TI2V gives the first frame's tokens the timestep zero."""
    timesteps = torch.full((2, models.FRAMES, models.HEIGHT * models.WIDTH), timestep)
    timesteps[:, 0] = 0
    return models.wan_inputs() | {"timestep": timesteps.flatten(1)}


@pytest.mark.parametrize("case", [*MODELS.values(), (models.wan, per_token_inputs, VIDEO)], ids=[*MODELS, "ti2v"])
def test_the_first_steps_of_every_generation_are_dense(case):
    build, inputs, grids = case
    plain, model = build(), build()
    rainfusion(model, dense_steps=2)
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
    rainfusion(model, dense_layers=given)
    assert_close(model(**inputs()).sample, wanted)


def test_a_second_call_replaces_every_setting_and_disabling_leaves_nothing():
    model, inputs = models.wan(), models.wan_inputs()
    dense, wanted = model(**inputs).sample, expected(model, inputs, VIDEO, 0.5)
    attributes = [set(vars(module)) for module in model.modules()]
    sparse = rainfusion(model, 0.9, dense_steps=5, dense_layers=[0], block_size=32)
    sparse = rainfusion(model, 0.5)
    assert_close(model(**inputs).sample, wanted)
    sparse.remove()
    sparse.remove()
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(**inputs).sample, dense)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_steps_and_switch(duplicate):
    model, first, second = models.wan(), models.wan_inputs(900.0), models.wan_inputs(500.0)
    dense, wanted = model(**second).sample, expected(model, second, VIDEO)
    rainfusion(model, dense_steps=1)
    other = duplicate(model)
    model(**first)
    assert torch.equal(other(**second).sample, dense)
    assert_close(model(**second).sample, wanted)
    other(**first)
    assert_close(other(**second).sample, wanted)
    rainfusion(other).remove()
    assert torch.equal(other(**second).sample, dense)
    assert not any("forward" in vars(module) for module in other.modules())
    assert_close(model(**second).sample, wanted)


def test_cross_attention_that_shares_a_processor_stays_dense():
    model, inputs = models.wan(), models.wan_inputs()
    model.set_attn_processor(WanAttnProcessor())
    wanted = expected(model, inputs, VIDEO)
    rainfusion(model)
    assert_close(model(**inputs).sample, wanted)


@pytest.mark.parametrize("chosen_first", [True, False])
def test_dense_steps_keep_the_chosen_back_end(chosen_first, monkeypatch):
    model, inputs = models.flux(), models.flux_inputs(500.0)
    wanted, kernels = expected(model, inputs, models.IMAGE), []
    choose = torch.nn.attention.sdpa_kernel
    monkeypatch.setattr(torch.nn.attention, "sdpa_kernel", lambda kernel: kernels.append(kernel) or choose(kernel))
    if chosen_first:
        model.set_attention_backend("_native_math")
    sparse = rainfusion(model, dense_steps=1)
    if not chosen_first:
        model.set_attention_backend("_native_math")
    model(**models.flux_inputs(900.0))
    assert_close(model(**inputs).sample, wanted)
    assert kernels == [SDPBackend.MATH] * 2
    sparse.remove()
    model(**inputs)
    assert kernels == [SDPBackend.MATH] * 4


@pytest.mark.parametrize(
    ("name", "dense_steps", "waits"), [("wan", 0, 0), ("wan", 1, 1), ("hunyuan", 0, 1), ("flux", 0, 2)]
)
def test_only_timesteps_ids_and_masks_wait_for_the_device(name, dense_steps, waits):
    build, inputs, _ = MODELS[name]
    model, second = build(), inputs(500.0)
    if name == "flux":
        second["joint_attention_kwargs"] = {"attention_mask": (torch.arange(TEXT + 160) > 1).expand(2, -1)}
    with HostReads() as plain:
        dense = model(**second).sample
    sparse = rainfusion(model, dense_steps=dense_steps)
    model(**inputs(900.0))
    with HostReads() as enabled:
        sparse = model(**second).sample
    assert differ(sparse, dense)
    assert enabled.count - plain.count == waits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img_ids": torch.zeros(160, 3)}, "row-major grid"),
        ({"img_ids": models.image_ids(16, 10).flip(0)}, "row-major grid"),
        ({"img_ids": models.image_ids(10, 16)[:, [0, 2, 1]]}, "row-major grid"),
        ({"img_ids": models.image_ids(4, 4)}, "img_ids with a row for each token"),
        ({"img_ids": None}, "img_ids with a row for each token"),
    ],
)
def test_flux_inputs_that_are_refused(change, message):
    model = models.flux()
    rainfusion(model)
    with pytest.raises(ParametersInvalid, match=message):
        model(**models.flux_inputs() | change)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_each_layer_builds_anew_is_read_once(mode):
    model, inputs = CASES["qwen_image"].build(), CASES["qwen_image"].inputs()
    with mode(), HostReads() as plain:
        model(**inputs)
    with sparsify(model, **SMALL, order_lifetime=1), mode(), HostReads() as reads:
        model(**inputs)
    assert reads.count - plain.count == 1


def test_a_custom_processor():
    class Custom(WanAttnProcessor):
        pass

    model, inputs = models.wan(), models.wan_inputs()
    wanted = expected(model, inputs, VIDEO)
    rainfusion(model)
    model.set_attn_processor(Custom())
    assert_close(model.forward(**inputs).sample, wanted)


def test_a_block_on_its_own_never_uses_an_old_layout():
    model = models.wan()
    rainfusion(model)
    with torch.enable_grad():
        model(**models.wan_inputs()).sample.sum().backward()
    with pytest.raises(ModelExecError, match="not one of its blocks"):
        model.blocks[0].attn1(torch.randn(2, 240, 32))


def test_a_mask_that_a_hook_brings_is_honoured():
    model, inputs, mask = models.wan(), models.wan_inputs(), torch.ones(240, 240, dtype=torch.bool).tril()
    model.blocks[0].attn1.register_forward_pre_hook(lambda module, args: (*args[:2], mask, args[3]))
    wanted = expected(model, inputs, VIDEO, dense_layers=[0])
    rainfusion(model)
    assert_close(model(**inputs).sample, wanted)


def test_padding_within_the_grid_stays_dense():
    model, mask = models.flux(), (torch.arange(TEXT + 160) < 150).expand(2, -1)
    inputs = models.flux_inputs() | {"joint_attention_kwargs": {"attention_mask": mask}}
    dense = model(**inputs).sample
    rainfusion(model)
    with pytest.warns(UserWarning, match="padding within the image"):
        assert torch.equal(model(**inputs).sample, dense)

"""Enabled models against the token-by-token reference."""

import copy

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from peft import LoraConfig

from .. import models
from ..models import IMAGE, MODELS, TEXT, VIDEO, image_ids
from .expected import assert_close, differ, expected, rainfusion


@torch.no_grad()
def check(model, inputs, grids):
    dense, wanted = model(**copy.deepcopy(inputs)).sample, expected(model, copy.deepcopy(inputs), grids)
    assert differ(dense, wanted)
    sparse = rainfusion(model, 0.0)
    assert_close(model(**copy.deepcopy(inputs)).sample, dense)
    sparse = rainfusion(model)
    assert_close(model(**copy.deepcopy(inputs)).sample, wanted)
    assert_close(model(*copy.deepcopy(inputs).values(), return_dict=False)[0], wanted)
    sparse.remove()
    assert torch.equal(model(**inputs).sample, dense)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_model(name, fused):
    build, inputs, grids = MODELS[name]
    model = build()
    if fused:
        model.fuse_qkv_projections()
    check(model, inputs(), grids)


@torch.no_grad()
def test_default_settings_in_half_precision(device):
    model, inputs = models.flux(), models.flux_inputs(500.0, image_ids(16, 40))
    mask = torch.arange(TEXT + 640) >= torch.tensor([[2], [5]])
    padded = inputs | {"joint_attention_kwargs": {"attention_mask": mask}}
    dense, wanted = model(**padded).sample, expected(model, padded, [(1, 16, 40)], block=128)
    rainfusion(model.to(device, torch.float16), block_size=128)
    halves = {name: x.to(device, torch.float16) for name, x in inputs.items()}
    result = model(**halves, joint_attention_kwargs={"attention_mask": mask.to(device)}).sample.float().cpu()
    assert (result - wanted).norm() < 0.2 * (dense - wanted).norm()


def test_wan_image_to_video():
    image = {"encoder_hidden_states": torch.randn(2, 512, 8), "encoder_hidden_states_image": torch.randn(2, 3, 8)}
    check(models.wan(image_dim=8, added_kv_proj_dim=32), models.wan_inputs() | image, VIDEO)


def test_a_single_wan_frame_is_sparse():
    check(models.wan(), models.wan_inputs(frames=1), [(1, models.HEIGHT, models.WIDTH)])


@pytest.mark.parametrize("mask", [[[1] * 7] * 2, [[1] * 7, [1] + [0] * 6], [[1, 0, 1, 0, 0, 1, 0], [0] * 5 + [1] * 2]])
def test_hunyuan_masks(mask):
    check(models.hunyuan(), models.hunyuan_inputs() | {"encoder_attention_mask": torch.tensor(mask)}, VIDEO)


def test_hunyuan_image_to_video():
    check(models.hunyuan(image_condition_type="token_replace"), models.hunyuan_inputs(), VIDEO)


@torch.no_grad()
def test_hunyuan_padding_has_no_weight():
    model, inputs = models.hunyuan(), models.hunyuan_inputs()
    rainfusion(model)
    before = model(**inputs).sample
    inputs["encoder_hidden_states"][inputs["encoder_attention_mask"] == 0] = 50.0
    assert torch.equal(model(**inputs).sample, before)


@pytest.mark.parametrize("shape", [(2, -1), (2, 1, 1, -1), (1, 1, 1, -1)])
def test_flux_padding_mask(shape):
    mask = torch.ones(2, TEXT + 160, dtype=torch.bool)
    mask[0, [1, 4]] = mask[1, 3:TEXT] = False
    extra = {"guidance": None, "joint_attention_kwargs": {"attention_mask": mask[: shape[0]].view(shape)}}
    check(models.flux(), models.flux_inputs() | extra, IMAGE)


@pytest.mark.parametrize(
    ("ids", "grids"),
    [
        (torch.cat([image_ids(10, 11), image_ids(8, 9, image=1)]), [(1, 10, 11), (1, 8, 9)]),
        (torch.cat([image_ids(8, 10), image_ids(8, 10)]), [(1, 8, 10)] * 2),
        (image_ids(16, 10) * 0.5 + 3, IMAGE),
        ((image_ids(16, 10) + 252).bfloat16(), IMAGE),
    ],
    ids=["kontext", "same_image_number", "scaled", "rounded"],
)
def test_flux_ids(ids, grids):
    check(models.flux(), models.flux_inputs(ids=ids), grids)


@pytest.mark.parametrize("rest", [torch.zeros(20, 3), image_ids(4, 5, image=1)], ids=["no_grid", "too_little_text"])
def test_flux_tokens_that_must_stay_dense_are_announced(rest):
    with pytest.warns(UserWarning, match="last 20 image tokens dense"):
        check(models.flux(), models.flux_inputs(ids=torch.cat([image_ids(10, 10), rest])), [(1, 10, 10)])


def test_flux_ip_adapter():
    model = models.flux()
    adapter = FluxIPAdapterAttnProcessor(32, 8)
    model.transformer_blocks[0].attn.set_processor(adapter)
    image = {"guidance": None, "joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 4, 8)]}}
    names = list(model.state_dict())
    check(model, models.flux_inputs() | image, IMAGE)

    sparse = rainfusion(model)
    assert list(model.state_dict()) == names
    assert isinstance(model.transformer_blocks[0].attn.processor, FluxIPAdapterAttnProcessor)
    model.transformer_blocks[0].attn.processor.scale = [0.3]  # as set_ip_adapter_scale does
    sparse.remove()
    assert model.transformer_blocks[0].attn.processor is adapter
    assert adapter.scale == [0.3]


@torch.no_grad()
def test_flux_ip_adapter_loaded_afterwards():
    weights = {
        "image_proj": {"proj.weight": torch.randn(32, 6), "proj.bias": torch.randn(32)}
        | {"norm.weight": torch.ones(8), "norm.bias": torch.zeros(8)},
        "ip_adapter": {f"0.to_{x}_ip.weight": torch.randn(32, 8) for x in "kv"}
        | {f"0.to_{x}_ip.bias": torch.randn(32) for x in "kv"},
    }
    model = models.flux()
    sparse = rainfusion(model)
    model._load_ip_adapter_weights(weights)
    image = {"guidance": None, "joint_attention_kwargs": {"ip_adapter_image_embeds": [torch.randn(2, 1, 6)]}}
    result = model(**copy.deepcopy(models.flux_inputs() | image)).sample
    sparse.remove()
    assert_close(result, expected(model, models.flux_inputs() | image, IMAGE))


@torch.no_grad()
def test_lora_added_afterwards():
    plain, model = models.wan(), models.wan()
    rainfusion(model)
    for each in (plain, model):
        torch.manual_seed(2)
        each.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    inputs = models.wan_inputs() | {"attention_kwargs": {"scale": 0.5}}
    assert_close(model(**inputs).sample, expected(plain, inputs, VIDEO))
    assert differ(model(**inputs).sample, model(**models.wan_inputs()).sample)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_of_two_calls_with_different_padding(checkpointing):
    plain, model = models.hunyuan(), models.hunyuan()
    calls = [models.hunyuan_inputs(lengths=(5, 2)), models.hunyuan_inputs(lengths=(1, 7))]
    rainfusion(model)
    if checkpointing:
        model.enable_gradient_checkpointing()
    sum(expected(plain, inputs, VIDEO).square().mean() for inputs in calls).backward()
    sum(model(**inputs).sample.square().mean() for inputs in calls).backward()
    assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (model, plain)))

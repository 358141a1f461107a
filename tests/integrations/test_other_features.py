"""`sparsify` beside offloading, caches, adapters, attention back ends and gradient checkpointing."""

import inspect

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, attention_backend

from mindiesd import sparsify

from .. import models
from .expected import SMALL, assert_close, differ
from .families import CASES
from .toys import Toy, sparse_names, tokens

pytestmark = pytest.mark.usefixtures("no_gradients")


def offload(model):
    accelerate.cpu_offload_with_hook(model, "cpu")
    return lambda: accelerate.hooks.remove_hook_from_module(model, recurse=True)


def offload_layers(model):
    accelerate.cpu_offload(model, "cpu")
    return lambda: accelerate.hooks.remove_hook_from_module(model, recurse=True)


def offload_groups(model):
    model.enable_group_offload("cpu", "cpu", num_blocks_per_group=1)
    return lambda: None


def broadcast(model):
    model.enable_cache(diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 900))
    return model.disable_cache


def cache_first_block(model):
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=-1))
    return model.disable_cache


@pytest.mark.parametrize("sparse_first", [False, True])
@pytest.mark.parametrize("add", [offload, offload_layers, offload_groups, broadcast, cache_first_block])
def test_other_wrappers_come_and_go_in_any_order(add, sparse_first):
    def result():
        with model.cache_context("cond"):
            return model(**inputs).sample

    model, inputs = models.flux(), models.flux_inputs()
    dense, signature = result(), inspect.signature(model.forward)
    with sparsify(model, **SMALL):
        wanted = result()
        assert inspect.signature(model.forward) == signature
    sparse = sparse_first and sparsify(model, **SMALL)
    take_away = add(model)
    sparse = sparse or sparsify(model, **SMALL)
    assert_close(result(), wanted)
    take_away()
    assert_close(result(), wanted)
    if add is not offload_groups:
        add(model)
    sparse.remove()
    assert torch.equal(result(), dense) and differ(dense, wanted)


@pytest.mark.parametrize("sparse_first", [False, True])
def test_another_librarys_function_mode_still_acts(sparse_first):
    skip = LayerSkipConfig([1], "transformer_blocks", skip_attention=False, skip_attention_scores=True, skip_ff=False)
    model, perturbed, inputs = models.qwen_image(), models.qwen_image(), models.qwen_image_inputs()
    apply_layer_skip(perturbed, skip)
    changes = [lambda: apply_layer_skip(model, skip), lambda: sparsify(model, 0.0, **SMALL)]
    for change in changes[:: -1 if sparse_first else 1]:
        change()
    assert_close(model(**inputs).sample, perturbed(**inputs).sample)
    assert differ(model(**inputs).sample, models.qwen_image()(**inputs).sample)


def test_a_request_keeps_the_settings_that_it_began_with():
    model, x = Toy(), tokens()
    sparse = sparsify(model, **SMALL)
    wanted = model(x)
    model.blocks[0].register_forward_hook(lambda *_: sparsify(model, 0.1, **SMALL).remove() or sparse.remove())
    assert torch.equal(model(x), wanted) and not any("forward" in vars(module) for module in model.modules())


def test_a_cache_that_halves_the_batch():
    def results(sparsity):
        model = models.hunyuan()
        if sparsity is not None:
            sparsify(model, sparsity, **SMALL)
        names = [*diffusers.FasterCacheConfig._unconditional_conditional_input_kwargs_identifiers]
        config = diffusers.FasterCacheConfig(
            current_timestep_callback=lambda: 500,
            attention_weight_callback=lambda _: 0.5,
            _unconditional_conditional_input_kwargs_identifiers=[*names, "pooled_projections", "guidance"],
        )
        model.enable_cache(config)
        return [model(**models.hunyuan_inputs(), return_dict=False)[0] for _ in range(2)]

    assert_close(results(0.0), results(None))


@pytest.mark.parametrize("sparse_first", [False, True])
def test_a_peft_model(sparse_first):
    model, inputs = models.flux(), models.flux_inputs()
    with sparsify(model, **SMALL):
        wanted = model(**inputs).sample
    sparse = sparse_first and sparsify(model, **SMALL)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q"]))
    sparse = sparse or sparsify(model, **SMALL)
    assert_close(model(**inputs).sample, wanted)
    assert sparse_names(sparse) == ["transformer_blocks.0.attn", "single_transformer_blocks.0.attn"]


def test_accelerates_mixed_precision():
    model, x = Toy(), tokens()
    with torch.autocast("cpu"):
        dense = model(x)
        sparse = sparsify(model, **SMALL)
        wanted = model(x)
    model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert torch.equal(model(x), wanted)
    sparse.remove()
    assert torch.equal(model(x), dense)


def test_a_known_model_within_the_users_own():
    inner, inputs = models.flux(), models.flux_inputs()
    with sparsify(inner, method="rainfusion", **SMALL):
        wanted = inner(**inputs).sample
    with sparsify(torch.nn.ModuleDict({"net": inner}), method="rainfusion", **SMALL) as sparse:
        assert_close(inner(**inputs).sample, wanted)
    assert sparse_names(sparse)[0] == "net.transformer_blocks.0.attn"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_back_end_that_never_calls_sdpa_gets_the_dense_calls(compiled, monkeypatch):
    def zeros(query, **_):
        return torch.zeros_like(query)

    def result():
        with attention_backend(AttentionBackendName._NATIVE_MATH):
            return model(**models.wan_inputs()).sample

    monkeypatch.setitem(_AttentionBackendRegistry._backends, AttentionBackendName._NATIVE_MATH, zeros)
    model = models.wan()
    dense, hooks = result(), []
    for layer in (model.blocks[0].attn1, model.blocks[0].attn2, model.blocks[1].attn2):
        hooks.append(layer.to_out[0].register_forward_pre_hook(lambda module, args: args[0] * 0))
    with sparsify(model, **SMALL):
        wanted = model(**models.wan_inputs()).sample
    for hook in hooks:
        hook.remove()
    if compiled:
        torch.compiler.reset()
        model.compile_repeated_blocks(backend="eager", fullgraph=True)
    with sparsify(model, **SMALL | {"dense_layers": [0]}):
        assert_close(result(), wanted)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(result(), dense) and differ(dense, wanted)


@torch.enable_grad()
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_over_two_grids(reentrant):
    def gradients(change=lambda sparse: None):
        model.zero_grad()
        with sparsify(model, **SMALL) as sparse:
            loss = sum(model(**inputs).sample.square().mean() for inputs in calls)
            later = change(sparse) or sparse
            loss.backward()
            later.remove()
        assert not any("forward" in vars(module) for module in model.modules())
        assert [layer.sparse_calls for layer in sparse.report().layers] == [2, 2]
        return [p.grad for p in model.parameters()]

    def checkpoint(block, *args):
        return torch.utils.checkpoint.checkpoint(block, *args, use_reentrant=reentrant)

    model = CASES["flux"].build().train()
    calls = [models.flux_inputs(), models.flux_inputs(ids=models.image_ids(12, 10))]
    wanted = gradients()
    model.enable_gradient_checkpointing(checkpoint)
    for change in (lambda sparse: None, lambda sparse: sparse.remove(), lambda _: sparsify(model, 0.1, **SMALL)):
        assert_close(gradients(change), wanted)

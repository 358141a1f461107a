"""Quantised models beside what diffusers, peft and accelerate do to a model, in either order."""

import copy

import accelerate
import diffusers
import peft
import pytest
import torch

from mindiesd import ParametersInvalid, quantize, sparsify

from .checks import INT8, MXFP8, algorithms_of, each_algorithm, online, refused, relative_error
from .toys import export, flux, output, wan

each_order = pytest.mark.parametrize("quantize_first", [True, False])


def with_adapter(model, **settings):
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False, **settings))
    for name, x in model.named_parameters():
        x.data *= 1.3 if "magnitude" in name else 1  # as after training
    return model


def in_order(quantize_first, change, model, algorithm=INT8):
    for step in (lambda x: online(x, algorithm).float(), change)[:: 1 if quantize_first else -1]:
        step(model)
    return model


@each_order
@pytest.mark.parametrize(("use_dora", "safe"), [(False, False), (False, True), (True, False), (True, True)])
def test_adapters_are_trained_fused_and_unfused(quantize_first, use_dora, safe):
    exact = with_adapter(wan(), use_dora=use_dora)
    model = in_order(quantize_first, lambda x: with_adapter(x, use_dora=use_dora), wan())
    adapted, plain = output(exact), output(wan())
    assert relative_error(adapted, plain) > 0.1
    for each in (model, exact):
        output(each, torch.enable_grad).square().sum().backward()
    assert relative_error(*(x.blocks[0].attn1.to_v.lora_B.default.weight.grad for x in (model, exact))) < 0.05
    model.fuse_lora(safe_fusing=safe)
    assert relative_error(output(model), adapted) < 0.02
    model.unfuse_lora()
    assert relative_error(output(model), adapted) < 0.02
    model.unload_lora()
    assert relative_error(output(model), plain) < 0.02
    assert algorithms_of(model) == algorithms_of(online(wan()))


@each_order
@pytest.mark.parametrize("make", [wan, flux])
def test_fused_projections_are_quantised(quantize_first, make):
    model = online(make()).float()
    expected = output(model)
    model = copy.deepcopy(model) if quantize_first else make()
    in_order(quantize_first, type(model).fuse_qkv_projections, model)
    assert any(name.endswith("to_qkv") for name in algorithms_of(model))
    assert torch.equal(output(model), expected)


def test_a_checkpoint_reaches_fused_projections(tmp_path):
    tuned, model = wan(seed=1), wan()
    model.fuse_qkv_projections()
    quantize(model, export(tuned, tmp_path), exclude_layers=["blocks.0.attn2.to_k"]).float()
    assert [name for name in algorithms_of(model) if name.endswith("kv")] == ["blocks.0.attn1.to_qkv"]
    assert relative_error(output(model), output(tuned)) < 0.02


def test_a_checkpoint_does_not_drop_an_adapter_that_is_merged_into_a_fused_projection(tmp_path):
    (model := wan()).fuse_qkv_projections()
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_qkv"]))
    model.fuse_lora()
    with refused(model, r"merged into blocks\.0\.attn1\.to_qkv"):
        quantize(model, export(wan(), tmp_path))


def in_groups(model, **settings):
    model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, **settings)


OFFLOADERS = {
    "sequential": lambda model, _: accelerate.cpu_offload(model, "cpu"),
    "model": lambda model, _: accelerate.cpu_offload_with_hook(model, "cpu"),
    "blocks": lambda model, _: in_groups(model),
    "leaves": lambda model, _: in_groups(model, offload_type="leaf_level"),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, "cpu"),
    "blocks on disk": lambda model, folder: in_groups(model, offload_to_disk_path=str(folder)),
}


@each_algorithm
@pytest.mark.parametrize("kind", OFFLOADERS)
def test_offloading(kind, algorithm, tmp_path):
    model = online(wan(), algorithm).float()
    expected, algorithms = output(model), algorithms_of(model)
    OFFLOADERS[kind](model, tmp_path / "after")
    for _ in range(2):
        assert relative_error(output(model), expected) <= (1e-6 if "disk" in kind else 0)
    assert algorithms_of(model) == algorithms
    OFFLOADERS[kind](model := wan(), tmp_path / "before")
    if "disk" in kind:
        with refused(model, "Quantise first"):
            online(model, algorithm)
        return
    assert torch.equal(output(online(model, algorithm).float()), expected)
    assert model.proj_out.weight.is_meta == (kind == "sequential")


def test_everything_at_once():
    settings = {"sparsity": 0.5, "min_tokens": 0, "dense_layers": [], "dense_steps": 0, "block_size": 32}
    exact, model = with_adapter(wan()), with_adapter(online(wan()).float())
    with sparsify(exact, **settings), sparsify(model, **settings) as sparse:
        torch.compiler.reset()
        model.compile(backend="eager", fullgraph=True)
        assert relative_error(output(model), output(exact)) < 0.03
        assert sparse.report().layers[0].sparse_calls
        model.fuse_lora()
        assert relative_error(output(model.to("cpu")), output(exact)) < 0.03


def pipeline():
    parts = dict.fromkeys(("tokenizer", "text_encoder", "vae"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.WanPipeline(transformer=wan(), transformer_2=wan(), scheduler=scheduler, **parts)


def test_a_pipeline(tmp_path):
    every = algorithms_of(online(wan()))
    assert len(every) == sum(type(x) is torch.nn.Linear for x in wan().modules()) - 2  # the time embedder's
    pipe = pipeline()
    assert online(pipe, fallback_layers={"proj_out": MXFP8, "transformer_2.blocks.*": "W16A16"}) is pipe
    pipe.save_pretrained(tmp_path / "saved", variant="int8")
    pipe.transformer = type(pipe.transformer).from_pretrained(tmp_path / "saved" / "transformer", variant="int8")
    assert algorithms_of(pipe.transformer) == every | {"proj_out": MXFP8}
    assert algorithms_of(pipe.transformer_2).keys() == {name for name in every if "blocks" not in name}

    export(wan(seed=1), tmp_path / "transformer")
    with pytest.raises(ParametersInvalid, match="transformer_2"):
        quantize(pipe := pipeline(), tmp_path)
    assert not algorithms_of(pipe.transformer)
    export(wan(seed=2), tmp_path / "transformer_2")
    quantize(pipe, tmp_path, exclude_layers=["transformer_2.proj_out"])
    assert algorithms_of(pipe.transformer) == algorithms_of(pipe.transformer_2) | {"proj_out": INT8} == every
    assert relative_error(output(pipe.transformer_2.float()), output(wan(seed=2))) < 0.02


def test_a_model_on_the_meta_device_gets_its_rotary_tables(tmp_path):
    model = online(wan()).float()
    with torch.device("meta"):
        empty, other = wan(), wan()
        random_state = torch.get_rng_state()
        online(empty)
    assert torch.equal(torch.get_rng_state(), random_state)
    empty.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(output(empty), output(model))
    assert relative_error(output(quantize(other, export(wan(), tmp_path)).float()), output(wan())) < 0.02

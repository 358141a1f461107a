"""`save_pretrained` and `from_pretrained`, and what earlier versions saved."""

import json
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file
from torch import nn

from mindiesd import ParametersInvalid, quantize

from .checks import MXFP8, algorithms_of, each_algorithm, online, relative_error
from .toys import export, output, wan

SAVED = Path(__file__).parent / "saved"


def mixed_wan(folder):
    model = quantize(wan(), export(wan(), folder, smoothed=["proj_out"]), exclude_layers=["blocks.0.attn1.to_q"])
    settings = {"fallback_layers": {"*": "W16A16", "blocks.0.attn1.to_q": MXFP8}, "fa_quant_type": "FP8_DYNAMIC"}
    return online(model, fa_layers=["*.attn1"], **settings).float()


def t5(kind=transformers.T5EncoderModel):
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    return kind(transformers.T5Config(**sizes)).eval()


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "4KB"}, {"safe_serialization": False}])
def test_diffusers(tmp_path, saving):
    (model := mixed_wan(tmp_path)).save_pretrained(tmp_path / "first", **saving)
    WanTransformer3DModel.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = WanTransformer3DModel.from_pretrained(tmp_path / "second")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert relative_error(output(loaded), output(model)) < 1e-3
    half = WanTransformer3DModel.from_pretrained(tmp_path / "second", torch_dtype=torch.bfloat16)
    assert half.proj_out.weight.dtype == half.dtype == torch.bfloat16
    assert half.condition_embedder.time_embedder.linear_1.weight.dtype == torch.float32
    assert torch.equal(half.float().proj_out.weight, model.proj_out.weight)


@each_algorithm
def test_transformers(tmp_path, algorithm):
    model, ids = online(t5(transformers.T5ForConditionalGeneration), algorithm).float(), torch.arange(12)[None]
    assert "lm_head" in algorithms_of(model)  # which was tied
    assert not any(name.endswith(".wo") for name in algorithms_of(model))
    model.save_pretrained(tmp_path)
    for loading in ({}, {"device_map": {"shared": "cpu", "encoder": "cpu", "decoder": "cpu", "lm_head": "disk"}}):
        loaded = type(model).from_pretrained(tmp_path, offload_folder=tmp_path / "offloaded", **loading)
        assert algorithms_of(loaded) == algorithms_of(model)
        assert torch.equal(*(each(ids, decoder_input_ids=ids).logits for each in (loaded, model)))


def test_transformers_loads_a_model_without_its_head(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    (model := online(transformers.LlamaForCausalLM(config)).float()).save_pretrained(tmp_path)
    assert not hasattr(config, "quantization_config")  # a float model may share it
    loaded, ids = transformers.LlamaModel.from_pretrained(tmp_path), torch.arange(12)[None]
    assert torch.equal(loaded(ids)[0], model.model(ids)[0])


def test_a_model_is_saved_as_it_is_by_then_or_not_at_all(tmp_path):
    model = online(wan()).float()
    model.load_state_dict(quantize(wan(), export(wan(), tmp_path, smoothed=["proj_out"])).state_dict())
    model.blocks[0].attn1.to_q.weight = wan().blocks[0].attn1.to_q.weight
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ParametersInvalid, match="offloaded"):
        accelerate.cpu_offload(online(wan(), MXFP8), "cpu").save_pretrained(tmp_path / "saved")
    loaded = WanTransformer3DModel.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_loading_onto_disk(tmp_path):
    (model := mixed_wan(tmp_path)).save_pretrained(tmp_path / "saved")
    places = {name: "disk" if name in ("blocks", "proj_out") else "cpu" for name, _ in model.named_children()}
    loading = {"device_map": places | {"scale_shift_table": "cpu"}, "offload_folder": tmp_path / "offloaded"}
    loaded = WanTransformer3DModel.from_pretrained(tmp_path / "saved", **loading)
    assert relative_error(output(loaded), output(model)) < 1e-3
    assert loaded.proj_out.weight.is_meta


def test_a_model_of_which_only_a_part_was_quantised(tmp_path):
    online((model := wan()).blocks).float()
    model.save_pretrained(tmp_path)
    loaded = WanTransformer3DModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("make", "key"), [(wan, "proj_out"), (t5, "encoder.block.0.layer.0.SelfAttention.q")])
def test_bad_folders(tmp_path, make, key):
    (model := online(make())).save_pretrained(tmp_path)
    path = next(tmp_path.glob("*.safetensors"))
    save_file({name: x.clone() for name, x in load_file(path).items() if name != f"{key}.weight"}, path)
    # T5 tries to draw a weight that is missing.
    with pytest.raises((ParametersInvalid, NotImplementedError), match=f"lacks the quantised weight of {key}|Byte"):
        type(model).from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ParametersInvalid, match=r"version 2.*upgrade"):
        type(model).from_pretrained(tmp_path)


def test_a_library_that_does_not_know_the_format_fails(tmp_path, monkeypatch):
    online(t5()).save_pretrained(tmp_path)
    for library in ("diffusers", "transformers"):
        monkeypatch.delitem(sys.modules[f"{library}.quantizers.auto"].AUTO_QUANTIZATION_CONFIG_MAPPING, "mindiesd")
    with pytest.raises(ValueError, match="Unknown quantization type, got mindiesd"):
        WanTransformer3DModel.from_pretrained(SAVED / "pretrained-v1")
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.T5EncoderModel.from_pretrained(tmp_path)


def test_a_folder_of_version_1():
    model = WanTransformer3DModel.from_pretrained(SAVED / "pretrained-v1")
    assert relative_error(output(model), load_file(SAVED / "pretrained-v1-output.safetensors")["y"]) < 0.002


@each_algorithm
@pytest.mark.parametrize("device_at_first", ["cpu", "meta"])
def test_a_state_dict_of_version_1(algorithm, device_at_first):
    state = load_file(SAVED / f"{algorithm}-v1.safetensors")
    x, y = state.pop("x"), state.pop("y")
    model = online(nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8, False)).to(device_at_first), algorithm)
    model.load_state_dict(state, assign=device_at_first == "meta")
    assert model.state_dict().keys() == state.keys()
    assert relative_error(model(x), y.double()) < 0.02


@each_algorithm
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_with_codes_for_layers_that_now_stay_in_float32(algorithm, assign):
    names = [f"condition_embedder.time_embedder.linear_{index}" for index in (1, 2)]
    earlier = online(wan(seed=1), algorithm, fallback_layers=dict.fromkeys(names, algorithm)).float()
    (model := online(wan(), algorithm).float()).load_state_dict(earlier.state_dict(), assign=assign)
    assert algorithms_of(earlier).keys() - algorithms_of(model).keys() == set(names)
    assert all(torch.equal(model.get_submodule(x).weight, earlier.get_submodule(x).weight) for x in names)

"""Loads what Huawei's exporter wrote (see export.py), as it is and as people rearrange and break it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from mindiesd import OnlineQuantConfig, ParametersInvalid, QuantConfig, quantize
from mindiesd.utils import ConfigError

from .checks import INT8, MXFP8, algorithms_of, online, refused, relative_error
from .toys import Toy, export, simulated_input, tokens

EXPORTED = Path(__file__).parent / "exported"
DESCRIPTION, WEIGHTS = "quant_model_description_w8a8_dynamic.json", "quant_model_weight_w8a8_dynamic.safetensors"
UP, DOWN, ATTENTION = "blocks.0.up", "blocks.0.down", "blocks.0.self_attn"


class Files:
    def __init__(self, folder, name="int8"):
        self.folder = folder
        self.description = json.loads(next((EXPORTED / name).glob("*description*")).read_text())
        self.tensors = load_file(next((EXPORTED / name).glob("*.safetensors")))

    def write(self, description=DESCRIPTION, weights=WEIGHTS):
        (self.folder / description).write_text(json.dumps(self.description))
        save_file(self.tensors, self.folder / weights)
        return self.folder / description

    def rename(self, old, new):
        self.description = {key.replace(old, new): value for key, value in self.description.items()}
        self.tensors = {key.replace(old, new): value for key, value in self.tensors.items()}


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def assert_is_the_int8_model(model):
    assert torch.equal(model(tokens()), quantize(Toy(), EXPORTED / "int8")(tokens()))
    assert len(algorithms_of(model)) == 6


@pytest.mark.parametrize("name", ["int8", "mixed"])
def test_each_layer_matches_the_exporters_simulation(name):
    model, simulated = quantize(Toy(), EXPORTED / name).float(), load_file(EXPORTED / f"{name}_outputs.safetensors")
    assert algorithms_of(model) == {x: MXFP8 if name == "mixed" and x != UP else INT8 for x in simulated}
    for layer_name, expected in simulated.items():
        layer = model.get_submodule(layer_name)
        torch.testing.assert_close(layer(simulated_input(layer.weight, layer.weight.algorithm == MXFP8)), expected)


def test_online_weights_are_the_exporters():
    ours, theirs = (model.blocks[0] for model in (online(Toy()), quantize(Toy(), EXPORTED / "int8")))
    torch.testing.assert_close(ours.self_attn.state_dict(), theirs.self_attn.state_dict())


def test_as_the_ports_of_wan_call_it(device):
    model = Toy().to(device)
    assert quantize(model=model, quant_des_path=str(EXPORTED / "int8" / DESCRIPTION), use_nz=True) is model
    assert relative_error(model(tokens().to(device)), Toy(torch.float64)(tokens().double())) < 0.03


@pytest.mark.parametrize(
    ("description", "weights"),
    [
        (DESCRIPTION, WEIGHTS),
        ("quant_model_description.json", WEIGHTS),
        ("quant_model_description.json", "quant_model_weight.safetensors"),
        ("quant_model_description.json", "quant_model_weights.safetensors"),
        ("quant_model_description.json", "diffusion_pytorch_model.safetensors"),
        ("quant_model_description_v2.json", "quant_model_weight_v2.safetensors"),
        ("quant_model_description (1).json", WEIGHTS),
    ],
)
def test_names_of_files(files, description, weights):
    assert_is_the_int8_model(quantize(Toy(), files.write(description, weights)))
    assert_is_the_int8_model(quantize(Toy(), quant_config=QuantConfig(f"{files.folder}/")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_saved_on_windows_with_other_keys(files, encoding):
    extras = {"version": "1.0.0", "metadata": {"author": "张"}, "group_size": 0, "kv_quant_type": None, "optional": {}}
    text = json.dumps(files.description | extras, indent=1, ensure_ascii=False).replace("W8A8_DYNAMIC", "w8a8_dynamic")
    files.write().write_text(text, encoding, newline="\r\n")
    assert_is_the_int8_model(quantize(Toy(), files.folder))


def test_a_download_cache_of_links_to_shards(files):
    files.write().rename(files.folder / "blob")
    (snapshot := files.folder / "snapshot [1]").mkdir()
    (snapshot / DESCRIPTION).symlink_to("../blob")
    for i in range(3):
        save_file(dict(list(files.tensors.items())[i::3]), files.folder / f"blob{i}")
        (snapshot / f"quant_model_weight-0000{i + 1}-of-00003.safetensors").symlink_to(f"../blob{i}")
    assert_is_the_int8_model(quantize(Toy(), snapshot))
    (files.folder / "blob1").unlink()
    with refused(model := Toy(), "no file .*00002-of-00003"):
        quantize(model, snapshot)


def test_the_model_outlives_its_files(files):
    model = quantize(Toy(), files.write())
    with (files.folder / WEIGHTS).open("r+b") as file:
        file.write(bytes((files.folder / WEIGHTS).stat().st_size))
    assert_is_the_int8_model(model)


def test_a_lone_rank_needs_no_process_group(files):
    assert_is_the_int8_model(quantize(Toy(), files.write(DESCRIPTION.replace(".", "_0."), WEIGHTS.replace(".", "_0."))))


def test_each_rank_loads_its_own_files(files, monkeypatch):
    files.write(DESCRIPTION.replace(".", "_1."), WEIGHTS.replace(".", "_1."))
    files.tensors = {}
    first = files.write(DESCRIPTION.replace(".", "_0."), WEIGHTS.replace(".", "_0."))
    with refused(model := Toy(), "ends in a rank", ConfigError):
        quantize(model, first)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    assert_is_the_int8_model(quantize(Toy(), first))
    assert_is_the_int8_model(quantize(Toy(), files.folder))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 2)
    with refused(model, r"no file .*dynamic_2\.json"):
        quantize(model, first)


def test_a_real_module_named_linear_is_not_taken_for_smoothing(files):
    files.rename(DOWN, f"{DOWN}.linear")
    (model := Toy()).blocks[0].down = nn.Sequential()
    model.blocks[0].down.linear = Toy().blocks[0].down
    assert_is_the_int8_model(quantize(model, files.write()))


def test_flat_scales_and_no_offsets(files):
    files.tensors = {k: x.flatten() if "scale" in k else x for k, x in files.tensors.items() if "offset" not in k}
    assert_is_the_int8_model(quantize(Toy(), files.write()))


def test_a_bare_layer(files):
    files.description = {key: value for key, value in files.description.items() if key.startswith(UP)}
    files.tensors = {key: files.tensors[key] for key in files.description}
    files.rename(f"{UP}.", "")
    layer = quantize(Toy().blocks[0].up, files.write())
    assert torch.equal(layer(tokens()), quantize(Toy(), EXPORTED / "int8").blocks[0].up(tokens()))


def test_a_layer_on_the_meta_device_gets_its_tensors():
    (model := Toy()).blocks[0].up.to("meta")
    assert_is_the_int8_model(quantize(model, EXPORTED / "int8"))


def test_a_checkpoint_replaces_an_earlier_quantisation():
    assert_is_the_int8_model(quantize(online(Toy(), MXFP8), EXPORTED / "int8"))


def test_a_shared_layer(files):
    def shared():
        model = Toy()
        model.blocks[0].self_attn.v = model.blocks[0].self_attn.q
        return model

    with refused(model := shared(), "are one in the model, but their tensors differ"):
        quantize(model, files.write())
    files.tensors |= {key.replace(".q.", ".v."): x.clone() for key, x in files.tensors.items() if ".q." in key}
    assert quantize(shared(), files.write()).blocks[0].self_attn.v.weight.algorithm == INT8
    files.description[f"{ATTENTION}.v.weight"] = "FLOAT"
    with refused(model, r"self_attn\.v is FLOAT and .*self_attn\.q is not"):
        quantize(model, files.write())


def test_exclusions_that_spare_nothing(files, log):
    assert len(algorithms_of(quantize(Toy(), files.write(), exclude_layers=["blocks.0", UP]))) == 5
    assert log().endswith("not even on the layers inside them: blocks.0\n")
    files.description = {"head.weight": "FLOAT"}
    with refused(model := Toy(), "has no quantised layer"):
        quantize(model, files.write(), exclude_layers=["head"])


@pytest.mark.parametrize(
    "settings", [{}, {"exclude_layers": [f"{ATTENTION}.q", UP]}, {"quantized_layers": {DOWN: INT8}}]
)
@torch.no_grad()
def test_smoothing_that_is_folded_into_other_tensors(tmp_path, settings):
    block, scales = (source := Toy(torch.float32)).blocks[0], torch.linspace(0.5, 2, 32)
    block.norm.weight /= scales
    block.norm.bias /= scales
    for layer in (block.self_attn.q, block.self_attn.k, block.self_attn.v):
        layer.weight *= scales
    model = quantize(Toy(torch.float32), export(source, tmp_path, smoothed=[UP]), **settings).float()
    assert relative_error(model(tokens().float()), Toy(torch.float64)(tokens().double())) < 0.03


def test_an_excluded_layer_keeps_its_float_weight_but_not_codes(files):
    (model := Toy()).blocks[0].down.weight.data.copy_(files.tensors[f"{DOWN}.weight"])
    block, original = quantize(model, files.write(), exclude_layers=[UP, DOWN]).blocks[0], Toy().blocks[0]
    assert torch.equal(block.up.weight, original.up.weight)
    assert relative_error(block.down.weight, original.down.weight) < 0.01


def test_overrides(files):
    files.description[f"{DOWN}.weight"] = "W4A16"
    assert DOWN not in algorithms_of(quantize(Toy(), files.write(), exclude_layers=[DOWN]))
    assert_is_the_int8_model(quantize(Toy(), files.write(), quant_algo="w8a8_dynamic"))
    assert algorithms_of(quantize(Toy(), files.write(), quantized_layers={UP: INT8})) == {UP: INT8}
    files.description[f"{DOWN}.weight"] = "FLOAT"
    assert len(algorithms_of(quantize(Toy(), files.write()))) == 5
    with refused(model := Toy(), "exclude_layers has 'down', which is not the exact name"):
        quantize(model, files.folder, exclude_layers=["down"])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"blocks.1.up.weight": INT8}, "'blocks.1.up.weight' matches no module"),
        ({"blocks.1.norm.weight": "FLOAT"}, "matches no module"),
        ({"ghost": INT8}, "ghost is W8A8_DYNAMIC, which is not supported for a Toy"),
        ({f"{DOWN}.weight": "W4A4_MXFP4"}, "down.weight is W4A4_MXFP4, which is not supported"),
        ({f"{DOWN}.weight": "W8A8"}, "is W8A8, which is not supported"),
        ({f"{DOWN}.weight": None}, "down.weight is NONE"),
        ({f"{DOWN}.weight": MXFP8}, "is W8A8_MXFP8, but .*weight_scale is W8A8_DYNAMIC"),
        ({f"{DOWN}.input_scale": INT8}, "input_scale, which W8A8_DYNAMIC does not use"),
        ({f"{DOWN}.div.mul_scale": "FLOAT"}, "lack the tensor blocks.0.down.div.mul_scale"),
        ({"blocks.0.norm.weight": INT8}, "not supported for a LayerNorm"),
        ({f"{ATTENTION}.quant_type": "MXFP4_DYNAMIC"}, "MXFP4_DYNAMIC, which is not supported"),
        ({f"{ATTENTION}.fa_q.scale": "FAQuant"}, "(?i)FAQuant, which is not supported"),
        ({f"{ATTENTION}.quant_type": "FP8_DYNAMIC", f"{ATTENTION}.q_rot": "FLOAT"}, "lack the tensor .*q_rot"),
        ({"head.weight": INT8}, "head.weight must be torch.int8 .* torch.float32"),
    ],
)
def test_bad_entries(files, entries, message):
    files.description |= entries
    with refused(model := Toy(), message):
        quantize(model, files.write())


@pytest.mark.parametrize(
    ("name", "key", "edit", "message"),
    [
        ("int8", f"{DOWN}.weight", lambda x: x.T.contiguous(), r"shape \[32, 72\], but .* shape \[72, 32\]"),
        ("int8", f"{DOWN}.weight_scale", lambda x: x[:1], r"weight_scale must be .* \[32, 1\]"),
        ("int8", f"{DOWN}.weight_scale", lambda x: x / 0, "weight_scale has values that are not finite"),
        ("int8", f"{DOWN}.weight_scale", None, "lack the tensor blocks.0.down.weight_scale"),
        ("int8", f"{DOWN}.weight_offset", lambda x: x + 1, "asymmetric"),
        ("int8", f"{DOWN}.bias", lambda x: x.int(), "bias must be torch.float32"),
        ("int8", f"{DOWN}.bias", None, "lack the tensor blocks.0.down.bias"),
        ("int8", f"{UP}.div.mul_scale", lambda x: x[1:], r"mul_scale must be .* \[32\]"),
        ("int8", f"{UP}.div.mul_scale", lambda x: x * 0, "mul_scale has a zero"),
        ("int8", f"{UP}.mul_scale", lambda _: torch.ones(32), "up.mul_scale, for which the model has no use"),
        ("int8", f"{DOWN}.input_scale", lambda _: torch.ones(1), "input_scale, for which the model has no use"),
        ("int8", "unused", lambda _: torch.ones(1), "unused, for which the model has no use"),
        ("int8", "blocks.1.norm.weight", lambda _: torch.ones(32), "matches no module"),
        ("int8", "blocks.0.norm.weight", lambda x: x[1:], r"norm.weight must be .* \[32\]"),
        ("int8", "blocks.0.norm.weight", lambda x: x.char(), "stored as torch.int8"),
        ("int8", "blocks.0.norm.weight", lambda x: x / 0, "not finite"),
        ("int8", "blocks.0.norm.weight", None, "lack the tensor blocks.0.norm.weight"),
        ("mixed", f"{DOWN}.weight", lambda x: x.view(torch.int8), "must be torch.float8_e4m3fn"),
        ("mixed", f"{DOWN}.weight", lambda x: (x.float() * torch.nan).to(x.dtype), "not finite"),
        ("mixed", f"{DOWN}.weight_scale", lambda x: x | 255, "not finite"),
        ("mixed", f"{DOWN}.weight_scale", lambda x: x[:, :2].contiguous(), r"\[32, 3\]"),
        ("mixed", f"{DOWN}.weight_offset", lambda _: torch.ones(32, 3), "asymmetric"),
        ("mixed", f"{ATTENTION}.k_rot", lambda x: torch.eye(32), r"k_rot must be .* \[16, 16\]"),
    ],
)
def test_bad_tensors(tmp_path, name, key, edit, message):
    files = Files(tmp_path, name)
    tensor = files.tensors.pop(key, None)
    files.tensors |= {key: edit(tensor)} if edit else {}
    with refused(model := Toy(), message):
        quantize(model, files.write())


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (DESCRIPTION, lambda content: content[:-9], "not valid JSON"),
        (DESCRIPTION, lambda content: b"", "not valid JSON"),
        (DESCRIPTION, lambda content: b"\xb5" + content, "not valid JSON"),
        (DESCRIPTION, lambda content: b"[" * 10**5, "not valid JSON"),
        (DESCRIPTION, lambda content: b"[]", "should be an object"),
        (DESCRIPTION, lambda content: b'{"num_layers": 1}', "has no quantised layer"),
        (DESCRIPTION, lambda content: content.ljust(2**24 + 1), "larger than the limit of 16 MiB"),
        (DESCRIPTION, None, "has no quant_model_description"),
        (WEIGHTS, lambda content: content[:-9], "not downloaded whole"),
        (WEIGHTS, lambda content: b"version 1 of a pointer to a large file", "not a safetensors file"),
        (WEIGHTS, None, f"expected {WEIGHTS}"),
    ],
)
def test_bad_files(files, name, edit, message):
    path = files.write().with_name(name)
    path.write_bytes(edit(path.read_bytes())) if edit else path.unlink()
    with refused(model := Toy(), message):
        quantize(model, files.folder)


def test_bad_paths(tmp_path):
    for expert in ("high_noise_model", "low_noise_model"):
        shutil.copytree(EXPORTED / "int8", tmp_path / expert)
    for path, message in {
        tmp_path: "one of the descriptions.*high_noise_model.*low_noise_model",
        tmp_path / "absent.json": "there is no file",
        next(tmp_path.glob("*/*.safetensors")): "must be a JSON file",
        "x" * 5000: "cannot read|no file",
        "a\0b": "there is no file",
    }.items():
        with refused(model := Toy(), message):
            quantize(model, path)
    with pytest.raises(ConfigError, match="needs a quant_des_path or an online_config"):
        quantize(Toy())
    with pytest.raises(ParametersInvalid, match="cannot be given with online_config"):
        quantize(Toy(), tmp_path, OnlineQuantConfig())

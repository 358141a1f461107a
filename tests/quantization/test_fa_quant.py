"""The entries that give an attention module its `fa_quant`."""

import pytest
import torch
from torch import nn

from mindiesd import OnlineQuantConfig, quant_attention, quantize
from mindiesd.quantization.mode import QuantAlgorithm

from .checks import INT8, MXFP8, algorithms_of, online, refused, relative_error
from .test_checkpoints import ATTENTION, EXPORTED, Files
from .toys import Toy, tokens

FP8 = "FP8_DYNAMIC"


def test_the_stored_rotations_are_used():
    attention = quantize(Toy(), EXPORTED / "mixed").blocks[0].self_attn
    rotations = {name: Files(None, "mixed").tensors[f"{ATTENTION}.{name}"] for name in ("q_rot", "k_rot")}
    q, k, v = tokens(3, 2, 2, 40, 16)
    assert torch.equal(attention.fa_quant(q, k, v), quant_attention(q, k, v, "fp8", **rotations))
    assert not torch.equal(attention.fa_quant(q, k, v), quant_attention(q, k, v, "fp8"))


@pytest.mark.parametrize("changes", [{}, {"quant_algo": FP8}])
def test_the_exporters_mixed_recipe(changes):
    model = quantize(Toy(), EXPORTED / "mixed", **changes)
    assert relative_error(model(tokens()), Toy(torch.float64)(tokens().double())) < 0.08


def test_overrides_for_layers_leave_attention_alone(tmp_path):
    files = Files(tmp_path)
    files.description[f"{ATTENTION}.quant_type"] = FP8
    assert quantize(Toy(), files.write(), quant_algo=INT8).blocks[0].self_attn.fa_quant.q_rot is None
    assert not hasattr(quantize(Toy(), files.write(), exclude_layers=[ATTENTION]).blocks[0].self_attn, "fa_quant")


def test_as_diffsynth_calls_it():
    fallbacks = {"head": QuantAlgorithm.W16A16}
    config = OnlineQuantConfig(QuantAlgorithm.W8A8_MXFP8, fallbacks, ["Attention"], QuantAlgorithm.FP8_DYNAMIC)
    model = quantize(Toy(), online_config=config, dtype=torch.bfloat16)
    assert list(algorithms_of(model).values()) == [MXFP8] * 6
    assert relative_error(model(tokens()), Toy(torch.float64)(tokens().double())) < 0.08
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(tokens()), model(tokens()))


def test_the_online_rotation_is_the_exporters():
    state, exported = torch.get_rng_state(), quantize(Toy(), EXPORTED / "mixed").blocks[0].self_attn.fa_quant
    torch.set_rng_state(state)
    model = online(nn.ModuleDict({"attn": attention_with(head_dim=16)}), fa_layers=["*attn"], fa_quant_type=FP8)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.attn.fa_quant.q_rot[:8, 0].sign().tolist() == [1, 1, -1, 1, -1, -1, -1, 1]
    torch.testing.assert_close(model.attn.fa_quant.state_dict(), exported.state_dict())


def attention_with(**attributes):
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    "attributes",
    [{"head_dim": 24, "dim": 8, "heads": 1}, {"inner_dim": 72, "heads": 3}, {"to_q": nn.Linear(8, 48), "num_heads": 2}],
)
def test_the_head_size(attributes):
    fa_quant = online(attention_with(fa_quant=None, **attributes), fa_layers=["*"], fa_quant_type=FP8).fa_quant
    torch.testing.assert_close(fa_quant.q_rot @ fa_quant.k_rot.T, torch.eye(24))


def test_a_misspelt_glob_beside_a_good_one(log):
    assert online(Toy(), fa_layers=["*.self_attn", "*.cros_attn"], fa_quant_type=FP8).blocks[0].self_attn.fa_quant
    assert "['*.cros_attn'] match no module" in log()


@pytest.mark.parametrize("glob", ["*.cross_attn", "head"])
def test_globs_that_find_no_attention(glob):
    with refused(model := Toy(), "match no module that has a head_dim"):
        online(model, fa_layers=[glob], fa_quant_type=FP8)

"""Which layers online quantisation takes, and its settings."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

import mindiesd
from mindiesd import OnlineQuantConfig, ParametersInvalid, QuantConfig, TimestepPolicyConfig, quantize
from mindiesd.quantization.mode import QuantAlgorithm
from mindiesd.utils import ModelInitError

from .checks import INT8, MXFP8, algorithms_of, online, refused
from .toys import Toy, export, tokens


def test_fallbacks(log):
    fallbacks = {
        "*.self_attn.{q, k}": QuantAlgorithm.W8A8,
        "*.self_attn.*": "w16a16",
        "blocks.0.self_attn.k": "W16A16",
        "head": "W16A16",
        "tail": "W16A16",
    }
    model = online(Toy(), MXFP8, fallback_layers=fallbacks)
    assert algorithms_of(model) == {"blocks.0.self_attn.q": INT8, "blocks.0.up": MXFP8, "blocks.0.down": MXFP8}
    assert log().endswith("match no linear layer: tail\n")


def test_twice():
    model = online(Toy(), fallback_layers={"head": "W16A16"})
    weight = model.blocks[0].up.weight
    with refused(model, "is already W8A8_DYNAMIC"):
        online(model, MXFP8)
    assert torch.equal(online(model)(tokens()), online(Toy())(tokens()))
    assert model.blocks[0].up.weight is weight


def test_references_hooks_and_tied_weights_stay():
    layer, embedding = mindiesd.Linear(8, 8), nn.Embedding(8, 8)
    layer.weight, before = embedding.weight, embedding.weight.clone()
    layer.register_forward_hook(lambda *_: torch.tensor(7))
    model = online(nn.ModuleDict({"a": layer, "b": layer, "embedding": embedding}))
    assert model.a is model.b is layer
    assert (type(layer), layer.weight.algorithm) == (mindiesd.Linear, INT8)
    assert layer(tokens(8)) == 7
    assert torch.equal(embedding.weight, before)
    assert not algorithms_of(online(nn.Sequential(*[nn.Linear(8, 8)] * 2), fallback_layers={"1": "W16A16"}))


def scaled():
    layer = nn.Linear(8, 8)
    layer.weight_scale = nn.Parameter(torch.ones(1))
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (scaled, "has a weight_scale of its own"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "not a plain parameter"),
        (lambda: nn.LazyLinear(8), "not a plain parameter"),
        (lambda: nn.Linear(8, 8).to(torch.float8_e4m3fn), "float8_e4m3fn already"),
    ],
)
def test_layers_whose_weight_cannot_be_replaced_are_left(make, reason, log):
    assert algorithms_of(online(nn.Sequential(nn.Linear(8, 8), make()))) == {"0": INT8}
    assert reason in log()
    with pytest.raises(ParametersInvalid, match=f"no layer can be quantised.*{reason}"):
        online(make())


@pytest.mark.parametrize(
    "glob", ["{a,b}" * 40, "{" * 50 + "a,b}" * 50 + "{c,d}" * 50, "x" * 9999 + "{" + "," * 9999 + "}"], ids=len
)
def test_braces_expand_within_a_limit(glob):
    with refused(model := Toy(), "fallback_layers has .* expand to over 100,000 characters"):
        online(model, fallback_layers={glob: "W16A16"})


@pytest.mark.parametrize("stored", [False, True])
def test_each_float_weight_is_freed_before_the_next_is_rounded(stored, tmp_path):
    model, alive = Toy(), []
    weights = [weakref.ref(layer.weight) for layer in model.modules() if isinstance(layer, nn.Linear)]
    path = export(Toy(), tmp_path)

    def count(module, name, parameter):
        alive.extend([(sum(x() is not None for x in weights), count_codes())] * (name == "weight"))

    def count_codes():
        return sum(type(x) is type(example) for x in gc.get_referrers(type(example)))

    example = online(nn.Linear(2, 2)).weight
    before = count_codes()
    with register_module_parameter_registration_hook(count):
        quantize(model, path) if stored else online(model)
    assert [floats for floats, _ in alive] == [7, 6, 5, 4, 3, 2, 1]
    assert max(floats + codes - before for floats, codes in alive) <= 7 + 3


def test_names_ignore_wrappers():
    model = online(torch.compile(Toy()), fallback_layers={"blocks.*": "W16A16"})
    assert algorithms_of(model) == {"_orig_mod.head": INT8}


@pytest.mark.parametrize("name", [x for x in QuantAlgorithm if x not in (INT8, MXFP8)], ids=str)
def test_other_algorithms_are_refused_by_name(name):
    with pytest.raises(ModelInitError, match=f"; {name.value} is not supported"):
        OnlineQuantConfig(name)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OnlineQuantConfig(fallback_layers=["head"]), "must be a dict"),
        (lambda: OnlineQuantConfig(fallback_layers={"head": "W4A4_MXFP4"}), "W4A4_MXFP4 is not supported"),
        (lambda: OnlineQuantConfig(fa_quant_type="FP8_DYNAMIC"), "must be given together"),
        (lambda: OnlineQuantConfig(fa_layers=["*"], fa_quant_type="MXFP4_DYNAMIC"), "MXFP4_DYNAMIC is not supported"),
        (lambda: OnlineQuantConfig(timestep_config=object()), "timestep policies"),
        (lambda: quantize(Toy(), "a.json", timestep_policy=object()), "timestep policies"),
        (TimestepPolicyConfig, "timestep policies"),
        (lambda: QuantConfig(dtype=torch.float32), "dtype must be"),
        (lambda: QuantConfig(quant_des_path=3), "must be a path"),
        (lambda: QuantConfig(exclude_layers=[3]), "list of names"),
        (lambda: QuantConfig(use_nz="no"), "use_nz"),
        (lambda: QuantConfig(mxfp4_scale_alg="2"), "mxfp4_scale_alg"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ModelInitError, match=message):
        make()


def test_bad_calls():
    config, model = OnlineQuantConfig(), Toy()
    for arguments, message in (
        ({"model": "a pipeline"}, "must be a torch.nn.Module"),
        ({"model": nn.Conv1d(1, 1, 1)}, "no nn.Linear"),
        ({"online_config": {}}, "must be an OnlineQuantConfig"),
        ({"quant_config": config}, "must be a QuantConfig"),
        ({"dytpe": torch.float16}, "no argument 'dytpe'"),
        ({"exclude_layers": ["head"]}, "exclude_layers is for checkpoints"),
    ):
        with refused(model, message):
            quantize(**{"model": model, "online_config": config} | arguments)
    config.quant_type = "W4A16"
    with refused(model, "W4A16 is not supported", ModelInitError):
        quantize(model, online_config=config)


def test_algorithms_in_any_case():
    assert QuantAlgorithm("w8a8_mxfp8") is OnlineQuantConfig("w8a8_mxfp8").quant_type is QuantAlgorithm.W8A8_MXFP8
    assert QuantAlgorithm("w4a4_mxfp4") is QuantAlgorithm.W4A4_MXFP4_DYNAMIC

"""Which layers online quantisation takes, and its settings."""

import diffusers
import peft
import pytest
import torch
from torch import nn

import mindiesd
from mindiesd import OnlineQuantConfig, ParametersInvalid, QuantConfig, TimestepPolicyConfig, quantize
from mindiesd.quantization.mode import QuantAlgorithm
from mindiesd.utils import ModelInitError

from .checks import INT8, MXFP8, algorithms_of, each_algorithm, online, refused, relative_error
from .toys import Toy, tokens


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
    assert layer.weight.dtype == torch.int8
    assert layer(tokens(8)) == 7
    assert torch.equal(embedding.weight, before)
    assert type(online(nn.Sequential(*[nn.Linear(8, 8)] * 2), fallback_layers={"1": "W16A16"})[0]) is nn.Linear


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoublingCall(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


def scaled():
    layer = nn.Linear(8, 8)
    layer.weight_scale = nn.Parameter(torch.ones(1))
    return layer


def fused():
    model = with_lora(nn.Sequential(nn.Linear(8, 8)))
    model[0].merge()
    return model


def offloaded():
    layer = nn.Linear(8, 8)
    layer.forward = layer.forward
    return layer


def with_lora(model, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False, **settings)
    return peft.inject_adapter_in_model(config, model)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(8, 8), "Doubling, has a forward of its own"),
        (lambda: DoublingCall(8, 8), "has a forward of its own"),
        (scaled, "has a weight_scale of its own"),
        (fused, "unload the adapter first"),
        (offloaded, "forward is wrapped"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "not a plain parameter"),
        (lambda: nn.LazyLinear(8), "not a plain parameter"),
        (lambda: nn.Linear(8, 8).to(torch.float8_e4m3fn), "float8_e4m3fn already"),
        (lambda: nn.MultiheadAttention(8, 2), "MultiheadAttention, reads its weight"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8), "reads its weight"),
        (lambda: with_lora(nn.Sequential(nn.Linear(8, 8)), use_dora=True), "reads its weight"),
    ],
)
def test_layers_that_would_change_their_meaning_are_left(make, reason, log):
    assert algorithms_of(online(nn.Sequential(nn.Linear(8, 8), make()))) == {"0": INT8}
    assert reason in log()
    with pytest.raises(ParametersInvalid, match=f"no layer can be quantised.*{reason}"):
        online(make())


@each_algorithm
@pytest.mark.parametrize("adapter_first", [True, False])
def test_lora_stays_float_and_trains(algorithm, adapter_first):
    def base():
        return nn.Sequential(Toy(torch.float32).blocks[0].up)

    model = online(with_lora(base()), algorithm) if adapter_first else with_lora(online(base(), algorithm))
    assert algorithms_of(model) == {"0.base_layer": algorithm}
    exact, x = with_lora(base()), tokens(dtype=torch.float32)
    assert relative_error(model(x), exact(x).double()) < 0.05
    for each in (model, exact):
        each(x).sum().backward()
    assert relative_error(*(each[0].lora_B.default.weight.grad.double() for each in (model, exact))) < 0.01


def test_names_ignore_wrappers():
    model = online(torch.compile(Toy()), fallback_layers={"blocks.*": "W16A16"})
    assert algorithms_of(model) == {"_orig_mod.head": INT8}


@each_algorithm
@torch.no_grad()
def test_wan_from_diffusers(algorithm):
    """Its time embedder casts the timesteps to the dtype of its first parameter."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    model = diffusers.WanTransformer3DModel(num_layers=1, **sizes)
    inputs = tokens(1, 16, 2, 4, 4), torch.tensor([500]), tokens(1, 3, 32)
    exact = model(inputs[0].float(), inputs[1], inputs[2].float()).sample
    online(nn.Module.bfloat16(model), algorithm)
    assert model.dtype == torch.bfloat16
    assert not any(type(module) is nn.Linear for module in model.modules())
    assert relative_error(model(*inputs).sample, exact) < (0.02 if algorithm == INT8 else 0.07)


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
        ({"model": "a pipeline"}, "must be an nn.Module"),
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

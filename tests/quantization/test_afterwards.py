"""What programs do with a model once it is quantised."""

import copy
import pickle

import pytest
import safetensors.torch
import torch

from mindiesd import quantize

from .checks import INT8, MXFP8, each_algorithm, float_layer, online, quantized_copy, refused, relative_error
from .test_checkpoints import EXPORTED
from .toys import Toy, tokens


@each_algorithm
def test_weights_take_half_of_bfloat16(algorithm):
    layer = quantized_copy(float_layer(1024, 64, bias=False), algorithm)
    assert sum(x.untyped_storage().nbytes() for x in layer.state_dict().values()) <= 1024 * 64 * 33 / 32


@each_algorithm
def test_a_saved_model_loads_without_its_float_weights(algorithm):
    model = online(Toy(), algorithm, torch.float16).half()
    empty = online(Toy().to("meta"), algorithm)
    assert empty(tokens().to("meta")).shape == (2, 9, 5)
    empty.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())), assign=True)
    assert torch.equal(empty(tokens().half()), model(tokens().half()))


def test_a_state_dict_has_everything():
    model, other = (quantize(Toy(), EXPORTED / "int8") for _ in range(2))
    other.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert torch.equal(other(tokens()), model(tokens()))


def test_codes_and_floats_are_never_mistaken_for_each_other():
    layer, floating = quantized_copy(float_layer(), INT8), float_layer()
    floating.weight.data *= 2
    layer.load_state_dict(floating.state_dict())
    assert relative_error(layer.weight, floating.weight) < 0.01
    (floating := float_layer()).load_state_dict(layer.state_dict(), strict=False)
    assert torch.equal(floating.weight.bfloat16(), layer.weight)
    (other := quantized_copy(float_layer(), INT8)).weight.copy_(layer.state_dict()["weight"])
    assert torch.equal(other.weight.codes, layer.weight.codes)
    state = layer.state_dict()
    assert relative_error(state["weight"].float() * state["weight_scale"], layer.weight) < 0.005
    with refused(layer, "weight must be torch.int8", RuntimeError):
        layer.load_state_dict({key: x.clone().float() for key, x in state.items()})
    with refused(layer, "codes mean nothing without their scales"):
        layer.weight.data.copy_(layer.weight.codes)
    with refused(layer, r"weight_scale must be torch.float32 \[11, 1\] for W8A8_DYNAMIC", RuntimeError):
        layer.load_state_dict(quantized_copy(float_layer(), MXFP8).state_dict())


def test_a_state_dict_is_saved_as_plain_tensors(tmp_path):
    model, other = quantize(Toy(), EXPORTED / "int8"), online(Toy(), fallback_layers={"head": "W16A16"})
    torch.save(model.state_dict(), tmp_path / "state")
    other.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert torch.equal(other(tokens()), model(tokens()))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_the_mode_that_quantize_ran_in_leaves_no_trace(mode):
    settings, model = {"fa_layers": ["Attention"], "fa_quant_type": "FP8_DYNAMIC"}, Toy()
    with mode():
        online(model, **settings)
    torch.testing.assert_close(model.state_dict(), online(Toy(), **settings).state_dict(), rtol=0, atol=0)
    assert torch.autograd.grad(model(x := tokens().requires_grad_()).sum(), x)[0].any()


def test_copies(device, served):
    model, x = online(Toy(), served).to(device), tokens().to(device)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), online(Toy().to(device), served)):
        assert torch.equal(other(x), model(x))


@pytest.mark.parametrize("name", ["int8", "mixed"])
def test_casts_change_the_activations_only(name):
    model = quantize(Toy(), EXPORTED / name)

    def exact():
        return {key: x.clone() for key, x in model.state_dict().items() if key.endswith(("up.weight", "scale", "_rot"))}

    buffers, before = exact(), model.blocks[0].up(tokens())
    for dtype, cast in {torch.float16: Toy.half, torch.float32: Toy.float, torch.bfloat16: Toy.type}.items():
        cast(model, dtype) if cast is Toy.type else cast(model)
        assert model.blocks[0].up(tokens()).dtype == next(model.blocks[0].up.parameters()).dtype == dtype
        torch.testing.assert_close(exact(), buffers, rtol=0, atol=0)
    assert torch.equal(model.blocks[0].up(tokens()), before)
    assert {x.device.type for x in model.to("meta", torch.float16).state_dict().values()} == {"meta"}


def test_moving_while_the_compiler_or_a_view_holds_the_weight(device):
    layer, x = quantized_copy(float_layer(), INT8), tokens(3, 72)
    y, view = torch.compile(layer, backend=lambda graph, _: graph)(x), layer.weight.T
    assert relative_error(layer.share_memory().to(device, torch.float16)(x.to(device)), y) < 0.01
    assert torch.equal(view.T, layer.cpu().bfloat16().weight)
    layer.weight.data, layer.bias.data = layer.weight.data.to(device), layer.bias.data.to(device)  # as diffusers does
    assert relative_error(layer(x.to(device)), y) < 0.01


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiling(device, served, dynamic):
    torch.compiler.reset()
    layers = torch.nn.Sequential(quantize(Toy(), EXPORTED / "int8").blocks[0].up, online(Toy().blocks[0].down, served))
    compiled = torch.compile(layers.to(device), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for attempt, count in enumerate([5, 40, 6][: 3 if dynamic else 1]):
        x = tokens(2, count, 32).to(device).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if attempt and device != "cuda" else "default"):
            y = compiled(x)
        assert torch.equal(y, layers(x))
        assert relative_error(*(torch.autograd.grad(each.sum(), x)[0].cpu().double() for each in (y, layers(x)))) < 0.01


@torch.no_grad()
def test_exporting():
    model = quantize(Toy(), EXPORTED / "int8").blocks[0].up
    program = torch.export.export(model, (tokens(),), dynamic_shapes=({1: torch.export.Dim("tokens")},))
    assert torch.equal(program.module()(tokens(2, 4, 32)), model(tokens(2, 4, 32)))

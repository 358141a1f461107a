import pickle

import pytest
import torch
import torch.nn.functional as F

import mindiesd
from mindiesd import ParametersInvalid, utils
from mindiesd.layers import muls_add, residual_gate_add
from mindiesd.testing.rotary import rotate

from .reference import assert_computes, draw


@pytest.mark.parametrize("mode", ["rotated_half", "rotated_interleaved"])
@pytest.mark.parametrize(
    ("x_shape", "table", "aligned", "head_first"),
    [
        ((2, 5, 5, 8), (5, 8), (5, 1, 8), False),
        ((2, 5, 5, 8), (5, 8), (5, 8), True),
        ((5, 5, 8), (5, 8), (5, 1, 8), False),
        ((5, 3, 8), (5, 1, 8), (5, 1, 8), False),
        ((5, 2, 3, 8), (5, 1, 1, 8), (5, 1, 1, 8), True),
    ],
)
def test_rope_lines_tables_up(x_shape, table, aligned, head_first, mode, device):
    inputs = [x.to(device) for x in (draw(*x_shape), *draw(2, *table, dtype=torch.float32))]
    out = mindiesd.rotary_position_embedding(*inputs, mode, head_first)
    assert_computes(out, lambda x, c, s: rotate(x, c.view(aligned), s.view(aligned), mode != "rotated_half"), *inputs)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_the_layer_norm_functions(affine, fused, device):
    norm = torch.nn.LayerNorm(16, eps=0.1, elementwise_affine=affine).requires_grad_(False)
    weight, bias = draw(2, 16, dtype=torch.float32) if affine else (torch.ones(16), torch.zeros(16))
    if affine:
        norm.load_state_dict({"weight": weight, "bias": bias})
    x, scale, shift = (draw(*shape, dtype=torch.float32).to(device) for shape in [(2, 3, 16), (2, 16), (1, 3, 16)])

    def normalised(x):
        return F.layer_norm(x, [16], weight.to(x), bias.to(x), 0.1)

    assert_computes(mindiesd.fast_layernorm(norm.to(device), x, fused=fused), normalised, x)
    out = mindiesd.layernorm_scale_shift(norm, x, scale, shift, fused)
    assert_computes(out, lambda x, a, b: normalised(x) * (1 + a[:, None]) + b, x, scale, shift)


def test_rms_norm_module(device):
    module, x = mindiesd.RMSNorm(16, eps=0.2).to(device), draw(3, 16).to(device)
    assert (module.variance_epsilon, module.weight.tolist()) == (0.2, [1] * 16)
    module.load_state_dict({"weight": draw(16)})
    assert_computes(module(x), lambda x, w: F.rms_norm(x, [16], w, 0.2), x, module.weight.detach())
    torch.testing.assert_close(module(x, if_fused=False), module(x).float(), atol=0.02, rtol=0.02)


def test_activations(device):
    x = draw(40, dtype=torch.float32)
    expected = {"swish": F.silu(x), "SiLU": F.silu(x), "mish": F.mish(x), "relu": x.relu(), "GELU": F.gelu(x)}
    expected |= {"gelu-tanh": F.gelu(x, approximate="tanh"), "gelu-fast": x * (1.702 * x).sigmoid()}
    for name, answer in expected.items():
        assert mindiesd.get_activation_layer(name) is mindiesd.get_activation_layer(name.lower())
        torch.testing.assert_close(mindiesd.get_activation_layer(name)(x.to(device)).cpu(), answer)


def test_linear_and_the_adds(device):
    linear, x = mindiesd.Linear(8, 8, op_type="batchmatmulv3").to(device), draw(2, 3, 8, dtype=torch.float32).to(device)
    assert_computes(linear(x), lambda x, w, b: x @ w.T + b, x, linear.weight.detach(), linear.bias.detach())
    assert_computes(muls_add(x, x.flip(0), 3.0), lambda x: 3 * x + x.flip(0), x)
    assert_computes(residual_gate_add(x, x.flip(0), x[:, :1]), lambda x: x + x.flip(0) * x[:, :1], x)


def test_a_block_of_layers_compiles_whole(device):
    norm, x = torch.nn.LayerNorm(16).to(device), draw(2, 6, 16, dtype=torch.float32).to(device)

    def block(x):
        heads = mindiesd.layernorm_scale_shift(norm, x, x[:, 0], x[:, 1]).unflatten(-1, (2, 8))
        q = mindiesd.rotary_position_embedding(heads, x[0, :, :8], x[1, :, :8])
        mixed = mindiesd.attention_forward(q, heads, heads, x[:, None, None, :, 0] > -1).flatten(2)
        return mindiesd.fast_layernorm(norm, residual_gate_add(x, mixed, x[:, :1]))

    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(block, fullgraph=True, dynamic=device == "cpu", backend="aot_eager")(x), block(x)
    )


X, NORM = torch.zeros(2, 3, 8), torch.nn.LayerNorm(8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mindiesd.rotary_position_embedding(X[0], X[0], X[0]), "x must have 3 or 4"),
        (lambda: mindiesd.rotary_position_embedding(X, X, X, "half"), "rotated_mode must be one of"),
        (lambda: mindiesd.rotary_position_embedding(X, X, X, head_first=0), "head_first must be a bool"),
        (
            lambda: mindiesd.rotary_position_embedding(X, X[..., :4], X[..., :4]),
            "cos must have the rank and full width",
        ),
        (lambda: mindiesd.rotary_position_embedding(X, X, X[0]), "sin must have the cosines' shape"),
        (lambda: mindiesd.layernorm_scale_shift(torch.nn.ReLU(), X, X, X), "must be an nn.LayerNorm"),
        (lambda: mindiesd.layernorm_scale_shift(NORM, X[..., :4], X, X), "H the module's"),
        (lambda: mindiesd.layernorm_scale_shift(NORM, X, X[:, :2], X), "scale must be"),
        (lambda: mindiesd.layernorm_scale_shift(NORM, X, X, X[0], fused=False), "shift must be"),
        (lambda: mindiesd.fast_layernorm(NORM, X, impl_mode=3), "impl_mode"),
        (lambda: mindiesd.fast_layernorm(NORM, X, impl_mode=2), "impl_mode 2 needs"),
        (lambda: mindiesd.RMSNorm(8)(X[0, 0]), "2 to 8 dimensions"),
        (lambda: mindiesd.RMSNorm(8)(X, if_fused="False"), "if_fused must be a bool"),
        (lambda: mindiesd.RMSNorm(2**40), r"fewer than 2\^34"),
        (lambda: mindiesd.Linear(2**20, 2**20), r"fewer than 2\^34"),
        (lambda: mindiesd.Linear(-1, 2), "in_features must be an integer of at least 0"),
        (lambda: mindiesd.Linear(2, 2, bias="False"), "bias must be a bool"),
        (lambda: mindiesd.get_activation_layer("tanh"), "act_type must be one of"),
        (lambda: mindiesd.Linear(2, 2, op_type="mm"), "op_type must be one of"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ParametersInvalid, match=message):
        call()


@pytest.mark.parametrize(
    ("code", "name"),
    list(enumerate(["ParametersInvalid", "ConfigError", "TorchError", "ModelInitError", "ModelExecError"], 1)),
)
def test_exceptions_keep_their_code_once_across_processes(code, name):
    error = pickle.loads(pickle.dumps(getattr(utils, name)("oops")))
    assert str(error) == error.message
    assert error.message.startswith(f"[MIE06E00000{code}] ")
    assert error.message.endswith(". oops")
    assert error.message.count("MIE") == 1

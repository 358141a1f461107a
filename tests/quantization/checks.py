import contextlib
import copy
from itertools import chain

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

from mindiesd import OnlineQuantConfig, ParametersInvalid, quantize
from mindiesd.testing.quantized_linear import rounded_to_int8, rounded_to_mxfp8

INT8, MXFP8 = "W8A8_DYNAMIC", "W8A8_MXFP8"
ROUNDING = {INT8: rounded_to_int8, MXFP8: rounded_to_mxfp8}
each_algorithm = pytest.mark.parametrize("algorithm", ROUNDING)


def online(model, algorithm=INT8, dtype=torch.bfloat16, **settings):
    return quantize(model, online_config=OnlineQuantConfig(algorithm, **settings), dtype=dtype)


def float_layer(inputs=72, outputs=11, bias=True):
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs, bias)
    if bias:  # exact in either 16-bit dtype
        layer.bias.data = (layer.bias.data * 128).round() / 128
    return layer


def quantized_copy(layer, algorithm, device="cpu", dtype=torch.bfloat16):
    return online(copy.deepcopy(layer).to(device), algorithm, dtype)


def exact_output(layer, algorithm, x):
    """Of a float layer once it is quantised."""
    bias = None if layer.bias is None else layer.bias.detach().double()
    return linear(ROUNDING[algorithm](x.detach().cpu()), ROUNDING[algorithm](layer.weight.detach()), bias)


def assert_rounds_to(result, exact):
    """Off the CPU the bias of MXFP8 is rounded too."""
    eps = max(torch.finfo(result.dtype).eps, 1e-6)
    floor = (1e-6 if result.is_cpu else eps) * exact.abs().max().item() if exact.numel() else 0
    torch.testing.assert_close(result.detach().cpu().double(), exact, rtol=eps, atol=floor + 1e-7)


def relative_error(result, exact):
    return ((result.detach().cpu().double() - exact).norm() / exact.norm()).item()


def algorithms_of(model):
    weights = {name: layer.weight for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    return {name: weight.algorithm for name, weight in weights.items() if hasattr(weight, "algorithm")}


@contextlib.contextmanager
def refused(model, message, error=ParametersInvalid):
    def snapshot():
        modules = [(name, module, type(module)) for name, module in model.named_modules()]
        return modules, [
            (name, id(x), x._version) for name, x in chain(model.named_parameters(), model.named_buffers())
        ]

    before = snapshot()
    with pytest.raises(error, match=message):
        yield
    assert snapshot() == before

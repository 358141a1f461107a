import contextlib
import copy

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
    return nn.Linear(inputs, outputs, bias)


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
    return {name: layer.algorithm for name, layer in model.named_modules() if hasattr(layer, "algorithm")}


@contextlib.contextmanager
def refused(model, message, error=ParametersInvalid):
    def snapshot():
        modules = [(name, module, type(module)) for name, module in model.named_modules()]
        return modules, [(name, id(x), x._version) for name, x in model.state_dict(keep_vars=True).items()]

    before = snapshot()
    with pytest.raises(error, match=message):
        yield
    assert snapshot() == before

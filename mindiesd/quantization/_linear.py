"""The quantised linear layer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._arguments import as_tensor
from .._linear import int8 as linear_int8
from .._linear import mxfp8 as linear_mxfp8
from ..utils import ParametersInvalid
from ._exact import ExactBuffers
from .mode import QuantAlgorithm

_INT8 = QuantAlgorithm.W8A8_DYNAMIC.value


class Weights(NamedTuple):
    """What a layer holds. The modules `ops.linear_int8` and `ops.linear_mxfp8` give the tensors' formats."""

    algorithm: str
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    mul_scale: Tensor | None = None  # smoothing: the input's channels are multiplied by it first


def _format(algorithm: str) -> Any:
    return linear_int8 if algorithm == _INT8 else linear_mxfp8


def check_runs(name: str, layer: nn.Linear, algorithm: str) -> None:
    """Asks the layer's device with an empty call, so that a chip that lacks the algorithm says so at once."""
    if algorithm == _INT8 and layer.in_features > linear_int8.MOST_FEATURES:
        raise ParametersInvalid(
            f"{name} has {layer.in_features} input features, and {algorithm} takes at most {linear_int8.MOST_FEATURES}"
        )
    values, scale = _format(algorithm).quantize(torch.empty(0, 32, device="cpu"))
    x, values, scale = (t.new_empty(t.shape, device=layer.weight.device) for t in (values.bfloat16(), values, scale))
    _format(algorithm).product(x, values, scale, None)


def rounded_weights(layer: nn.Linear, algorithm: str) -> Weights:
    bias = None if layer.bias is None else layer.bias.detach().to(torch.float32, copy=True)
    values, scale = _format(algorithm).quantize(layer.weight.detach().contiguous())
    return Weights(algorithm, values, scale, bias)


class _Product(torch.autograd.Function):
    """The input's gradient passes straight through its rounding, so that adapters around the layer can be trained."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, algorithm: str) -> Tensor:
        return _format(algorithm).product(x, weight, weight_scale, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.algorithm = inputs[4]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad @ _format(ctx.algorithm).dequantize(*ctx.saved_tensors).to(grad.dtype), None, None, None, None


class QuantizedLinear(ExactBuffers, nn.Linear):
    """A linear layer with 8-bit weights, which rounds its input to 8 bits at each call.

    `weight` is int8 for MXFP8 too, because model code casts its activations to a weight's dtype if that is a float.
    """

    algorithm: str
    weight_scale: Tensor
    mul_scale: Tensor | None
    # The only parameter, and empty. It takes the model's casts, and answers `next(model.parameters()).dtype`.
    dtype_marker: nn.Parameter

    @classmethod
    def convert(cls, layer: nn.Linear, weights: Weights, dtype: torch.dtype) -> None:
        """In place, so that the layer keeps its hooks, and every name and reference that leads to it."""
        layer.__class__ = cls
        assert isinstance(layer, cls)
        tensors = weights._asdict()
        layer.algorithm = tensors.pop("algorithm")
        del layer.weight, layer.bias
        for name, tensor in tensors.items():
            layer.register_buffer(name, tensor)
        layer.dtype_marker = nn.Parameter(layer.weight.new_empty(0, dtype=dtype), requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        x, dtype = self._checked(as_tensor(input, "input")), self.dtype_marker.dtype
        if self.mul_scale is not None:
            x = x * self.mul_scale
        rows = x.to(dtype).reshape(math.prod(x.shape[:-1]), self.in_features)
        out = _Product.apply(rows, self.weight, self.weight_scale, self.bias, self.algorithm)
        return out.view(*x.shape[:-1], self.out_features)

    def _checked(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise ParametersInvalid(
                f"the input of a quantised layer must be floating-point, got {x.dtype}. If the model casts it to "
                "the weight's dtype, leave this layer out with fallback_layers or exclude_layers"
            )
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ParametersInvalid(f"the input must end in {self.in_features} features, got shape {list(x.shape)}")
        if x.device != self.weight.device:
            raise ParametersInvalid(f"the input must be on the layer's device, {self.weight.device}, got {x.device}")
        return x

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, algorithm={self.algorithm}, dtype={self.dtype_marker.dtype}"

from torch import Tensor, nn

from .._arguments import as_choice
from ..ops.elementwise import fast_gelu


class _FastGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return fast_gelu(x)


_ACTIVATIONS = {
    "swish": nn.SiLU(),
    "silu": nn.SiLU(),
    "mish": nn.Mish(),
    "relu": nn.ReLU(),
    "gelu": nn.GELU(),
    "gelu-tanh": nn.GELU(approximate="tanh"),
    "gelu-fast": _FastGELU(),
}


def get_activation_layer(act_type: str) -> nn.Module:
    """The shared module for swish, silu, mish, relu, gelu, gelu-tanh or gelu-fast, in any letter case."""
    name = act_type.lower() if isinstance(act_type, str) else act_type
    return _ACTIVATIONS[as_choice(name, "act_type", tuple(_ACTIVATIONS))]

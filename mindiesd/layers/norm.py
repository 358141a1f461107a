import math

import torch
from torch import Tensor, nn

from .._arguments import as_flag, as_int, as_tensor, as_truth
from ..ops.norm import adaln, layernorm, rms_norm
from ..utils import ParametersInvalid
from ._checks import check_weight_size
from ._hooked_norm import call_with_our_kernel, must_be_called


class RMSNorm(nn.Module):
    """`weight * x * rsqrt(mean(x²) + eps)` over the last axis."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        shape = hidden_size if isinstance(hidden_size, (tuple, list)) else [hidden_size]
        check_weight_size(hidden_size=math.prod(shape))
        self.weight = nn.Parameter(torch.ones(shape))
        self.variance_epsilon = eps

    def forward(self, hidden_states: Tensor, if_fused: bool = True) -> Tensor:
        """Unfused, it rounds before it applies the weight, so a float32 weight gives a float32 result."""
        if not 2 <= as_tensor(hidden_states, "hidden_states").dim() <= 8:
            raise ParametersInvalid(f"hidden_states must have 2 to 8 dimensions, got shape {list(hidden_states.shape)}")
        if as_truth(if_fused, "if_fused"):
            return rms_norm(hidden_states, self.weight, self.variance_epsilon)
        return self.weight * rms_norm(hidden_states, None, self.variance_epsilon)


def _check_module(module: object, name: str) -> None:
    if not isinstance(module, nn.LayerNorm):
        raise ParametersInvalid(f"{name} must be an nn.LayerNorm, got {type(module).__name__}")


def fast_layernorm(norm: nn.LayerNorm, x: Tensor, impl_mode: int = 0, fused: bool = True) -> Tensor:
    """`norm(x)`. The module is called only if it has hooks or `fused` is False. Its own `forward` may use this.

    `impl_mode` 1 lets the NPU trade precision for speed, and 2 compute in float16 if all tensors are float16.
    """
    _check_module(norm, "norm")
    if as_int(impl_mode, "impl_mode") > 2:
        raise ParametersInvalid(f"impl_mode must be 0, 1 or 2, got {impl_mode}")
    if not as_flag(fused, "fused"):
        return norm(x)
    if must_be_called(norm, as_tensor(x, "x")):
        return call_with_our_kernel(norm, x, impl_mode)
    return layernorm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps, impl_mode)[0]


def layernorm_scale_shift(
    layernorm: nn.LayerNorm, x: Tensor, scale: Tensor, shift: Tensor, fused: bool = True
) -> Tensor:
    """`layernorm(x) * (1 + scale) + shift` for `x` of `[B, S, H]`. The module is used as in `fast_layernorm`.

    `scale` and `shift` are each `[B, H]`, `[B, 1, H]` or `[B, S, H]`, where B may be 1.
    """
    _check_module(layernorm, "layernorm")
    if as_tensor(x, "x").dim() != 3 or tuple(layernorm.normalized_shape) != x.shape[2:]:
        raise ParametersInvalid(
            f"x must be [B, S, H], with H the module's shape {layernorm.normalized_shape}, got {list(x.shape)}"
        )
    if as_flag(fused, "fused") and not must_be_called(layernorm, x):
        return adaln(
            x, as_tensor(scale, "scale"), as_tensor(shift, "shift"), layernorm.weight, layernorm.bias, layernorm.eps
        )
    scale, shift = _per_token(scale, "scale", x), _per_token(shift, "shift", x)
    if not fused:
        return layernorm(x) * (1 + scale) + shift
    # In float32, to round once as the fused kernel does.
    y = call_with_our_kernel(layernorm, x.float() if x.dtype in (torch.float16, torch.bfloat16) else x)
    return torch.addcmul(shift.float(), y, 1 + scale.float()).to(x.dtype)


def _per_token(modulation: Tensor, name: str, x: Tensor) -> Tensor:
    rows = modulation[:, None] if as_tensor(modulation, name).dim() == 2 else modulation
    if rows.dim() != 3 or rows.shape[2] != x.shape[2] or any(rows.shape[i] not in (1, x.shape[i]) for i in (0, 1)):
        raise ParametersInvalid(
            f"{name} must be [B, H], [B, 1, H] or [B, S, H] for x of {list(x.shape)}, got {list(modulation.shape)}"
        )
    return rows

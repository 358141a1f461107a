"""Layer norm, adaptive layer norm and RMS norm. Parameters may be float32 beside any activation dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import call_checked
from ._gradients import by_recomputation
from ._registration import fake_like_first, register

_ops = torch.ops.mindiesd
ThreeTensors = tuple[Tensor, Tensor, Tensor]


def adaln(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float | None = 1e-5,
) -> Tensor:
    """`layer_norm(x) * (1 + scale) + shift`. For `[B, S, H]`, modulation is `[B, H]`, `[B, 1, H]` or `[B, S, H]`."""
    return call_checked(_ops.adaln.default, x, scale, shift, weight, bias, epsilon)


def adaln_v2(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float | None = 1e-5,
) -> ThreeTensors:
    """`adaln`, with the mean and the reciprocal standard deviation in `x`'s dtype."""
    return call_checked(_ops.adaln_v2.default, x, scale, shift, weight, bias, epsilon)


def layernorm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    impl_mode: int = 0,
) -> ThreeTensors:
    """Layer norm, with the mean and the reciprocal standard deviation. `impl_mode` 1 or 2 lets the NPU round more."""
    return call_checked(_ops.layernorm.default, input, normalized_shape, weight, bias, eps, impl_mode)


def rms_norm(x: Tensor, weight: Tensor | None = None, epsilon: float = 1e-6) -> Tensor:
    """`x * rsqrt(mean(x²) + epsilon) * weight` over the last axis, rounded once."""
    return call_checked(_ops.rms_norm.default, x, weight, epsilon)


def norm_formula(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, centred: bool = True, axes: int = 1
) -> ThreeTensors:
    """The result, the mean and the reciprocal deviation in plain PyTorch, for gradients."""
    dims = tuple(range(-axes, 0))
    mean = x.mean(dims, keepdim=True)
    if centred:
        x = x - mean
        x = x - x.mean(dims, keepdim=True)  # what rounding left of a large mean
    rstd = (x.square().mean(dims, keepdim=True) + epsilon).rsqrt()
    y = x * rstd if weight is None else x * rstd * weight
    return y if bias is None else y + bias, mean, rstd


def _adaln_formula(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float | None
) -> ThreeTensors:
    y, mean, rstd = norm_formula(x, weight, bias, 1e-5 if epsilon is None else epsilon)
    scale, shift = (m.unsqueeze(-2) if m.dim() < x.dim() else m for m in (scale, shift))
    return y * (1 + scale) + shift, mean, rstd


def _fake_with_statistics(x: Tensor, axes: int) -> ThreeTensors:
    shape = (*x.shape[: x.dim() - axes], *(1,) * axes)
    return x.new_empty(x.shape), x.new_empty(shape), x.new_empty(shape)


def _register_norm(name: str, fake: Any, formula: Any, like: str = "layer_norm") -> None:
    register(name, fake, by_recomputation(formula), autocast_like=like, float32=True)


_register_norm("adaln", fake_like_first, _adaln_formula)
_register_norm("adaln_v2", lambda x, *_: _fake_with_statistics(x, 1), _adaln_formula)
_register_norm(
    "layernorm",
    lambda x, shape, *_: _fake_with_statistics(x, len(shape)),
    lambda x, shape, weight, bias, eps, _: norm_formula(x, weight, bias, eps, axes=len(shape)),
)
_register_norm(
    "rms_norm", fake_like_first, lambda x, weight, eps: norm_formula(x, weight, None, eps, centred=False), "rms_norm"
)

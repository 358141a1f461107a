"""Layer norm, adaptive layer norm and RMS norm. Parameters may be float32 beside any activation dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import call_checked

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

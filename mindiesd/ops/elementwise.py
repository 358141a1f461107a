"""Gated residuals and the fast GELU."""

import torch
from torch import Tensor

from .._arguments import call_checked

_ops = torch.ops.mindiesd


def mul_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a + b * c` in float32, returned in `a`'s dtype. `b` has `a`'s shape, and `c` broadcasts to it."""
    return call_checked(_ops.mul_add.default, a, b, c)


def residual_gate_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    """`x + y * gate`: `mul_add` under another name."""
    return call_checked(_ops.residual_gate_add.default, x, y, gate)


def muls_add(x: Tensor, y: Tensor, scale: float) -> Tensor:
    """`x * scale + y`, for tensors of one shape and dtype."""
    return call_checked(_ops.muls_add.default, x, y, scale)


def fast_gelu(x: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`, which is not the tanh form of GELU."""
    return call_checked(_ops.fast_gelu.default, x)

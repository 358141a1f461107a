"""The fakes of the fused layers, and their formulas in plain PyTorch, which give their gradients."""

from typing import Any

import torch
from torch import Tensor

from . import fake_like_first, register
from .gradients import by_recomputation

ThreeTensors = tuple[Tensor, Tensor, Tensor]
HALF, INTERLEAVE, QUARTER, INTERLEAVE_HALF = range(4)


def _norm_formula(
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
    y, mean, rstd = _norm_formula(x, weight, bias, 1e-5 if epsilon is None else epsilon)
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
    lambda x, shape, weight, bias, eps, _: _norm_formula(x, weight, bias, eps, axes=len(shape)),
)
_register_norm(
    "rms_norm", fake_like_first, lambda x, weight, eps: _norm_formula(x, weight, None, eps, centred=False), "rms_norm"
)


def _rope_formula(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    if mode == INTERLEAVE_HALF:
        x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
    width = x.shape[-1]
    pairing = {INTERLEAVE: (width // 2, 2, 1), QUARTER: (2, 2, width // 4)}.get(mode, (1, 2, width // 2))
    first, second = x.unflatten(-1, pairing).unbind(-2)
    return x * cos + torch.stack([-second, first], -2).flatten(-3) * sin


def _norm_rope_concat_formula(*arguments: Any) -> list[Tensor | None]:
    sin, cos, main_type, added_type, rope_type, order, eps, is_training = arguments[14:]
    streams: list[Tensor | None] = list(arguments[:6])
    statistics: list[Tensor | None] = []
    for slot, (index, norm) in enumerate(((0, main_type), (1, main_type), (3, added_type), (4, added_type))):
        x, (weight, bias), found = streams[index], arguments[6 + 2 * slot : 8 + 2 * slot], [None, None]
        if x is not None and norm:
            streams[index], *both = _norm_formula(
                x, weight if norm in (2, 4) else None, bias if norm == 2 else None, eps, norm <= 2
            )
            statistics += both if is_training and norm <= 2 else found
        else:
            statistics += found
    joined: list[Tensor | None] = []
    for index in range(3):
        parts = [x for x in (streams[index], streams[index + 3]) if x is not None]
        y = torch.cat(parts[::-1] if order else parts, 1).transpose(1, 2)
        if rope_type and index < 2:
            count = min(cos.shape[0], y.shape[2])
            rotated = _rope_formula(y[:, :, :count], cos[:count], sin[:count], INTERLEAVE if rope_type == 1 else HALF)
            y = torch.cat([rotated, y[:, :, count:]], 2)
        joined.append(y)
    return joined + statistics


def _fake_norm_rope_concat(*arguments: Any) -> tuple[Tensor, ...]:
    streams: list[Any] = [*arguments, None, None, None][:6]
    query = arguments[0]
    outputs = []
    for main, extra in zip(streams[:3], streams[3:], strict=True):
        batch, tokens, heads, width = main.shape
        outputs.append(query.new_empty(batch, heads, tokens + (0 if extra is None else extra.shape[1]), width))
    for x in (streams[0], streams[1], streams[3], streams[4]):
        outputs += [query.new_empty((1,) if x is None else (*x.shape[:3], 1), dtype=torch.float32) for _ in range(2)]
    return tuple(outputs)


register("rope", fake_like_first, by_recomputation(_rope_formula))
register("norm_rope_concat", _fake_norm_rope_concat, by_recomputation(_norm_rope_concat_formula))
register("mul_add", fake_like_first, by_recomputation(torch.addcmul))
register("residual_gate_add", fake_like_first, by_recomputation(torch.addcmul))
register("fast_gelu", fake_like_first, by_recomputation(lambda x: x * torch.sigmoid(1.702 * x)))

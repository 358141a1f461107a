"""Rotary position embedding, alone or fused with Q/K norm and concatenation."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import call_checked
from ._gradients import by_recomputation
from ._registration import fake_like_first, register
from .norm import norm_formula

_ops = torch.ops.mindiesd
HALF, INTERLEAVE, QUARTER, INTERLEAVE_HALF = range(4)
_ROPE_NAMES = {
    "'key'": "'cos'",
    "'value'": "'sin'",
    "query": "x",
    "key (the cosines)": "cos",
    "value (the sines)": "sin",
    "key must": "cos must",
    "value must": "sin must",
}


def rope(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    """`x * cos + rotated(x) * sin`, in float32 and returned in `x`'s dtype.

    The tables have `x`'s rank and full width, and broadcast to it. `mode` 0 rotates halves, 1 adjacent pairs, 2 the
    halves of each half, and 3 halves after moving the even channels in front of the odd ones.
    """
    return call_checked(_ops.rope.default, x, cos, sin, mode, renamed=_ROPE_NAMES)


def norm_rope_concat(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    encoder_query: Tensor | None = None,
    encoder_key: Tensor | None = None,
    encoder_value: Tensor | None = None,
    norm_query_weight: Tensor | None = None,
    norm_query_bias: Tensor | None = None,
    norm_key_weight: Tensor | None = None,
    norm_key_bias: Tensor | None = None,
    norm_added_query_weight: Tensor | None = None,
    norm_added_query_bias: Tensor | None = None,
    norm_added_key_weight: Tensor | None = None,
    norm_added_key_bias: Tensor | None = None,
    rope_sin: Tensor | None = None,
    rope_cos: Tensor | None = None,
    norm_type: int = 0,
    norm_added_type: int = 0,
    rope_type: int = 0,
    concat_order: int = 0,
    eps: float = 1e-5,
    is_training: bool = False,
) -> tuple[Tensor, ...]:
    """Normalises Q and K, joins each `[B, S, N, D]` input to its encoder part, rotates Q and K, and returns BNSD.

    Norm types: 0 none, 1 layer norm, 2 with weight and bias, 3 RMS norm, 4 with weight. Rope types: 0 none,
    **1 interleaved, 2 half**, from `[R, D]` tables that cover the first R joined positions. Order 0 puts the main
    tokens first, and 1 the encoder's.

    Returns Q, K and V, then the mean and reciprocal deviation of query, key, encoder query and encoder key. Those are
    zero unless `is_training` is set and the norm is a layer norm.
    """
    return call_checked(
        _ops.norm_rope_concat.default,
        *(query, key, value, encoder_query, encoder_key, encoder_value),
        *(norm_query_weight, norm_query_bias, norm_key_weight, norm_key_bias),
        *(norm_added_query_weight, norm_added_query_bias, norm_added_key_weight, norm_added_key_bias),
        *(rope_sin, rope_cos, norm_type, norm_added_type, rope_type, concat_order, eps, is_training),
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
            streams[index], *both = norm_formula(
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

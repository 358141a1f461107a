"""Rotary position embedding, alone or fused with Q/K norm and concatenation."""

import torch
from torch import Tensor

from .._arguments import call_checked

_ops = torch.ops.mindiesd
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

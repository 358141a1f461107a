"""The records of `rope` and `norm_rope_concat`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from .norm import statistics
from .record import (
    ROW_KERNELS,
    Arguments,
    Draw,
    ModelSize,
    Record,
    Workload,
    both_names,
    sample,
    widened,
    with_arguments,
    with_edit,
)

F32 = torch.float32


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    """Channel by channel: each has a partner, and the first of the two takes the minus sign."""
    channels, width = torch.arange(x.shape[-1]), x.shape[-1]
    if mode == 3:
        x = x[..., torch.cat([channels[0::2], channels[1::2]])]
    distance = max(1, {1: 1, 2: width // 4}.get(mode, width // 2))
    is_first = channels // distance % 2 == 0
    partners = x[..., torch.where(is_first, channels + distance, channels - distance)]
    return x * cos + torch.where(is_first, -partners, partners) * sin


def _rope(x: tuple[int, ...], table: tuple[int, ...], mode: int, dtype: torch.dtype | None, draw: Draw) -> Arguments:
    return {"query": draw(*x), "key": draw(*table, dtype=dtype), "value": draw(*table, dtype=dtype), "mode": mode}


_ROPE_SHAPES = {
    "bsnd_half": ((2, 5, 3, 64), (1, 5, 1, 64), 0, None),
    "bsnd_interleaved_float32_tables": ((2, 5, 3, 128), (1, 5, 1, 128), 1, F32),
    "bnsd_half": ((2, 3, 5, 96), (2, 1, 5, 96), 0, F32),
    "bnsd_many_heads_few_tokens": ((2, 40, 2, 32), (1, 1, 2, 32), 0, None),
    "bnsd_unaligned": ((1, 3, 5, 20), (1, 1, 5, 20), 0, None),
    "per_sample_interleaved": ((2, 5, 3, 42), (2, 5, 1, 42), 1, None),
    "packed": ((7, 3, 40), (7, 1, 40), 1, torch.float64),
    "quarter": ((2, 5, 3, 24), (2, 5, 1, 24), 2, None),
    "interleave_half": ((2, 5, 3, 36), (1, 5, 1, 36), 3, F32),
    "wide": ((1, 2, 2, 1100), (1, 2, 1, 1100), 0, None),
    "a_thousand_heads": ((1, 2, 1000, 2), (1, 2, 1, 2), 1, None),
    "empty": ((2, 0, 3, 8), (1, 0, 1, 8), 0, None),
}


def _partial_rotation(draw: Draw) -> Arguments:
    cos, sin = (draw(1, 5, 1, 32).expand(2, 5, 3, 32) for _ in range(2))
    return {"query": draw(2, 5, 3, 48)[..., :32], "key": cos, "value": sin, "mode": 1}


def _joint_reference(arguments: Arguments, dtype: torch.dtype) -> tuple[Tensor, ...]:
    wide = torch.promote_types(dtype, F32)
    a: Arguments = {name: v.to(wide) if isinstance(v, Tensor) else v for name, v in arguments.items()}
    eps = a.get("eps", 1e-5)
    moments: list[Tensor] = []
    for name, prefix in (("query", ""), ("key", ""), ("query", "added_"), ("key", "added_")):
        stream, kind = f"encoder_{name}" if prefix else name, a.get(f"norm_{prefix}type", 0)
        x, weight, bias = a.get(stream), a.get(f"norm_{prefix}{name}_weight"), a.get(f"norm_{prefix}{name}_bias")
        if x is not None and kind in (1, 2) and a.get("is_training"):
            moments += statistics(x, 1, eps)
        else:
            moments += [torch.zeros((1,) if x is None else (*x.shape[:3], 1), dtype=wide)] * 2
        if x is not None and kind in (1, 2):
            a[stream] = F.layer_norm(x, x.shape[-1:], *((weight, bias) if kind == 2 else (None, None)), eps)
        elif x is not None and kind in (3, 4):
            a[stream] = F.rms_norm(x, x.shape[-1:], weight if kind == 4 else None, eps)
    outputs = []
    for name in ("query", "key", "value"):
        parts = [x for x in (a[name], a.get(f"encoder_{name}")) if x is not None]
        joined = torch.cat(parts[::-1] if a.get("concat_order") else parts, 1).transpose(1, 2)
        if a.get("rope_type") and name != "value":
            spare = (0, 0, 0, joined.shape[2] - len(a["rope_cos"]))
            joined = rotate(
                joined, F.pad(a["rope_cos"], spare, value=1), F.pad(a["rope_sin"], spare), a["rope_type"] % 2
            )
        outputs.append(joined.to(dtype))
    return (*outputs, *moments)


def _joint(
    types: tuple[int, int, int, int], draw: Draw, rows: int = 8, wide: bool = False, **changes: Any
) -> Arguments:
    dtype = F32 if wide else None
    arguments: Arguments = dict(zip(("query", "key", "value"), draw(2, 5, 6, 24).chunk(3, 2), strict=True))
    arguments |= {f"encoder_{name}": draw(2, 3, 2, 24) for name in ("query", "key", "value")}
    for stream in ("query", "key", "added_query", "added_key"):
        arguments |= {f"norm_{stream}_{kind}": draw(24, dtype=dtype) for kind in ("weight", "bias")}
    arguments |= {"rope_sin": draw(rows, 24, dtype=dtype), "rope_cos": draw(rows, 24, dtype=dtype)}
    arguments |= dict(zip(("norm_type", "norm_added_type", "rope_type", "concat_order"), types, strict=True))
    return {name: value for name, value in arguments.items() if _is_read(name, *types[:3])} | changes


def _is_read(name: str, norm_type: int, added_type: int, rope_type: int) -> bool:
    if name.endswith(("_weight", "_bias")):
        return (added_type if "added" in name else norm_type) in ((2, 4) if name.endswith("_weight") else (2,))
    return bool(rope_type) or name not in ("rope_sin", "rope_cos")


_NO_ENCODER: Arguments = dict.fromkeys(("encoder_query", "encoder_key", "encoder_value"))


def _plain_rope(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 1) -> Tensor:
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-odd, even], -1).flatten(-2).float() * sin).to(x.dtype)


def _model_rope(draw: Draw, size: ModelSize) -> Arguments:
    tables = {name: draw(1, size.tokens, 1, 128, dtype=F32) for name in ("key", "value")}
    return {"query": draw(1, size.tokens, size.heads, 128), **tables, "mode": 1}


def _model_joint(draw: Draw, size: ModelSize) -> Arguments:
    names = ("query", "key", "value")
    return {
        **{name: draw(1, size.tokens, size.heads, 128) for name in names},
        **{f"encoder_{name}": draw(1, size.text_tokens, size.heads, 128) for name in names},
        **{f"norm_{name}_weight": draw(128) for name in ("query", "key", "added_query", "added_key")},
        **{name: draw(size.tokens + size.text_tokens, 128, dtype=F32) for name in ("rope_cos", "rope_sin")},
        **{"norm_type": 4, "norm_added_type": 4, "rope_type": 1, "concat_order": 1},
    }


def _plain_joint(*arguments: Any) -> list[Tensor]:
    (q, k, v, text_q, text_k, text_v), weights, (cos, sin) = arguments[:6], arguments[6:10], arguments[10:12]
    q, k, text_q, text_k = (
        F.rms_norm(x, (128,), w, 1e-5) for x, w in zip((q, k, text_q, text_k), weights, strict=True)
    )
    q, k = (_plain_rope(torch.cat(parts, 1), cos[:, None], sin[:, None]) for parts in ((text_q, q), (text_k, k)))
    return [x.transpose(1, 2).contiguous() for x in (q, k, torch.cat([text_v, v], 1))]


RECORDS = (
    Record(
        "rope",
        both_names("rope"),
        widened(lambda a: (rotate(a["query"], a["key"], a["value"], a["mode"]),)),
        (
            *(sample(name, partial(_rope, *settings)) for name, settings in _ROPE_SHAPES.items()),
            sample("slice_with_expanded_tables", _partial_rotation),
        ),
        (
            with_edit("half_width_tables", "cosines.* full width", lambda x: x[..., :32], "key", "value"),
            with_edit("table_rank", "cosines.* must have the rank", lambda x: x[0], "key", "value"),
            with_edit("short_tables", "cosines.* broadcast", lambda x: x[:, :4], "key", "value"),
            with_edit("sines", "sines.* must have the cosines' shape", lambda x: x[:, :1], "value"),
            with_edit("odd_width", "must be a multiple of 2", lambda x: x[..., :5], "query", "key", "value"),
            with_arguments("mode", "mode must be between 0 and 3", mode=4),
        ),
        ops.rope,
        "Rotary embedding; the schema's `query`, `key` and `value` are x, cos and sin",
        "`aclnnRotaryPositionEmbedding`",
        ROW_KERNELS,
        Workload(_model_rope, _plain_rope),
    ),
    Record(
        "norm_rope_concat",
        ("mindiesd::norm_rope_concat",),
        _joint_reference,
        (
            sample("training", lambda d: _joint((2, 2, 1, 0), d, is_training=True)),
            sample("flux", lambda d: _joint((4, 4, 1, 1), d, wide=True, eps=1e-2)),
            *(
                sample(
                    f"types_{norm}_{rope}_{order}",
                    partial(_joint, (norm, (norm + 2) % 5, rope, order), rows=2 + 4 * order),
                )
                for norm in range(5)
                for rope in range(3)
                for order in range(2)
            ),
            sample("training_one_layer_norm", lambda d: _joint((3, 1, 2, 1), d, is_training=True)),
            sample("no_encoder", lambda d: _joint((1, 2, 2, 1), d, rows=5, is_training=True, **_NO_ENCODER)),
            sample("encoder_keys_only", lambda d: _joint((4, 4, 1, 0), d, encoder_query=None)),
            sample(
                "grouped_heads",
                lambda d: _joint((2, 0, 2, 0), d, rows=4, is_training=True, query=d(2, 7, 4, 24), **_NO_ENCODER),
            ),
            sample("empty", lambda d: dict.fromkeys(("query", "key", "value"), d(2, 0, 2, 8))),
        ),
        (
            with_edit("rank", r"query must have shape \[B, S, N, D\]", lambda x: x[0], "query"),
            with_edit("value_length", "value must have shape", lambda x: x[:, :4], "value"),
            with_edit("encoder_heads", "encoder_key must have shape", lambda x: x[:, :, :1], "encoder_key"),
            with_edit("dtype", "encoder_query must have query's dtype", lambda x: x.float(), "encoder_query"),
            with_arguments("lone_encoder_key", "must be given together", encoder_value=None),
            with_arguments("missing_weight", "norm_added_key_weight must be given", norm_added_key_weight=None),
            with_edit("bias", r"norm_key_bias must have shape \[24\]", lambda x: x[:12], "norm_key_bias"),
            with_arguments("missing_table", "rope_sin and rope_cos must be given", rope_cos=None),
            with_edit("long_tables", "R at most 8", lambda x: x.repeat(2, 1), "rope_sin", "rope_cos"),
            with_edit("tables_differ", "rope_cos must have rope_sin's shape", lambda x: x[:3], "rope_cos"),
            with_arguments("norm_type", "norm_type must be between 0 and 4", norm_type=5),
            with_arguments("rope_type", "rope_type must be between 0 and 2", rope_type=3),
            with_arguments("order", "concat_order must be between 0 and 1", concat_order=-1),
        ),
        ops.norm_rope_concat,
        "Q/K norm, joining text and image tokens, rotary embedding and transposition",
        "`aclnnNormRopeConcat`",
        ROW_KERNELS,
        Workload(_model_joint, _plain_joint),
    ),
)

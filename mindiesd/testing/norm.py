"""The records of the normalisation operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from .record import (
    ROW_KERNELS,
    Arguments,
    Draw,
    Invalid,
    Record,
    Workload,
    both_names,
    sample,
    widened,
    with_arguments,
    with_edit,
)

F32 = torch.float32


def statistics(x: Tensor, axes: int, epsilon: float) -> tuple[Tensor, Tensor]:
    dims = tuple(range(-axes, 0))
    if x.numel() == 0:
        return x.sum(dims, keepdim=True), x.sum(dims, keepdim=True)
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return mean, (variance + epsilon) ** -0.5


@widened
def _adaln_v2(a: Arguments) -> tuple[Tensor, ...]:
    x, epsilon = a["x"], a.get("epsilon") or 1e-5
    scale, shift = (m if m.dim() == x.dim() else m[..., None, :] for m in (a["scale"], a["shift"]))
    normalised = F.layer_norm(x, x.shape[-1:], a.get("weight"), a.get("bias"), epsilon)
    return normalised * (1 + scale) + shift, *statistics(x, 1, epsilon)


@widened
def _layernorm(a: Arguments) -> tuple[Tensor, ...]:
    x, shape, eps = a["input"], a["normalized_shape"], a.get("eps", 1e-5)
    return F.layer_norm(x, shape, a.get("weight"), a.get("bias"), eps), *statistics(x, len(shape), eps)


@widened
def _rms_norm(a: Arguments) -> tuple[Tensor, ...]:
    return (F.rms_norm(a["x"], a["x"].shape[-1:], a.get("weight"), a.get("epsilon", 1e-6)),)


def _modulated(x: Tensor, draw: Draw, *shape: int, dtype: torch.dtype | None = None) -> Arguments:
    return {"x": x, "scale": draw(*shape, dtype=dtype), "shift": draw(*shape, dtype=dtype)}


_ADALN_SAMPLES = (
    sample("affine", lambda d: _modulated(d(2, 5, 72), d, 2, 72) | {"weight": d(72), "bias": d(72)}),
    sample("float32_modulation", lambda d: _modulated(d(2, 3, 1536), d, 2, 1, 1536, dtype=F32) | {"epsilon": 1e-2}),
    sample("per_token", lambda d: _modulated(d(2, 5, 33), d, 2, 5, 33) | {"epsilon": None}),
    sample("mixed_forms", lambda d: {"x": d(2, 5, 40), "scale": d(1, 40), "shift": d(1, 5, 40), "bias": d(40)}),
    sample(
        "chunked_modulation",
        lambda d: {
            "x": d(5, 2, 48).transpose(0, 1),
            **dict(zip(("scale", "shift"), d(2, 96).chunk(2, 1), strict=True)),
        },
    ),
    sample("rank_2", lambda d: _modulated(d(7, 20), d, 20)),
    sample("rank_6", lambda d: _modulated(d(2, 3, 2, 3, 2, 8), d, 2, 1, 2, 1, 2, 8)),
    sample("far_from_zero", lambda d: _modulated(d(1, 4, 300) + 100, d, 1, 300)),
    sample("constant_rows", lambda d: _modulated(d(1, 2, 1536) * 0 + 1234.567, d, 1, 1536)),
    sample("many_rows", lambda d: _modulated(d(3, 45, 520), d, 3, 520)),
    sample("empty", lambda d: _modulated(d(2, 0, 16), d, 2, 16)),
)
_ADALN_INVALID = (
    with_edit("rank", "x must have at least 2 dimensions", lambda x: x[0, 0], "x"),
    with_edit("dtype", "x must be float32, float16 or bfloat16", lambda x: x.int(), "x"),
    with_edit("narrow_scale", r"scale must be \[B, H\]", lambda x: x[:, :1], "scale"),
    with_edit("batch", r"shift must be \[B, H\]", lambda x: x.repeat(2, 1), "shift"),
    with_edit("integer_shift", "shift must be floating-point", lambda x: x.int(), "shift"),
    with_edit("weight", r"weight must have shape \[72\]", lambda x: x[1:], "weight"),
    with_arguments("epsilon", "epsilon must be finite and not negative", epsilon=-1.0),
)
_ADALN_WORKLOAD = Workload(
    lambda d, n: _modulated(d(1, n.tokens, n.width), d, 1, 1, n.width, dtype=F32),
    lambda x, scale, shift: (F.layer_norm(x.float(), x.shape[-1:]) * (1 + scale) + shift).to(x.dtype),
)

RECORDS = (
    Record(
        "adaln",
        both_names("adaln"),
        lambda arguments, dtype: _adaln_v2(arguments, dtype)[:1],
        _ADALN_SAMPLES,
        _ADALN_INVALID,
        ops.adaln,
        "`layer_norm(x) * (1 + scale) + shift`",
        "`aclnnAdaLayerNorm`; on 950 `aclnnAdaLayerNormV2`",
        ROW_KERNELS,
        _ADALN_WORKLOAD,
    ),
    Record(
        "adaln_v2",
        ("mindiesd::adaln_v2",),
        _adaln_v2,
        _ADALN_SAMPLES,
        _ADALN_INVALID,
        ops.adaln_v2,
        "The same, with mean and reciprocal deviation",
        "`aclnnAdaLayerNormV2`",
        ROW_KERNELS,
        _ADALN_WORKLOAD,
    ),
    Record(
        "layernorm",
        ("mindiesd::layernorm",),
        _layernorm,
        (
            sample(
                "affine", lambda d: {"input": d(2, 5, 72), "normalized_shape": [72], "weight": d(72), "bias": d(72)}
            ),
            sample(
                "two_axes",
                lambda d: {
                    "input": d(3, 6, 4).mT,
                    "normalized_shape": [4, 6],
                    "weight": d(4, 6, dtype=F32),
                    "bias": d(4, 6),
                },
            ),
            sample("one_row", lambda d: {"input": d(9000), "normalized_shape": [9000], "eps": 0.5, "impl_mode": 1}),
            sample("very_wide", lambda d: {"input": d(2, 20001), "normalized_shape": [20001]}),
            sample("rank_9", lambda d: {"input": d(*[2] * 8, 9), "normalized_shape": [9]}),
            sample("no_rows", lambda d: {"input": d(0, 8), "normalized_shape": [8]}),
            sample("no_columns", lambda d: {"input": d(3, 0), "normalized_shape": [0]}),
        ),
        (
            with_arguments("shape", "normalized_shape must be the last axes", normalized_shape=[5]),
            with_arguments("no_axes", "normalized_shape must be the last axes", normalized_shape=[]),
            with_arguments("too_many_axes", "normalized_shape must be the last axes", normalized_shape=[1, 2, 5, 72]),
            with_edit("bias", r"bias must have shape \[72\]", lambda x: x[None], "bias"),
            with_arguments("mode", "impl_mode must be between 0 and 2", impl_mode=3),
            Invalid("mode_2", lambda a: a | {"impl_mode": 2, "weight": a["weight"].float()}, "impl_mode 2 needs"),
        ),
        ops.layernorm,
        "Layer norm, with mean and reciprocal deviation",
        "`aclnnLayerNormWithImplMode`",
        ROW_KERNELS,
        Workload(
            lambda d, n: {
                "input": d(1, n.tokens, n.width),
                "normalized_shape": [n.width],
                "weight": d(n.width),
                "bias": d(n.width),
            },
            F.layer_norm,
        ),
    ),
    Record(
        "rms_norm",
        ("mindiesd::rms_norm",),
        _rms_norm,
        (
            sample("weighted", lambda d: {"x": d(2, 5, 72), "weight": d(72)}),
            sample("heads_of_a_fused_buffer", lambda d: {"x": d(2, 5, 9, 128)[:, :, 3:6], "weight": d(128, dtype=F32)}),
            sample("strided_channels", lambda d: {"x": d(4, 50)[:, ::2], "epsilon": 0.1}),
            sample("other_half_dtype", lambda d: {"x": d(3, 17), "weight": d(17, dtype=torch.float16)}),
            sample("squares_overflow_float16", lambda d: {"x": d(3, 64) * 3000}),
            sample("empty", lambda d: {"x": d(0, 8)}),
        ),
        (
            with_edit("scalar", "x must have at least 1 dimensions", lambda x: x[0, 0, 0], "x"),
            with_edit("weight", r"weight must have shape \[72\]", lambda x: x[:1], "weight"),
            with_arguments("epsilon", "epsilon must be finite", epsilon=float("nan")),
        ),
        ops.rms_norm,
        "RMS norm over the last axis",
        "`aclnnRmsNorm`",
        ROW_KERNELS,
        Workload(
            lambda d, n: {"x": d(1, n.tokens, n.width), "weight": d(n.width)},
            lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        ),
    ),
)

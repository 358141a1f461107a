"""CANN's flash attention, which torch_npu binds as `npu_fusion_attention`. Tensors are BNSD views."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention.dense.sdpa import token_axis

MOST_HEADS, MOST_SEGMENTS = 256, 2048
_MOST_TOKENS, _MOST_CHANNELS = 2**20, 768
_LEAST_SCALE = 2**-5


class Result(NamedTuple):
    out: Tensor
    maxima: Tensor  # each row's largest score, eight times over
    sums: Tensor

    def log_sum_exp(self) -> Tensor:
        return (self.maxima[..., 0] + self.sums[..., 0].log()).detach()


@functools.cache
def chip_name() -> str:
    return torch.get_device_module("npu").get_device_name()


def is_950() -> bool:
    return chip_name().startswith(("Ascend950", "Ascend910_95"))


def fits(q: Tensor, k: Tensor) -> bool:
    batch, heads, queries, size = q.shape
    if not re.match(r"Ascend(910B\d|910_9[35]|950)", chip_name()) or (q.dtype == torch.float32 and size % 4):
        return False
    is_short = batch <= 2 * _MOST_TOKENS and queries <= _MOST_TOKENS and k.shape[2] <= _MOST_TOKENS
    return bool(is_short and heads <= MOST_HEADS and size <= _MOST_CHANNELS)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, layout: str | None = None, **options: Any) -> Result:
    """By default in the layout that the query has in memory, since CANN would copy any other."""
    layout = layout or ("BSND" if token_axis(q) == 1 else "BNSD")
    axis = 2 if layout == "BNSD" else 1
    operands = [x.transpose(1, 2).squeeze(0) if layout == "TND" else x.transpose(axis, 2) for x in (q, k, v)]
    # Without dropout, `sync` only stops torch_npu from forking a stream that it never joins, which breaks a capture.
    out, maxima, sums, *_ = torch.ops.npu.npu_fusion_attention(
        *operands, int(q.shape[1]), layout, scale=scale, sync=True, **options
    )
    return Result((out[None] if layout == "TND" else out).transpose(axis, 2), maxima, sums)


def gradients(
    upstream: Tensor, operands: Sequence[Tensor], result: Result, scale: float, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the operands of a BNSD call. CANN reads `result.out` only for each row's product with `upstream`."""
    saved = {"attention_in": result.out, "softmax_max": result.maxima, "softmax_sum": result.sums}
    return torch.ops.npu.npu_fusion_attention_grad(
        *operands, upstream, upstream.shape[1], "BNSD", pse=bias, scale_value=scale, sync=True, **saved
    )[:3]


def causal_options(device: torch.device, from_bottom_right: bool) -> dict[str, Any]:
    """CANN takes this one triangle for sequences of any length."""
    positions = torch.arange(2048, dtype=torch.int32, device=device)
    return {"atten_mask": positions > positions[:, None], "sparse_mode": 3 if from_bottom_right else 2}


def with_usable_scale(k: Tensor, scale: float) -> tuple[Tensor, float]:
    """The bias is added before the scale, which must leave enough of float16's lowest number to hide a key."""
    return (k, scale) if scale >= _LEAST_SCALE else (k * (scale / _LEAST_SCALE), _LEAST_SCALE)


def hiding_bias(dtype: torch.dtype) -> float:
    """Finite, because a tile of -inf has no maximum to subtract."""
    return max(torch.finfo(dtype).min, -(2.0**100))


def as_bias(additive: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Also returns each row's maximum. It is subtracted, so that the entries that matter are rounded least."""
    additive = additive.float()
    top = additive.amax(-1, keepdim=True)
    return ((additive - top) / scale).clamp(min=hiding_bias(dtype)).nan_to_num(0).to(dtype), top

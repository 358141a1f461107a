"""Dense attention with masks. The dispatcher picks each device's route; they are composed, so autograd sees through."""

import torch
from torch import Tensor

from . import cpu  # noqa: F401  (it registers its route)
from .checks import check_elements, check_scores, checked_mask
from .non_finite import causal_spans, without_hidden_keys, without_leaks
from .packed import packed_attention
from .sdpa import attend_to_nothing, trains, with_positive_scale

__all__ = ["check_elements", "check_scores", "dense_attention", "packed_attention"]


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, mask: Tensor | None = None, causal_offset: int | None = None
) -> Tensor:
    """All tensors are BNSD. With `causal_offset`, query `i` sees the keys up to `i + causal_offset`."""
    check_elements({"q": q, "k": k})
    check_scores([*q.shape[:3], k.shape[2]])
    if mask is not None:
        mask = checked_mask(mask, q, k.shape[2])
    if q.numel() == 0 or k.shape[2] == 0:
        return attend_to_nothing(q, k, v)
    q, scale = with_positive_scale(q, scale)

    bias = mask
    if mask is not None and mask.is_floating_point() and (causal_offset is not None or mask.shape[2] != 1):
        bias = mask.nan_to_num(0, 0, -torch.inf) if trains(q, k, v) else mask  # without_leaks puts the NaN back

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.ops.mindiesd_internal.attend_densely(q, k, v, bias, causal_offset, scale)

    if causal_offset is not None:
        return without_leaks(attend, q, k, v, mask, causal_spans(q, k, causal_offset))
    if mask is None:
        return attend(q, k, v)
    if mask.shape[2] == 1:
        return attend(*without_hidden_keys(q, k, v, mask))
    return without_leaks(attend, q, k, v, mask, None)

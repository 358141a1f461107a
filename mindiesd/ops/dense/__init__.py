"""Dense attention with masks. The dispatcher picks each device's route; they are composed, so autograd sees through."""

import torch
from torch import Tensor

from ..._arguments import as_tensor
from ...utils import ParametersInvalid
from . import cpu, npu  # noqa: F401  (they register their routes)


def _checked_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    scores_shape = (*q.shape[:3], keys)
    sizes = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != full for size, full in sizes) or mask.device != q.device:
        raise ParametersInvalid(
            f"attn_mask must broadcast to {list(scores_shape)} on {q.device}, got {list(mask.shape)} on {mask.device}"
        )
    mask = mask[(None,) * (4 - mask.dim())]
    if not mask.requires_grad:
        # An expanded padding mask would be written out in full by the conversions that follow.
        mask = mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride())]
    return mask if mask.is_floating_point() or mask.dtype == torch.bool else mask != 0


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, mask: Tensor | None = None, causal_offset: int | None = None
) -> Tensor:
    """All tensors are BNSD. With `causal_offset`, query `i` sees the keys up to `i + causal_offset`."""
    if mask is not None:
        mask = _checked_mask(as_tensor(mask, "attn_mask"), q, k.shape[2])
    if q.numel() == 0 or k.shape[2] == 0:
        return q * 0 + (k[:, :, :0].sum() + v[:, :, :0].sum())  # so that all three have a gradient
    if scale <= 0:  # fused kernels scale masked scores too
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    return torch.ops.mindiesd_internal.attend_densely(q, k, v, mask, causal_offset, scale)

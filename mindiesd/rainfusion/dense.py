"""Dense attention, for `sparse_type=None`."""

import torch
from torch import Tensor

from ..ops._arguments import as_tensor
from ..utils import ParametersInvalid


def _as_sdpa_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    scores_shape = (*q.shape[:3], keys)
    sizes = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if mask.dim() > 4 or any(size not in (1, full) for size, full in sizes) or mask.device != q.device:
        raise ParametersInvalid(
            f"attn_mask must broadcast to {list(scores_shape)} on {q.device}, got {list(mask.shape)} on {mask.device}"
        )
    mask = mask.reshape((1,) * (4 - mask.dim()) + tuple(mask.shape))
    return mask.to(q.dtype) if mask.is_floating_point() else mask != 0


def dense_attention(q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None, scale: float, is_causal: bool) -> Tensor:
    """All tensors are BNSD."""
    if mask is not None:
        mask = _as_sdpa_mask(as_tensor(mask, "attn_mask"), q, k.shape[2])
        if is_causal:
            visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
            mask = torch.where(visible, mask, -torch.inf) if mask.is_floating_point() else mask & visible
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=bool(is_causal) and mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )

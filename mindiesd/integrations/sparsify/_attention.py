"""One call of attention as a model made it, and what keeps such a call dense."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import sdpa
from ...sparse.attend import MAX_HEAD_SIZE
from ._diffusers import call_backend

SDPA, OURS = "scaled_dot_product_attention", "attention_forward"
CROSS, MASKED = "cross-attention", "a mask that is not key padding"


class Attention(NamedTuple):
    """SDPA's arguments, under its names."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def densely(self, route: str) -> Tensor:
        """As the model would have done it: by `SDPA`, `OURS`, or the back end of diffusers that `route` names."""
        if route == OURS:
            return torch.ops.mindiesd_internal.attend_densely(*self[:4], None, self.scale)
        if route != SDPA:
            return call_backend(route, *self)
        return sdpa(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)

    def obstacle(self) -> str | None:
        """Reads no values, so torch.compile can trace it."""
        q, k, v, mask = self[:4]
        if self.is_causal:
            return "causal attention"
        if self.dropout_p:
            return "dropout"
        if any(_is_exotic(x) for x in (q, k, v)):
            return "tensors that are not plain [batch, heads, tokens, head_size]"
        if q.shape[-2] != k.shape[-2]:
            return CROSS
        grouped = q.dim() == 4 and self.enable_gqa and k.dim() == 4 and q.shape[1] % k.shape[1] == 0
        if k.shape != v.shape or q.shape != ((k.shape[0], q.shape[1], *k.shape[2:]) if grouped else k.shape):
            return "queries, keys and values of different shapes"
        if q.shape[-1] > MAX_HEAD_SIZE:
            return "too large a head size"
        if q.dtype not in (torch.float32, torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
            return "a dtype other than float32, float16 or bfloat16"
        return None if mask is None or _may_be_padding(mask, q) else MASKED

    def with_heads(self) -> "Attention":
        """SDPA also takes tensors that have no axis for the heads."""
        q, k, v, mask = self[:4]
        mask = None if mask is None else mask[(None,) * (q.dim() - mask.dim())]
        if q.dim() == 3:
            q, k, v, mask = q[:, None], k[:, None], v[:, None], None if mask is None else mask[:, None]
        return self._replace(query=q, key=k, value=v, attn_mask=mask)


def _is_exotic(x: Any) -> bool:
    return x.is_nested or x.is_meta or x.dim() not in (3, 4) or hasattr(type(x), "full_tensor")


def _may_be_padding(mask: Tensor, q: Tensor) -> bool:
    if hasattr(mask, "variant"):  # PyTorch's CausalBias, a tensor whose values mean nothing
        return False
    if mask.requires_grad or not 2 <= mask.dim() <= q.dim() or mask.shape[-1] != q.shape[-2]:
        return False
    if mask.dtype != torch.bool and not mask.is_floating_point():
        return False
    return all(mask.shape[-axis] == 1 or mask.shape[-axis] == q.shape[-axis] for axis in range(2, mask.dim() + 1))

"""One call of attention, in the form that every host gives it, and what keeps such a call dense."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...sparse.attend import MAX_HEAD_SIZE

CROSS, MASKED = "cross-attention", "a mask that is not key padding"
EXOTIC = "tensors that are not plain [batch, heads, tokens, head_size]"
Offsets = Tensor | Sequence[int]


class AttentionCall(NamedTuple):
    """The tensors are BNSD views. The mask means what SDPA's does, and has four axes."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    scale: float | None = None
    segments: tuple[Offsets, Offsets] | None = None  # where the queries and keys of packed samples end
    unsupported: str | None = None  # an option that sparse attention lacks

    def obstacle(self) -> str | None:
        """Returns why the call can never be sparse. It reads no values, so torch.compile can trace it."""
        q, k, v, mask = self[:4]
        if self.unsupported is not None:
            return self.unsupported
        if any(is_exotic(x) or x.dim() != 4 for x in (q, k, v)):
            return EXOTIC
        if k.shape != v.shape or q.shape[::3] != k.shape[::3] or not k.shape[1] or q.shape[1] % k.shape[1]:
            return "queries, keys and values of different shapes"
        if q.shape[3] > MAX_HEAD_SIZE:
            return "too large a head size"
        if q.dtype not in (torch.float32, torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
            return "a dtype other than float32, float16 or bfloat16"
        return None if mask is None or (self.segments is None and _may_be_padding(mask, q, k)) else MASKED


def is_exotic(x: Any) -> bool:
    return x.is_nested or x.is_meta or hasattr(type(x), "full_tensor")


def _may_be_padding(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    if mask.requires_grad or mask.dim() != 4 or mask.shape[3] != k.shape[2]:
        return False
    if mask.dtype != torch.bool and not mask.is_floating_point():
        return False
    return all(mask.shape[axis] == 1 or mask.shape[axis] == q.shape[axis] for axis in range(3))

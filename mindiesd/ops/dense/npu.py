"""Dense attention on the NPU, where torch_npu runs SDPA on CANN's flash attention."""

import functools

import torch
from torch import Tensor

from .sdpa import register_route, through_sdpa


def _attend_with_lse(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """SDPA does not hand back the log-sum-exp."""
    out = through_sdpa(q, k, v, None, None, scale).contiguous()
    return out, q.new_full(q.shape[:3], torch.nan, dtype=torch.float32)


register_route("attend_densely", "PrivateUse1", functools.partial(through_sdpa, broadcasts_masks=False))
register_route("attend_densely_with_lse", "PrivateUse1", _attend_with_lse)

"""Dense attention on CUDA: the Hopper kernel where it was measured to be faster, and otherwise SDPA."""

import torch
from torch import Tensor

from .._attention.dense.sdpa import like_sdpa_on_our_kernel, register_route, through_sdpa, trains
from .attention import HOPPER, why_not


def _hopper_beats_sdpa(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """SDPA keeps short sequences, and training, where its backward is faster."""
    if q.dtype == torch.float32 or q.shape[3] != 128 or trains(q, k, v) or why_not(HOPPER, q.device):
        return False
    return bool(q.shape[2] >= 8192 and k.shape[2] >= 8192)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal_offset: int | None, scale: float) -> Tensor:
    if mask is None and causal_offset is None and _hopper_beats_sdpa(q, k, v):
        return like_sdpa_on_our_kernel(q, k, v, scale)
    return through_sdpa(q, k, v, mask, causal_offset, scale)


register_route("attend_densely", "CUDA", _attend)

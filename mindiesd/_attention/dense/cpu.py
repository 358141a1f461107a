"""Dense attention on the CPU: our kernel where it was measured to be faster, and otherwise SDPA."""

import torch
from torch import Tensor

from .non_finite import has_non_finite, visible
from .sdpa import filled, like_sdpa_on_our_kernel, register_route, through_sdpa, trains, with_equal_heads

# With fewer queries, packing the keys costs more than the faster products save.
_LEAST_QUERIES, _MOST_CHANNELS = 64, 256


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal_offset: int | None, scale: float) -> Tensor:
    is_plain = mask is None and causal_offset is None and not trains(q, k, v)  # SDPA has the faster backward pass
    if is_plain and q.shape[2] >= _LEAST_QUERIES and q.shape[3] <= _MOST_CHANNELS:
        return like_sdpa_on_our_kernel(q, k, v, scale)
    # In older releases of torch, the fused kernel takes no grouped heads.
    k, v = with_equal_heads(q, k), with_equal_heads(q, v)
    out = through_sdpa(q, k, v, mask, causal_offset, scale, mask_dtype=torch.float32)
    if causal_offset is not None or (mask is not None and mask.shape[2] != 1):
        return out  # its operands were made finite
    # SDPA takes a short row of NaN scores for one that sees nothing.
    spoiled = has_non_finite(q) | has_non_finite(k, (2, 3))
    return filled(out, spoiled if mask is None else spoiled & visible(mask).any(3, keepdim=True), torch.nan)


register_route("attend_densely", "CPU", _attend)

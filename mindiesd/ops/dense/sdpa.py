"""The route through PyTorch's SDPA, which serves any device, and the pieces that the others build on.

A route takes BNSD tensors that are not empty, a boolean or additive mask of rank 4, and a positive scale.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..attend import attend
from ..tables import BlockTables

_QUERIES_PER_CHUNK = 1024
_library = torch.library.Library("mindiesd_internal", "IMPL")


def register_route(operator: str, dispatch_key: str, route: Callable[..., Any]) -> None:
    for key in (dispatch_key, f"Autograd{dispatch_key}"):
        _library.impl(operator, route, key)


def trains(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def on_our_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return attend(q, k, v, BlockTables(), block=128, scale=scale, wants_lse=True)


def with_equal_heads(q: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, mask_dtype: torch.dtype) -> Tensor:
    mask = (mask.to(mask_dtype) if mask.is_floating_point() else mask).expand(-1, -1, -1, k.shape[2]).contiguous()
    out = scaled_dot_product_attention(q, k, v, mask, scale=scale)
    # Kernels disagree about a row that sees nothing.
    sees_nothing = (
        mask.amax(-1, keepdim=True) == -torch.inf if mask.is_floating_point() else ~mask.any(-1, keepdim=True)
    )
    return out.masked_fill(sees_nothing, 0)


def through_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal_offset: int | None,
    scale: float,
    *,
    mask_dtype: torch.dtype | None = None,
    broadcasts_masks: bool = True,
) -> Tensor:
    """`mask_dtype` is what the device's kernel takes for an additive mask, if not the query's dtype."""
    queries, keys = q.shape[2], k.shape[2]
    if mask is None and not causal_offset:
        causal, grouped = causal_offset is not None, bool(q.shape[1] != k.shape[1])
        return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)
    # Fused kernels take a mask or grouped heads but not both, and SDPA would build all the scores.
    k, v = with_equal_heads(q, k), with_equal_heads(q, v)
    if mask is not None and causal_offset is None and broadcasts_masks:
        return _masked(q, k, v, mask, scale, mask_dtype or q.dtype)

    # Here each query needs a mask row of its own, so build a few at a time.
    chunks = []
    for start in range(0, queries, _QUERIES_PER_CHUNK):
        part = q[:, :, start : start + _QUERIES_PER_CHUNK]
        visible = torch.ones(1, 1, part.shape[2], keys, dtype=torch.bool, device=q.device)
        rows = visible if causal_offset is None else visible.tril(start + causal_offset)
        if mask is not None:
            given = mask if mask.shape[2] == 1 else mask[:, :, start : start + _QUERIES_PER_CHUNK]
            rows = torch.where(rows, given, -torch.inf) if given.is_floating_point() else rows & given
        chunks.append(_masked(part, k, v, rows, scale, mask_dtype or q.dtype))
    return torch.cat(chunks, 2)


_library.impl("attend_densely", through_sdpa, "CompositeImplicitAutograd")
_library.impl("attend_densely_with_lse", on_our_kernel, "CompositeImplicitAutograd")

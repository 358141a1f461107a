"""The route through PyTorch's SDPA, which serves any device, and the pieces that the others build on.

A route takes BNSD tensors that are not empty, a boolean or additive mask of rank 4, and a positive scale.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn.functional import scaled_dot_product_attention

from ..attend import attend
from ..tables import BlockTables

# (q, k, v, mask, scale). The mask has a column for every key. What it gives a row that sees nothing is not used.
MaskedKernel = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

_QUERIES_PER_CHUNK = 1024
_library = torch.library.Library("mindiesd_internal", "IMPL")


def register_route(operator: str, dispatch_key: str, route: Callable[..., Any]) -> None:
    for key in (dispatch_key, f"Autograd{dispatch_key}"):
        _library.impl(operator, route, key)


def trains(*tensors: Tensor) -> bool:
    """Whether a derivative is being taken, in either mode."""
    return any((x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None for x in tensors)


def on_our_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return attend(q, k, v, BlockTables(), block=128, scale=scale, wants_lse=True)


def like_sdpa_on_our_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Callers view the result, which SDPA lays out like the query."""
    axis = token_axis(q)
    return on_our_kernel(q, k, v, scale)[0].transpose(axis, 2).contiguous().transpose(axis, 2)


def attend_to_nothing(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.new_zeros(q.shape) + (q[:0].sum() + k[:0].sum() + v[:0].sum())  # so that all three have a gradient


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """Fused kernels scale masked scores too."""
    return (q, scale) if scale > 0 else (q.neg(), -scale) if scale < 0 else (q - q, 1.0)


def with_equal_heads(q: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def token_axis(x: Tensor) -> int:
    """Where a BNSD view has its tokens in memory: 1 if it is a view of BSND, and otherwise 2."""
    return 1 if x.stride(1) < x.stride(2) else 2


def filled(x: Tensor, where: Tensor, value: Tensor | float) -> Tensor:
    """`masked_fill` that keeps the layout, which the NPU would change with a pass of its own."""
    axis = token_axis(x)
    value = value.transpose(axis, 2) if isinstance(value, Tensor) else value
    return torch.where(where.transpose(axis, 2), value, x.transpose(axis, 2)).transpose(axis, 2)


def _as_sdpa_reads_it(x: Tensor) -> Tensor:
    """SDPA lays its result out like the query, and then assumes rows of channels. CUDA also wants them aligned."""
    size, alignment = x.shape[3], 8 if x.is_cuda and x.shape[3] % 8 == 0 else 1
    steps = [stride for stride, length in zip(x.stride()[:3], x.shape, strict=False) if length != 1]
    is_aligned = alignment == 1 or all(step % alignment == 0 for step in (*steps, x.storage_offset()))
    if x.stride(3) == 1 and all(step >= size for step in steps) and is_aligned:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def with_mask(kernel: MaskedKernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Kernels disagree about a row that sees nothing, and about one whose bias is NaN throughout."""
    out = kernel(q, k, v, mask.expand(-1, -1, -1, k.shape[2]), scale)
    if not mask.is_floating_point():
        return filled(out, ~mask.any(3, keepdim=True), 0)
    top = mask.detach().amax(3, keepdim=True)
    return filled(out, ~top.isfinite(), torch.where(top == -torch.inf, 0, torch.nan).to(out.dtype))


def in_chunks(
    kernel: MaskedKernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal_offset: int | None, scale: float
) -> Tensor:
    """Gives each query a mask row of its own, a few queries at a time."""
    queries, count, chunks = q.shape[2], 1, []
    while queries > count * _QUERIES_PER_CHUNK:  # powers of two, so that few compiled graphs serve all lengths
        count *= 2
    for index in range(count):
        start, stop = index * queries // count, (index + 1) * queries // count
        rows = mask if mask is None or mask.shape[2] == 1 else mask[:, :, start:stop]
        if causal_offset is not None:
            last_keys = torch.arange(start + causal_offset, stop + causal_offset, device=q.device)
            visible = (torch.arange(k.shape[2], device=q.device) <= last_keys[:, None])[None, None]
            if rows is None:
                rows = visible
            else:
                rows = torch.where(visible, rows, -torch.inf) if rows.is_floating_point() else rows & visible
        assert rows is not None
        chunks.append(with_mask(kernel, q[:, :, start:stop], k, v, rows.expand(-1, -1, stop - start, -1), scale))
    axis = token_axis(chunks[0])
    return torch.cat([x.transpose(axis, 2) for x in chunks], axis).transpose(axis, 2) if count > 1 else chunks[0]


def _masked_sdpa(mask_dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    if mask.is_floating_point() and torch.finfo(mask.dtype).max > torch.finfo(mask_dtype).max:
        # A huge finite bias must stay finite, or its row would seem to see nothing.
        mask = torch.where(mask.isinf(), mask, mask.clamp(torch.finfo(mask_dtype).min, torch.finfo(mask_dtype).max))
    mask = mask.to(mask_dtype) if mask.is_floating_point() else mask
    return scaled_dot_product_attention(q, k, v, mask.contiguous(), scale=scale)


def through_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal_offset: int | None,
    scale: float,
    *,
    mask_dtype: torch.dtype | None = None,
) -> Tensor:
    """`mask_dtype` is what the device's kernel takes for an additive mask, if not the query's dtype."""
    q, k, v = (_as_sdpa_reads_it(x) for x in (q, k, v))
    if mask is None and not causal_offset:
        if q.dtype == torch.float32:  # CUDA has no fused kernel for grouped heads in it, and would build all the scores
            k, v = with_equal_heads(q, k), with_equal_heads(q, v)
        causal, grouped = causal_offset is not None, bool(q.shape[1] != k.shape[1])
        return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)
    # Fused kernels take a mask or grouped heads but not both, and SDPA would build all the scores.
    k, v, kernel = (
        with_equal_heads(q, k),
        with_equal_heads(q, v),
        functools.partial(_masked_sdpa, mask_dtype or q.dtype),
    )
    if mask is not None and causal_offset is None:
        return with_mask(kernel, q, k, v, mask, scale)
    return in_chunks(kernel, q, k, v, mask, causal_offset, scale)


_library.impl("attend_densely", through_sdpa, "CompositeImplicitAutograd")
_library.impl("attend_densely_with_lse", on_our_kernel, "CompositeImplicitAutograd")

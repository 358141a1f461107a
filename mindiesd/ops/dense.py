"""Dense attention with masks, on PyTorch's SDPA, or on the Hopper kernel where that is faster."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._arguments import as_tensor
from ..utils import ParametersInvalid
from .attention import block_sparse_attention

_QUERIES_PER_CHUNK = 1024


def _as_sdpa_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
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
    if mask.is_floating_point():
        # Only the CPU's kernel takes a float32 mask beside half-precision inputs.
        mask = mask.to(torch.float32 if q.is_cpu else q.dtype)
    elif mask.dtype != torch.bool:
        mask = mask != 0
    return mask.expand(-1, -1, -1, keys).contiguous()


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    out = scaled_dot_product_attention(q, k, v, mask, scale=scale)
    if q.is_cpu:
        return out
    # Accelerators' kernels disagree about a row that sees nothing.
    sees_nothing = (
        mask.amax(-1, keepdim=True) == -torch.inf if mask.is_floating_point() else ~mask.any(-1, keepdim=True)
    )
    return out.masked_fill(sees_nothing, 0)


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, mask: Tensor | None = None, causal_offset: int | None = None
) -> Tensor:
    """All tensors are BNSD. With `causal_offset`, query `i` sees the keys up to `i + causal_offset`."""
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        mask = _as_sdpa_mask(as_tensor(mask, "attn_mask"), q, keys)
    if q.numel() == 0 or keys == 0:
        return q * 0
    if scale <= 0:  # SDPA's fused kernels scale masked scores too
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    unmasked = mask is None and not causal_offset
    # SDPA would build all the scores: accelerators' fused kernels take a mask or grouped heads but not both, and the
    # CPU's in older releases of torch no grouped heads at all.
    if q.shape[1] != k.shape[1] and (q.is_cpu or not unmasked):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if unmasked:
        from .._cuda.attention import hopper_beats_sdpa

        if causal_offset is None and hopper_beats_sdpa(q, k, v):
            return block_sparse_attention(q, k, v, scale_value=scale)[0]
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, is_causal=causal_offset == 0, scale=scale, enable_gqa=grouped)
    on_npu = q.device.type == "npu"
    if mask is not None and causal_offset is None and not on_npu:
        return _masked(q, k, v, mask, scale)

    # Here each query needs a mask row of its own, so build a few at a time.
    chunks = []
    for start in range(0, queries, _QUERIES_PER_CHUNK):
        part = q[:, :, start : start + _QUERIES_PER_CHUNK]
        visible = torch.ones(1, 1, part.shape[2], keys, dtype=torch.bool, device=q.device)
        rows = visible if causal_offset is None else visible.tril(start + causal_offset)
        if mask is not None:
            given = mask if mask.shape[2] == 1 else mask[:, :, start : start + _QUERIES_PER_CHUNK]
            rows = torch.where(rows, given, -torch.inf) if given.is_floating_point() else rows & given
        chunks.append(_masked(part, k, v, rows, scale))
    return torch.cat(chunks, 2)

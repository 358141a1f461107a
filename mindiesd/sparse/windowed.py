"""The middle of `sparse_attention`: puts the tokens in window order, selects blocks and attends."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.attention import block_sparse_attention, rain_fusion_attention
from . import compensation, steps  # noqa: F401  (they register the operators)
from .geometry import Geometry

# The exponent of a block's spread in its rank. Of 0 to 3, this gave the least error on an image encoder.
_SPREAD_POWER = 2

_ops = torch.ops.mindiesd_internal


class Settings(NamedTuple):
    token_axis: int
    queries: Geometry
    keys: Geometry
    scale: float
    inner_precise: int


def blocks_to_keep(blocks: int, sparsity: float) -> int:
    # The margin stops rounding from adding a block: 10 * (1 - 0.7) is just over 3.
    return max(1, math.ceil(blocks * (1 - sparsity) - 1e-9))


def attend_in_window_order(
    q: Tensor, k: Tensor, v: Tensor, settings: Settings, sparsity: float, compensate: bool
) -> Tensor:
    """The permuted copies are freed on return, before the result is put back in order."""
    token_axis, scale, numbers = (
        settings.token_axis,
        settings.scale,
        (settings.queries.encode(), settings.keys.encode()),
    )
    q, q_means = _ops.permute_and_pool(q, token_axis, numbers[0])
    k, k_means = _ops.permute_and_pool(k, token_axis, numbers[1])
    v = _ops.permute_tokens(v, token_axis, numbers[1], False)
    keep = blocks_to_keep(settings.keys.blocks, sparsity)
    if not compensate or keep == settings.keys.blocks:
        return _attend(q, k, v, settings, *_ops.select_blocks(q_means, k_means, *numbers, scale, keep))[0]

    block = settings.keys.block
    *means, spread = _ops.pool_groups(k.transpose(token_axis, 2), v.transpose(token_axis, 2), block)
    # A block whose keys are close to their means loses little by being dropped. That goes in as one more channel.
    q_means = torch.nn.functional.pad(q_means * scale, (0, 1), value=_SPREAD_POWER)
    k_means = torch.cat([k_means, spread.clamp(1e-30, 1e30).log()[..., None]], 3)
    indices, counts = _ops.select_blocks(q_means, k_means, *numbers, 1.0, keep)
    kept = mask_of(indices, q.shape[0])
    # Only the operator that takes a mask has a log-sum-exp on the NPU.
    sparse, lse = _attend(q, k, v, settings, *((kept, None) if q.device.type == "npu" else (indices, counts)))
    q, sparse, lse = (x.transpose(token_axis, 2) for x in (q, sparse, lse))
    merged = _ops.attend_to_means(q, *means, kept, sparse, lse, settings.keys.tokens, block, compensation.GROUP, scale)
    return merged.transpose(token_axis, 2)


def mask_of(indices: Tensor, batch: int) -> Tensor:
    """`[batch, heads, q_blocks, k_blocks]`. The -1 that fills the rows goes to a spare column."""
    mask = indices.new_zeros((*indices.shape[:2], indices.shape[2] + 1), dtype=torch.int8).scatter(2, indices + 1, 1)
    return mask[..., 1:].unflatten(0, (batch, -1)).transpose(1, 2)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, settings: Settings, selection: Tensor, counts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """From tables or, without `counts`, from a mask. The result and its log-sum-exp are laid out as `q`."""
    packed, batch, shape = settings.token_axis == 1, q.shape[0], q.shape
    if packed:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    layout, blocks = "TND" if packed else "BNSD", (settings.queries.block, settings.keys.block)
    # Lengths make torch.compile specialise, so pass them only when they say something.
    q_lens, k_lens = ([x.tokens] * batch if packed and batch > 1 else None for x in (settings.queries, settings.keys))
    scale, precise = settings.scale, settings.inner_precise
    if counts is None:
        out, lse = block_sparse_attention(
            q, k, v, selection, blocks, layout, layout, 1, scale, precise, q_lens, k_lens, 1
        )
    else:
        out, lse = rain_fusion_attention(
            q, k, v, scale, None, layout, selection, counts, blocks, q_lens, k_lens, precise, return_lse=True
        )
    return out.view(shape), lse.view(shape[:3])

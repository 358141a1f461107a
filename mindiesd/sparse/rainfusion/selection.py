"""RainFusion's selection: for each query block, the key blocks whose means score highest."""

from typing import Any

import torch
from torch import Tensor

from ..._attention.tables import BlockTables, count_blocks, pieces
from ..._registry import register_step

_PAIRS_PER_PIECE, _MOST_PIECES = 2**16, 16


def best_blocks(
    q_means: Tensor, k_means: Tensor, q_protected: Tensor, k_protected: Tensor, *, scale: float, keep: int
) -> BlockTables:
    """Each row's `keep` best blocks, and the protected ones. The means are float32 `[batch, heads, blocks, size]`."""
    return BlockTables(
        *torch.ops.mindiesd_internal.best_blocks(q_means, k_means, q_protected, k_protected, scale, keep)
    )


def block_scores(q_means: Tensor, k_means: Tensor, scale: float) -> Tensor:
    """`[batch, heads, q_blocks, k_blocks]`. The softmax that would follow changes no ranking."""
    batch, heads, q_blocks, size = q_means.shape
    grouped = (q_means * scale).reshape(batch, k_means.shape[1], -1, size)
    return (grouped @ k_means.mT).view(batch, heads, q_blocks, k_means.shape[2])


def _as_mask(
    q_means: Tensor, k_means: Tensor, q_protected: Tensor, k_protected: Tensor, scale: float, keep: int
) -> list[Tensor]:
    # The NPU scatters into int8 on its vector cores, but not into bool.
    kept = q_means.new_zeros((*q_means.shape[:3], k_means.shape[2]), dtype=torch.int8)
    for rows in pieces(kept.shape[2], min(_MOST_PIECES, count_blocks(kept.numel(), _PAIRS_PER_PIECE))):
        best = block_scores(q_means[:, :, rows], k_means, scale).topk(keep, sorted=False).indices
        kept[:, :, rows].scatter_(3, best, 1)
    return [kept.view(torch.bool).logical_or_(k_protected).logical_or_(q_protected[:, None])]


def empty_lists(q_means: Tensor, k_means: Tensor) -> list[Tensor]:
    rows = (q_means.shape[0] * q_means.shape[2], q_means.shape[1])
    return [q_means.new_empty(shape, dtype=torch.int32) for shape in ((*rows, k_means.shape[2]), rows)]


def _fake(q_means: Tensor, k_means: Tensor, *_: Any) -> list[Tensor]:
    """CUDA's kernel writes the lists that its attention kernels read. Other devices get a mask."""
    if q_means.is_cuda:
        return empty_lists(q_means, k_means)
    return [q_means.new_empty((*q_means.shape[:3], k_means.shape[2]), dtype=torch.bool)]


register_step("best_blocks", _as_mask, _fake)

"""Chooses the query rows from which an error is estimated. Tensors are BNSD, in the method's order.

A few rows often carry most of the error. So a row is drawn with a chance that follows its likely harm, and is weighted
by the inverse of that chance, which leaves a sum over the rows unbiased.
"""

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..._attention.means import GROUP
from ..._attention.tables import count_blocks, pieces

SCORES_PER_STEP = {True: 2**20, False: 2**25}  # by whether the CPU's cache should hold them
_MOST_KEYS_IN_GROUPS = 2**14  # beyond which whole blocks are compared, to bound the cost
_EVEN_SHARE = 0.15  # of the draws, for the harm that we fail to foresee


def in_blocks(x: Tensor, block: int) -> Tensor:
    """Gives float32 `[batch, heads, blocks, block, head_size]`. A short last block repeats its last token."""
    tokens, block = x.shape[2], min(block, x.shape[2])
    places = torch.arange(count_blocks(tokens, block) * block, dtype=torch.int32, device=x.device)
    return x.index_select(2, places.clamp(max=tokens - 1)).float().unflatten(2, (-1, block))


def _likely_harm(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, block: int, scale: float) -> Tensor:
    """Returns `[batch, heads, queries, guesses]`, with two guesses for each of the masks in the last axis of `kept`.

    They are the weight that a row gives the dropped groups of keys, and the same times the variance of its scores
    within a group. Clustered attention selects by the second, but knows it only for the mean of a group of queries.
    """
    keys, values = in_blocks(k, block), in_blocks(v, block)
    group = GROUP if keys.shape[3] % GROUP == 0 and k.shape[2] <= _MOST_KEYS_IN_GROUPS else keys.shape[3]
    keys, values = (x.flatten(2, 3).unflatten(2, (-1, group)) for x in (keys, values))
    means = keys.mean(3)
    offsets, squares = keys - means[:, :, :, None], (values - values.mean(3, keepdim=True)).square().mean(4)
    # No variance tells which row seeks one odd key, so each group's oddest is scored exactly.
    oddest = (offsets.square().sum(4) * squares).argmax(3)[..., None, None].expand(-1, -1, -1, -1, k.shape[3])
    odd_keys, spread = keys.gather(3, oddest)[:, :, :, 0], squares.mean(3).sqrt()[:, :, None]
    variances, covariance = offsets.square().mean(3), offsets.flatten(2, 3).mT @ offsets.flatten(2, 3) / k.shape[2]
    found, scores = [], q.shape[:3].numel() * means.shape[2]
    for own in pieces(kept.shape[2], count_blocks(scores, SCORES_PER_STEP[q.is_cpu])):
        rows = in_blocks(q[:, :, own.start * block : own.stop * block], block) * scale
        by_key_head, shape = rows.reshape(*k.shape[:2], -1, q.shape[3]), (*rows.shape[:4], -1)
        # Each group's own variances miss a direction that is no channel, and the covariance of all misses a rare key.
        pooled = vecdot(by_key_head @ covariance, by_key_head)[..., None]
        variance = torch.maximum(by_key_head.square() @ variances.mT, pooled)
        peaks = torch.add(by_key_head @ means.mT, variance.sqrt(), alpha=2)
        weights = torch.maximum(peaks, by_key_head @ odd_keys.mT).softmax(3) * spread
        dropped = (~kept[:, :, own]).float().repeat_interleave(means.shape[2] // kept.shape[3], 3)
        found.append(torch.cat([x.view(shape) @ dropped for x in (weights, weights * variance)], 4))
    return torch.cat([x.flatten(2, 3) for x in found], 2)[:, :, : q.shape[2]]


def sample_rows(
    q: Tensor, k: Tensor, v: Tensor, kept: Tensor, block: int, scale: float, count: int
) -> tuple[Tensor, Tensor]:
    """Returns `count` rows of each head, and their weights. It leaves the user's random numbers alone.

    `kept` is `[batch, heads, q_blocks, k_blocks, masks]`, and the rows serve all of those masks.
    """
    tokens = q.shape[2]
    if tokens <= count:
        rows = torch.arange(tokens, device=q.device).expand(q.shape[:3])
        return rows, torch.ones_like(rows, dtype=torch.float32)
    harm = _likely_harm(q, k, v, kept, block, scale)
    harm = (harm / harm.sum(2, keepdim=True)).nan_to_num(0, 0, 0)
    # Errors add in squares, but the harm is only a guess, so it counts both ways.
    squares = harm[..., kept.shape[4] :].square()
    chances = harm.sum(3) + (squares / squares.sum(2, keepdim=True)).nan_to_num(0, 0, 0).sum(3)
    chances = (chances / chances.sum(2, keepdim=True)).nan_to_num(0) * (1 - _EVEN_SHARE) + _EVEN_SHARE / tokens
    chances = chances / chances.sum(2, keepdim=True)
    # One draw from each equal stretch of the chances, at an offset that follows no grid.
    index = torch.arange(count, dtype=torch.float32, device=q.device)
    draws = ((index + (0.5 + index * 0.618034) % 1) / count).expand(*q.shape[:2], -1).contiguous()
    rows = torch.searchsorted(chances.cumsum(2), draws).clamp(max=tokens - 1)
    return rows, 1 / (count * chances.gather(2, rows))

"""Estimates the error of sparse attention from a few query rows. Tensors are BNSD, and nothing waits for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._attention.attend_8bit import attend_8bit
from ..._attention.dense import dense_attention
from ..._attention.means import GROUP, Means
from ..._attention.tables import Blocking, BlockTables, count_blocks, pieces
from ..._torch import without_autocast
from ...sparse import Method, Order, Problem
from ...sparse.attend import SparseResult
from .sampling import SCORES_PER_STEP, in_blocks, sample_rows

_MEASURED_ROWS, _CALIBRATED_ROWS = 256, 512  # of each head
_ANY_KERNEL = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _take(x: Tensor, rows: Tensor) -> Tensor:
    """Each head has its own `rows`, which are `[batch, heads, rows]`."""
    return x.gather(2, rows[..., None].expand(-1, -1, -1, x.shape[3]))


def _exact(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(_ANY_KERNEL):  # the user may have allowed only kernels that take no float32
        return dense_attention(q.float(), k.float(), v.float(), scale=scale)


def _total(x: Tensor, weights: Tensor) -> Tensor:
    """Estimates the squared norm of the whole from its rows, for each entry of any axis between rows and channels."""
    return (x.float().square().sum(-1).movedim((0, 1, 2), (-3, -2, -1)) * weights).sum((-3, -2, -1))


def _rounding_error(q: Tensor, k: Tensor, v: Tensor, exact: Tensor, problem: Problem) -> Tensor:
    if problem.precision == "bf16":
        return torch.zeros_like(exact)
    block, blocks = problem.keys.block, (count_blocks(q.shape[2], problem.keys.block), problem.keys.blocks)
    every = BlockTables(q.new_ones((*q.shape[:2], *blocks), dtype=torch.bool))
    options = {"precision": problem.precision, "rotate": problem.precision == "fp8"}
    return attend_8bit(q, k, v, every, block=block, scale=problem.scale, **options) - exact  # type: ignore[arg-type]


@torch.no_grad()
def measure(result: SparseResult, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    """Returns the squared norms of the error and of the exact result."""
    (out, tables, order), block = result, problem.keys.block
    with without_autocast():
        q, k, v = order.queries.apply(q), order.keys.apply(k), order.keys.apply(v)
        kept = tables.mask(Blocking(q, k, (block, block)))[..., None]
        rows, weights = sample_rows(q, k, v, kept, block, problem.scale, _MEASURED_ROWS)
        exact = _exact(_take(q, rows), k, v, problem.scale)
    sparse = _take(out, order.queries.source.expand(q.shape[:3]).gather(2, rows).long())
    # A few rows may carry the norm without any error, so only its difference from the sparse result's is estimated.
    unseen = torch.linalg.vector_norm(out, dim=3, dtype=torch.float32).square().sum() - _total(sparse, weights)
    norm = _total(exact, weights)
    return torch.stack([_total(sparse - exact, weights), torch.where(norm + unseen > 0, norm + unseen, norm)])


def _attend_rows(
    q: Tensor, kept: Tensor, k: Tensor, v: Tensor, means: Means | None, block: int, scale: float
) -> Tensor:
    """`kept` is `[batch, heads, rows, trials, k_blocks]`. Each block is attended once, for all the trials."""
    tokens, keys = k.shape[2], in_blocks(k, block)
    scores = q * scale @ keys.flatten(2, 3).mT
    scores[..., tokens:] = -torch.inf
    scores = scores.unflatten(3, keys.shape[2:4])
    of_blocks = (scores.softmax(4).transpose(2, 3) @ in_blocks(v, block)).transpose(2, 3)
    scores = scores.logsumexp(4)[:, :, :, None].masked_fill(~kept, -torch.inf)
    if means is None:
        return scores.softmax(4) @ of_blocks
    # In 32 bits, because the NPU is slow at int64.
    block_of_group = torch.arange(means.keys.shape[2], dtype=torch.int32, device=k.device) // count_blocks(block, GROUP)
    of_means = (q * scale @ means.keys.mT + means.bias[:, :, None])[:, :, :, None]
    of_means = of_means.masked_fill(kept.index_select(4, block_of_group), -torch.inf)
    weights, of_means = torch.cat([scores, of_means], 4).softmax(4).split([kept.shape[4], len(block_of_group)], 4)
    out = weights @ of_blocks + (of_means.flatten(2, 3) @ means.values).unflatten(2, kept.shape[2:4])
    return out if means.slope is None else out + of_means.sum(4, keepdim=True) * (q @ means.slope)[:, :, :, None]


def _sparse_rows(
    q: Tensor, kept: Tensor, k: Tensor, v: Tensor, means: Means | None, block: int, scale: float
) -> Tensor:
    """Computes what the kernel would give in some rows, which it cannot, because it takes only whole blocks."""
    shape, scores, results = kept.shape[:4], q.shape[:3].numel() * k.shape[2], []
    q, kept = (x.unflatten(1, (k.shape[1], -1)).flatten(2, 3) for x in (q.float(), kept))  # by key head
    for heads in pieces(k.shape[1], count_blocks(scores, SCORES_PER_STEP[q.is_cpu])):
        own: list[Any] = [x if x is None else x[:, heads].float() for x in (k, v, *(means or ()))]
        own_means = None if means is None else Means(*own[2:])
        results.append(_attend_rows(q[:, heads], kept[:, heads], own[0], own[1], own_means, block, scale))
    return torch.cat(results, 1).view(*shape, -1)


@torch.no_grad()
def try_sparsities(
    q: Tensor, k: Tensor, v: Tensor, method: Method, problem: Problem, order: Order, sparsities: Sequence[float]
) -> Tensor:
    """Returns for each the squared norms of the error and of the exact result, and the pairs of blocks kept.

    The sparsities must rise. Only the tables depend on them, except that the means are absent if nothing is dropped.
    """
    block, masks = problem.keys.block, []
    for sparsity in sparsities:
        selection = method.select(q, k, v, order, problem._replace(sparsity=sparsity))
        masks.append(selection.tables.mask(Blocking(q, k, (block, block))))
    (q, k, v, _, means, _), kept = selection, torch.stack(masks, 4)
    with without_autocast():
        rows, weights = sample_rows(q, k, v, kept, block, problem.scale, _CALIBRATED_ROWS)
        of_rows = _take(kept.flatten(3), (rows.int() // block).long()).unflatten(3, kept.shape[3:]).mT
        of_rows, taken = torch.cat([torch.ones_like(of_rows[:, :, :, :1]), of_rows], 3), _take(q, rows)
        results = _sparse_rows(taken, of_rows, k, v, means, block, problem.scale)
    exact = results[:, :, :, 0]
    errors = results[:, :, :, 1:] - (exact - _rounding_error(taken, k, v, exact, problem))[:, :, :, None]
    norm = _total(exact, weights * (q.shape[2] / weights.sum(2, keepdim=True)))  # most rows are alike in norm
    return torch.stack([_total(errors, weights), norm.expand(len(masks)), kept.sum((0, 1, 2, 3)).float()], 1)

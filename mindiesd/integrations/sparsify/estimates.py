"""Estimates the error of sparse attention from a few query rows. Tensors are BNSD, and nothing waits for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._attention.attend_8bit import attend_8bit
from ..._attention.dense import dense_attention
from ..._attention.means import GROUP, Means
from ..._attention.tables import Blocking, BlockTables, count_blocks
from ..._torch import without_autocast
from ...sparse import Method, Order, Problem
from ...sparse.method import Selection

_MEASURED_ROWS, _CALIBRATED_ROWS = 128, 256
_ANY_KERNEL = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SCORES_PER_STEP = 2**22  # bounds the memory


def _spread_rows(tokens: int, count: int, device: torch.device) -> Tensor:
    """Takes one from each stretch, at an offset that follows no grid. It leaves the user's random numbers alone."""
    if tokens <= count:
        return torch.arange(tokens, device=device)
    index = torch.arange(count, dtype=torch.float32, device=device)
    return ((index + index * 0.618034 % 1) * (tokens / count)).long().clamp(max=tokens - 1)


def _exact(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    # The user may have allowed only kernels that take no float32.
    with without_autocast(), sdpa_kernel(_ANY_KERNEL):
        return dense_attention(q.float(), k.float(), v.float(), scale=scale)


def _rounding_error(q: Tensor, k: Tensor, v: Tensor, exact: Tensor, problem: Problem) -> Tensor:
    if problem.precision == "bf16":
        return torch.zeros_like(exact)
    block, blocks = problem.keys.block, (count_blocks(q.shape[2], problem.keys.block), problem.keys.blocks)
    every = BlockTables(q.new_ones((*q.shape[:2], *blocks), dtype=torch.bool))
    options = {"precision": problem.precision, "rotate": problem.precision == "fp8"}
    return attend_8bit(q, k, v, every, block=block, scale=problem.scale, **options) - exact  # type: ignore[arg-type]


@torch.no_grad()
def measure(out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Returns the squared norms of the error and of the exact result."""
    rows = _spread_rows(q.shape[2], _MEASURED_ROWS, q.device)
    exact = _exact(q.index_select(2, rows), k, v, scale)
    squares = torch.stack([(out.index_select(2, rows) - exact).square().sum(), exact.square().sum()])
    return squares * (q.shape[2] / len(rows))


def _attend_rows(
    q: Tensor, kept: Tensor, k: Tensor, v: Tensor, means: Means | None, block: int, scale: float
) -> Tensor:
    """Each query has its own row of kept blocks. The tensors have the same heads."""
    block_of_key = torch.arange(k.shape[2], dtype=torch.int32, device=k.device) // block  # the NPU is slow at int64
    scores = (q * scale @ k.mT).masked_fill_(~kept.index_select(3, block_of_key), -torch.inf)
    if means is None:
        return scores.softmax(3) @ v
    block_of_group = torch.arange(means.keys.shape[2], dtype=torch.int32, device=k.device) // count_blocks(block, GROUP)
    of_means = q * scale @ means.keys.mT + means.bias[:, :, None]
    of_means.masked_fill_(kept.index_select(3, block_of_group), -torch.inf)
    weights, of_means = torch.cat([scores, of_means], 3).softmax(3).split([k.shape[2], len(block_of_group)], 3)
    out = weights @ v + of_means @ means.values
    return out if means.slope is None else out + of_means.sum(3, keepdim=True) * (q @ means.slope)


def _sparse_rows(selection: Selection, rows: Tensor, block: int, scale: float) -> Tensor:
    """Computes what the kernel would give in these rows, `[batch, heads, rows]`. It takes only whole blocks."""
    q, k, v, tables, means = selection
    kept = tables.mask(Blocking(q, k, (block, block)))
    kept = kept.gather(2, (rows.int() // block).long()[..., None].expand(-1, -1, -1, kept.shape[3]))
    q = q.gather(2, rows[..., None].expand(-1, -1, -1, q.shape[3])).float()
    q, kept = (x.unflatten(1, (k.shape[1], -1)).flatten(2, 3) for x in (q, kept))  # by key head
    results, step = [], max(1, _SCORES_PER_STEP // (len(q) * q.shape[2] * k.shape[2]))
    with without_autocast():
        for heads in (slice(first, first + step) for first in range(0, k.shape[1], step)):
            own: list[Any] = [x if x is None else x[:, heads].float() for x in (k, v, *(means or ()))]
            own_means = None if means is None else Means(*own[2:])
            results.append(_attend_rows(q[:, heads], kept[:, heads], own[0], own[1], own_means, block, scale))
    return torch.cat(results, 1).view(*rows.shape, -1)


@torch.no_grad()
def try_sparsities(
    q: Tensor, k: Tensor, v: Tensor, method: Method, problem: Problem, order: Order, sparsities: Sequence[float]
) -> Tensor:
    """Returns for each the squared norms of the error and of the exact result, and the pairs of blocks kept."""
    rows = _spread_rows(q.shape[2], _CALIBRATED_ROWS, q.device)
    exact = _exact(q.index_select(2, rows), k, v, problem.scale)
    moved, found = order.queries.destination.index_select(-1, rows).expand(*q.shape[:2], -1), []
    rounding = _rounding_error(q.index_select(2, rows), k, v, exact, problem)
    for sparsity in sparsities:
        selection = method.select(q, k, v, order, problem._replace(sparsity=sparsity))
        error = _sparse_rows(selection, moved, problem.keys.block, problem.scale) - exact + rounding
        found.append(torch.stack([error.square().sum(), exact.square().sum(), selection.tables.count_pairs().float()]))
    return torch.stack(found)

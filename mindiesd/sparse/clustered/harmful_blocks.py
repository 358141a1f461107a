"""Clustered attention's selection: the blocks whose means would stand in worst. Tensors are BNSD."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._attention.groups import by_heads, group_members, grouped
from ..._attention.tables import count_blocks, pieces
from ..._registry import register_step

_SCORES_PER_PIECE = {True: 2**18, False: 2**24}  # by whether the CPU's cache should hold them
_FAR = 1e30  # beyond every logarithm of a harm


class _Budget(NamedTuple):
    """A head keeps `keep` of the pairs in its first rows and columns, and all the others."""

    rows: int
    columns: int
    keep: int


def _worst_of_blocks(harm: Tensor, per_block: int, axis: int) -> Tensor:
    if missing := -harm.shape[axis] % per_block:
        harm = pad(harm, (0, 0) * (2 - axis) + (0, missing), value=-_FAR)
    return harm.unflatten(axis, (-1, per_block)).amax(axis + 1)


def _select_heads(
    members: tuple[Tensor, Tensor],
    per_block: int,
    budget: _Budget,
    scale: float,
    query: Tensor,
    keys: Tensor,
    bias: Tensor,
    variance: Tensor,
) -> list[Tensor]:
    (positions, weights), heads = members, len(query)
    keys, bias, log_variance = keys.float().mT * scale, bias[:, None], variance.clamp(min=1 / _FAR).log()[:, None]
    harm = bias.new_empty(heads, budget.rows, budget.columns)
    work = heads * len(positions) * max(keys.shape[2], positions.shape[1] * query.shape[2])
    for rows in pieces(budget.rows, count_blocks(work, _SCORES_PER_PIECE[query.is_cpu])):
        own = slice(rows.start * per_block, rows.stop * per_block)
        query_means = (weights[own, None] @ grouped(query, positions[own]))[:, :, 0]
        of_pairs = torch.baddbmm(bias, query_means, keys).log_softmax(2).nan_to_num_(-_FAR)
        by_rows = _worst_of_blocks(of_pairs, per_block, 1) + log_variance
        harm[:, rows] = _worst_of_blocks(by_rows, per_block, 2)[..., : budget.columns]
    harm.nan_to_num_(-_FAR).clamp_(-_FAR, _FAR)
    harm.scatter_(2, harm.topk(1).indices, 2 * _FAR)  # no row stays empty
    # The NPU scatters into int8 on its vector cores, but not into bool.
    kept = harm.new_zeros(harm.shape, dtype=torch.int8)
    kept.flatten(1).scatter_(1, harm.flatten(1).topk(budget.keep, sorted=False).indices, 1)
    text = (
        0,
        count_blocks(keys.shape[2], per_block) - budget.columns,
        0,
        count_blocks(len(positions), per_block) - budget.rows,
    )
    return [pad(kept, text, value=1)]


def harmful_blocks(
    query: Tensor,
    key_means: Tensor,
    bias: Tensor,
    variance: Tensor,
    free_rows: int,
    free_columns: int,
    block: int,
    group: int,
    scale: float,
    keep: int,
) -> Tensor:
    """A block mask. Among the free rows and columns, each head has `keep` pairs, and each row at least one.

    The harm of a pair of groups is the weight that the mean query gives the keys, times the variance of their scores.
    A pair of blocks counts as its worst pair of groups.
    """
    members, budget = group_members(query.shape[2], block, group, query.device), _Budget(free_rows, free_columns, keep)
    select = functools.partial(_select_heads, members, count_blocks(block, group), budget, scale)
    return by_heads(select, query, key_means, bias, variance)[0].view(torch.bool)


def _fake(query: Tensor, key_means: Tensor, *arguments: Any) -> Tensor:
    *_, block, group, _, _ = arguments
    blocks = count_blocks(query.shape[2], block), count_blocks(key_means.shape[2], count_blocks(block, group))
    return query.new_empty((*query.shape[:2], *blocks), dtype=torch.bool)


register_step("harmful_blocks", harmful_blocks, _fake)

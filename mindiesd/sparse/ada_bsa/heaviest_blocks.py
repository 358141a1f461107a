"""The selection of `ada_bsa`: each row's blocks with the greatest estimated weight. Tensors are BNSD."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._attention.groups import by_heads
from ..._attention.tables import count_blocks, pieces
from ..._registry import register_step

RUN = 8  # tokens
_SCORES_PER_PIECE = {True: 2**21, False: 2**27}  # by whether the CPU's cache should hold them
_LEAST_CAPPED_BLOCKS, _TIE = 10, 1e-5


class Rule(NamedTuple):
    threshold: float  # the share of a row's weight to reach
    sparsity: float  # caps the number of blocks
    keep_sink: bool  # the first block's weight does not count towards the threshold


def keep_by_weight(weights: Tensor, rule: Rule) -> Tensor:
    """The first and the last block are always kept. So is the whole of a row whose weights are NaN."""
    columns, free = weights.shape[-1], weights.clone()
    free[..., -1].zero_()
    if rule.keep_sink:
        free[..., 0].zero_()
    ranked = free.sort(descending=True).values
    if rule.threshold < 1:
        sums = ranked.cumsum(-1)
        reached = (sums < rule.threshold * sums[..., -1:]).sum(-1, keepdim=True)
        least = ranked.gather(-1, reached)
    else:
        reached, least = (torch.full_like(ranked[..., :1], value) for value in (columns, 0))
    if columns >= _LEAST_CAPPED_BLOCKS:
        # In float32, which decides how MindIE-SD rounds it down.
        cap = float((1 - torch.tensor(rule.sparsity, dtype=torch.float32, device="cpu")) * columns)
        least = torch.where(reached > cap, ranked[..., max(int(cap), 1) - 1, None], least)
    kept = (free <= least - _TIE).logical_not_()
    kept[..., 0].fill_(True)
    kept[..., -1].fill_(True)
    return kept


def _padded(x: Tensor, rows: int) -> Tensor:
    return pad(x, (0, 0, 0, rows - x.shape[1])) if rows > x.shape[1] else x


def _weights(query: Tensor, keys: Tensor, block: int, columns: int, key_runs: int) -> Tensor:
    """Nothing made for one piece outlives it: even a small tensor would keep the heap from reusing its memory."""
    rows, query_runs = count_blocks(query.shape[1], block), count_blocks(query.shape[1], RUN)
    per_row, weights = min(block // RUN, query_runs), query.new_empty(len(query), rows, columns, dtype=torch.float32)
    for part in pieces(
        rows, count_blocks(len(query) * rows * per_row * keys.shape[2], _SCORES_PER_PIECE[query.is_cpu])
    ):
        first, runs = part.start * per_row, (part.stop - part.start) * per_row
        q = _padded(query[:, part.start * block : part.stop * block].to(keys.dtype), runs * RUN)
        scores = torch.bmm(q.reshape(len(q), runs, -1), keys)
        scores[:, :, key_runs:].fill_(-torch.inf)
        scores = scores.softmax(2)
        scores[:, query_runs - first :].zero_()
        weights[:, part] = (
            scores.unflatten(1, (-1, per_row)).sum(2).unflatten(2, (columns, -1)).sum(3, dtype=weights.dtype)
        )
        del q, scores
    return weights


def _select_heads(block: int, scale: float, rule: Rule, kept: Tensor, query: Tensor, key: Tensor) -> list[Tensor]:
    """Fills `kept`. It and `query` have an axis for the heads that share a key head."""
    dtype = torch.float32 if query.is_cpu else query.dtype  # accelerators are many times slower in float32
    runs, columns = key.shape[1] // RUN, kept.shape[3]
    # With a run's keys reversed, one product of two runs sums the antidiagonal of their scores.
    keys = key[:, : runs * RUN].unflatten(1, (-1, RUN)).flip(2).flatten(2).to(dtype)
    # Whole blocks spare the far larger scores any padding, and align their rows for the product.
    keys = _padded(keys, columns * min(block // RUN, runs)).mT
    keys.mul_(scale / RUN)  # before the product, which could overflow float16
    # Ranking takes about eight times the memory of the weights.
    parts = pieces(kept.shape[2], count_blocks(8 * kept[:, 0].numel(), _SCORES_PER_PIECE[query.is_cpu]))
    for part, member in itertools.product(parts, range(query.shape[1])):
        weights = _weights(query[:, member, part.start * block : part.stop * block], keys, block, columns, runs)
        kept[:, member, part] = keep_by_weight(weights, rule)
    return []


def heaviest_blocks(
    query: Tensor, key: Tensor, block: int, scale: float, threshold: float, sparsity: float, keep_sink: bool
) -> Tensor:
    """A block mask. The weights come from the softmax over pairs of runs, each scored by its antidiagonal."""
    kept = _fake(query, key, block)
    if key.shape[2] < RUN:
        return kept.fill_(True)
    select = functools.partial(_select_heads, block, scale, Rule(threshold, sparsity, keep_sink))
    parts = count_blocks(key.shape[1] * query.shape[2] * key.shape[2] // RUN**2, _SCORES_PER_PIECE[False])
    by_heads(select, *(x.unflatten(1, (key.shape[1], -1)) for x in (kept, query)), key, parts=parts)
    return kept


def _fake(query: Tensor, key: Tensor, block: int, *_: Any) -> Tensor:
    blocks = count_blocks(query.shape[2], block), count_blocks(key.shape[2], block)
    return query.new_empty((*query.shape[:2], *blocks), dtype=torch.bool)


register_step("heaviest_blocks", heaviest_blocks, _fake)

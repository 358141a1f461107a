"""Clustered attention: tokens grouped by content, the most harmful blocks exact, and the others through their means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._attention.geometry import Geometry
from ..._attention.means import GROUP, Means
from ..._attention.ranks import count_ranks, of_all_ranks, of_this_rank
from ..._attention.reorder import TokenOrder
from ..._attention.tables import BlockTables, count_blocks
from ..method import Method, Order, Problem, Selection, how_many_to_keep
from . import clusters, features, harmful_blocks, metric, summaries  # noqa: F401  (they register the operators)

# How much the mean query counts when keys are compared. Of 0 to 3, this gave the least error on a video encoder.
_MEAN_WEIGHT = 0.4

_ops = torch.ops.mindiesd_internal


def _free_blocks(geometry: Geometry) -> int:
    """Those before the first that holds any text."""
    return geometry.video_tokens // geometry.block if geometry.video_tokens < geometry.tokens else geometry.blocks


class _Positions(NamedTuple):
    video: Tensor
    context: Tensor
    protected: Tensor  # for each block of the new order


def _positions(geometry: Geometry, device: torch.device) -> _Positions:
    positions = torch.arange(geometry.tokens, device=device)
    clips = [positions[clip.start : clip.stop] for clip in geometry.clips]
    protected = positions[: geometry.blocks] >= _free_blocks(geometry)
    return _Positions(clips[0] if len(clips) == 1 else torch.cat(clips), geometry.context_of(positions), protected)


def _order(x: Tensor, positions: _Positions, block: int, distances: Tensor, query: Tensor | None = None) -> TokenOrder:
    video, context, protected = positions
    ordered = _ops.cluster_tokens(_ops.token_features(x, query, video, distances), video, block, GROUP)
    if context.shape[0] > 0:
        ordered = torch.cat([ordered, context.expand(*ordered.shape[:2], -1)], 2)
    return TokenOrder(ordered.int(), protected)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _shares_keys(q: Tensor, k: Tensor, problem: Problem) -> bool:
    return q.shape[1] != k.shape[1] or problem.key_copies > 1


def _for_each_key_head(reduce: Callable[..., Tensor], x: Tensor, k: Tensor, problem: Problem) -> Tensor:
    """Reduces `[batch, heads, ...]` over the query heads that share a key head, on whichever ranks they are."""
    if not _shares_keys(x, k, problem):
        return x
    copies, group = problem.key_copies, problem.group if problem.key_copies > 1 else None
    reduced = reduce(of_all_ranks(x, group).unflatten(1, (-1, x.shape[1] // k.shape[1] * copies)), 2)
    return of_this_rank(reduced.repeat_interleave(copies, 1), group)


@dataclass(frozen=True)
class Clustered(Method):
    """It needs no grid, and has no options."""

    max_tokens = clusters.MAX_TOKENS
    order_lifetime = 4

    def order(self, q: Tensor, k: Tensor, problem: Problem) -> Order:
        q, k = q.detach(), k.detach()
        rows, block = _positions(problem.queries, q.device), problem.keys.block
        columns = rows if problem.keys == problem.queries else _positions(problem.keys, k.device)
        of_queries = _ops.score_metric(q, rows.video, problem.queries.video_tokens, _MEAN_WEIGHT)
        of_queries = _for_each_key_head(torch.mean, of_queries, k, problem)
        if problem.queries.tokens != problem.keys.tokens or problem.queries.video_tokens != problem.keys.video_tokens:
            # The mean key moves all of a query's scores alike, so it tells no queries apart.
            of_keys = _for_each_head(_ops.score_metric(k, columns.video, problem.keys.video_tokens, 0.0), q)
            return Order(_order(q, rows, block, of_keys), _order(k, columns, block, of_queries))
        # A token then shares its block with the keys most like its own, which was better than clustering each apart.
        keys = _order(k, columns, block, of_queries, None if _shares_keys(q, k, problem) else q)
        return Order(TokenOrder(_for_each_head(keys.source, q), keys.protected), keys)

    def select(self, q: Tensor, k: Tensor, v: Tensor, order: Order, problem: Problem) -> Selection:
        rows, columns, block = _free_blocks(problem.queries), _free_blocks(problem.keys), problem.keys.block
        query_group = block if block % GROUP else GROUP
        q, k, v, query_means, lengths, codes = order.apply(q, k, v, problem, query_group)
        group, blocks = problem.group, (problem.queries.blocks, problem.keys.blocks)
        all_rows = rows * (problem.uneven_heads or q.shape[1] * count_ranks(group))
        keep = max(all_rows, how_many_to_keep(all_rows * columns, problem.sparsity))
        if keep >= all_rows * columns:
            return Selection(q, k, v, BlockTables(q.new_ones((*q.shape[:2], *blocks), dtype=torch.bool)), codes=codes)
        moment = _ops.score_metric(q, None, problem.queries.video_tokens, 1.0)
        moment = _for_each_key_head(torch.mean, moment, k, problem)
        lengths = lengths[:, :, : problem.queries.video_tokens]
        if _shares_keys(q, k, problem):
            lengths = _for_each_key_head(torch.amax, lengths.amax(2, keepdim=True), k, problem)
        keys, values, bias, of_groups, slopes = _ops.summarise_groups(
            k, v, moment, lengths, problem.keys.video_tokens, block, GROUP, problem.scale
        )
        per_block = [block // query_group, count_blocks(block, GROUP)]
        constants = (x.detach() for x in (keys, bias, of_groups))
        harm = _ops.block_harm(query_means, *constants, rows, columns, per_block, problem.scale)
        mask = of_this_rank(_ops.harmful_blocks(of_all_ranks(harm, group, problem.uneven_heads), keep, *blocks), group)
        return Selection(q, k, v, BlockTables(mask), Means(keys, values, bias, slopes), codes)

"""Clustered attention: tokens grouped by content, the most harmful blocks exact, and the others through their means."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._attention.geometry import Geometry
from ..._attention.means import GROUP, Means
from ..._attention.reorder import TokenOrder, inverse_of
from ..._attention.tables import BlockTables
from ...utils import ParametersInvalid
from ..method import Method, Order, Problem, Selection, how_many_to_keep
from . import clusters, harmful_blocks, metric, summaries  # noqa: F401  (they register the operators)

# How much the mean query counts when keys are compared. Of 0 to 3, this gave the least error on a video encoder.
_MEAN_WEIGHT = 0.4
_MOST_DEVIATIONS = 16  # how far an entry of a query may stand out before the slope is scaled down

_ops = torch.ops.mindiesd_internal


def _free_blocks(geometry: Geometry) -> int:
    """Those before the first that holds any text."""
    return geometry.video_tokens // geometry.block if geometry.video_tokens < geometry.tokens else geometry.blocks


def _positions(geometry: Geometry, device: torch.device) -> tuple[Tensor, Tensor]:
    """Of the video's tokens, and of the others."""
    positions, clips = torch.arange(geometry.tokens, device=device), geometry.clips
    return torch.cat([positions[clip.start : clip.stop] for clip in clips]), geometry.context_of(positions)


def _order(x: Tensor, geometry: Geometry, judges: Tensor, of_judges: Geometry, mean_weight: float) -> TokenOrder:
    if geometry.video_tokens > clusters.MAX_TOKENS:
        raise ParametersInvalid(
            f"the number of tokens may be at most {clusters.MAX_TOKENS} for clustered attention, got {geometry.tokens}"
        )
    video, context = _positions(geometry, x.device)
    distances = _ops.score_metric(judges.detach(), _positions(of_judges, x.device)[0], mean_weight)
    ordered = _ops.cluster_tokens(x.detach(), video, distances, geometry.block, GROUP)
    source = torch.cat([ordered, context.expand(*x.shape[:2], -1)], 2)
    protected = torch.arange(geometry.blocks, device=x.device) >= _free_blocks(geometry)
    return TokenOrder(source, inverse_of(source), protected)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Query heads that share keys still order them apart, so a head's result does not depend on the others."""
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _trust(q: Tensor, moment: Tensor) -> Tensor:
    """The slope is linear in the query, and would throw one that dwarfs the others out of the values' range."""
    usual = moment.diagonal(dim1=2, dim2=3).amax(2).sqrt()
    largest = torch.maximum(q.amax((2, 3)), -q.amin((2, 3)))
    return (_MOST_DEVIATIONS * usual / largest).nan_to_num(1).clamp(max=1)[..., None, None]


@dataclass(frozen=True)
class Clustered(Method):
    """It needs no grid, and has no options."""

    order_lifetime = 4

    def order(self, q: Tensor, k: Tensor, problem: Problem) -> Order:
        k = _for_each_head(k, q)
        keys = _order(k, problem.keys, q, problem.queries, _MEAN_WEIGHT)
        if problem.queries.tokens != problem.keys.tokens or problem.queries.video_tokens != problem.keys.video_tokens:
            # The mean key moves all of a query's scores alike, so it tells no queries apart.
            return Order(_order(q, problem.queries, k, problem.keys, mean_weight=0.0), keys)
        # A token then shares its block with the keys most like its own, which was better than clustering the queries.
        return Order(keys, keys)

    def select(self, q: Tensor, k: Tensor, v: Tensor, order: Order, problem: Problem) -> Selection:
        k, v = (order.keys.apply(_for_each_head(x, q)) for x in (k, v))
        q = order.queries.apply(q)
        rows, columns, block = _free_blocks(problem.queries), _free_blocks(problem.keys), problem.keys.block
        keep = max(rows, how_many_to_keep(rows * columns, problem.sparsity))
        if keep >= rows * columns:
            return Selection(
                q,
                k,
                v,
                BlockTables(q.new_ones((*q.shape[:2], problem.queries.blocks, problem.keys.blocks), dtype=torch.bool)),
            )
        video = problem.queries.video_tokens
        moment = _ops.score_metric(q, torch.arange(video, device=q.device), 1.0)
        sizes = {"block": block, "group": GROUP, "scale": problem.scale}
        keys, values, bias, variance, slope = _ops.summarise_groups(k, v, moment, problem.keys.video_tokens, **sizes)
        constants = (x.detach() for x in (q, keys, bias, variance))
        mask = _ops.harmful_blocks(*constants, free_rows=rows, free_columns=columns, keep=keep, **sizes)
        return Selection(
            q,
            k,
            v,
            BlockTables(mask),
            Means(keys, values, bias, slope * _trust(q.detach()[:, :, :video], moment.detach())),
        )

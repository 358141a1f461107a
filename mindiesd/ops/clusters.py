"""Orders each head's tokens so that those which score alike are neighbours. Tensors are BNSD.

The tokens are halved again and again, first between blocks and then between the groups of a block. Where each cut
falls depends only on the token count, so nothing waits for the device. 2-means on a sample chooses its direction.
The CPU and CUDA have kernels that do the same.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._registration import register_step
from .groups import by_heads
from .tables import count_blocks

SAMPLE_TOKENS, REFINEMENTS = 256, 6  # as in csrc/cpu/kernels/kernels.h
MAX_TOKENS = 2**23  # the NPU sorts their positions as float32 numbers


class Level(NamedTuple):
    """Each `span` tokens, which make `units` units, are cut into `parts` stretches. Pairs of those were one before."""

    span: int
    unit: int
    units: int
    parts: int

    @property
    def longest(self) -> int:
        return min(self.span, count_blocks(2 * self.units, self.parts) * self.unit)


def levels(tokens: int, block: int, group: int) -> Iterator[Level]:
    for span, unit in ((tokens, block), (min(block, tokens), group)):
        units = count_blocks(span, unit)
        yield from (Level(span, unit, units, 2 << depth) for depth in range((units - 1).bit_length()))


def _bounds(level: Level, tokens: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Where each cut's tokens start, where it falls and where they stop, as columns."""
    within = (
        (torch.arange(level.parts + 1, device=device) * level.units) >> (level.parts.bit_length() - 1)
    ) * level.unit
    firsts = torch.arange(0, tokens, level.span, device=device)[:, None]
    bounds = (firsts + within.clamp(max=level.span)).clamp(max=tokens).int()
    return bounds[:, :-1:2].reshape(-1, 1), bounds[:, 1::2].reshape(-1, 1), bounds[:, 2::2].reshape(-1, 1)


def _rows(x: Tensor, tokens: Tensor) -> Tensor:
    """`x[head, tokens[head]]` in float32, by one flat selection."""
    firsts = torch.arange(0, x.shape[0] * x.shape[1], x.shape[1], device=x.device)
    flat = tokens.flatten(1) + firsts[:, None]
    return x.flatten(0, 1).index_select(0, flat.flatten()).float().view(*tokens.shape, x.shape[2])


def _directions(sample: Tensor, real: Tensor, metric: Tensor) -> Tensor:
    """For `[heads, cuts, n, size]` samples, which are overwritten. `real` marks the tokens that are not padding."""
    sample *= real
    sample.sub_(sample.sum(2, keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)).mul_(real)
    farthest = torch.linalg.vector_norm(sample, dim=3).topk(1).indices
    direction = (torch.arange(sample.shape[2], device=sample.device) == farthest).float()[:, :, None] @ sample
    for _ in range(REFINEMENTS):
        one_side = (direction @ sample.mT > 0).float() @ sample
        direction = (one_side[:, :, 0] @ metric)[:, :, None]
    return direction


def _halve(x: Tensor, order: Tensor, metric: Tensor, level: Level) -> Tensor:
    tokens, width, device = order.shape[1], level.longest, x.device
    starts, middles, stops = _bounds(level, tokens, device)
    offsets, counts = torch.arange(width, dtype=torch.int32, device=device), stops - starts

    def tokens_at(places: Tensor) -> Tensor:
        return order.index_select(1, (starts + places).clamp(max=tokens - 1).flatten()).unflatten(1, places.shape)

    sizes, numbers = counts.clamp(1, SAMPLE_TOKENS), offsets[:SAMPLE_TOKENS]
    # (2 * number + 1) * count // (2 * size), without passing 32 bits
    places = (2 * numbers + 1) * (counts // (2 * sizes)) + (2 * numbers + 1) * (counts % (2 * sizes)) // (2 * sizes)
    direction = _directions(_rows(x, tokens_at(places)), (numbers < counts)[..., None], metric)
    members, real = tokens_at(offsets.expand(len(starts), -1)), offsets < counts
    along = (direction @ _rows(x, members).mT)[:, :, 0].nan_to_num(0, 0, 0)
    ranked = along.masked_fill(~real, torch.inf).sort(stable=True).indices
    # A second sort gives both halves their former order back.
    regrouped = (ranked.float() + (offsets >= middles - starts) * float(width)).sort().values
    chosen = members.gather(2, torch.where(regrouped >= width, regrouped - width, regrouped).long())
    targets = torch.where(real, starts + offsets, tokens).flatten().long().expand(len(order), -1)
    return order.new_empty(len(order), tokens + 1).scatter_(1, targets, chosen.flatten(1))[:, :tokens]


def _cluster_heads(members: Tensor, block: int, group: int, x: Tensor, metric: Tensor) -> list[Tensor]:
    x, order = x.contiguous(), members.int().expand(len(x), -1)
    for level in levels(len(members), block, group):
        order = _halve(x, order, metric, level)
    return [order.long()]


def cluster_tokens(x: Tensor, members: Tensor, metric: Tensor, block: int, group: int) -> Tensor:
    """`[batch, heads, members]`: for each head, the positions `members` in their new order."""
    return by_heads(functools.partial(_cluster_heads, members, block, group), x, metric, parts=4)[0]


def empty_order(x: Tensor, members: Tensor, *_: Any) -> Tensor:
    return members.new_empty(*x.shape[:2], members.shape[0])


register_step("cluster_tokens", cluster_tokens, empty_order)

"""Orders each head's tokens so that those which score alike are neighbours. Tensors are BNSD.

The tokens are halved again and again, first between blocks and then between the groups of a block. Where each cut
falls depends only on the token count, so nothing waits for the device. 2-means on a sample chooses its direction.
The CPU and CUDA have kernels that do the same. This form serves the NPU, where it is bound by memory and by launches.
So long sequences stay in half precision, and all heads share the positions of a level, which are built once.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._attention.constants import Constants
from ..._attention.groups import by_heads
from ..._attention.tables import count_blocks
from ..._registry import register_step

SAMPLE_TOKENS, REFINEMENTS = 256, 4  # as in csrc/cpu/kernels/kernels.h
MAX_TOKENS = 2**23  # the NPU sorts their positions as float32 numbers
LONG_SEQUENCE = 4096  # below this, float32 costs little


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


class _Cuts(NamedTuple):
    """A level's positions in the current order, with a row for each cut."""

    members: Tensor
    sample: Tensor | None  # None if that is all the members
    is_sampled: Tensor  # [cuts, 1, sample size], as 0 or 1
    shares: Tensor  # the same, over their sum
    is_padding: Tensor
    second_half: Tensor  # the width for the places of the second half, and otherwise 0
    targets: Tensor  # flat; the padding goes to one spare place


def _cuts_of(level: Level, tokens: int, dtype: torch.dtype, device: torch.device) -> _Cuts:
    # The NPU would divide int64 on AICPU. This quotient is exact in float32, because `parts` is a power of two.
    product = torch.arange(level.parts + 1, device=device) * level.units
    within = (((product - product % level.parts).float() / level.parts).long() * level.unit).clamp(max=level.span)
    bounds = (torch.arange(0, tokens, level.span, device=device)[:, None] + within).clamp(max=tokens).int()
    starts, middles, stops = (x.reshape(-1, 1) for x in (bounds[:, :-1:2], bounds[:, 1::2], bounds[:, 2::2]))
    offsets, counts, sample = torch.arange(level.longest, dtype=torch.int32, device=device), stops - starts, None
    if level.longest > SAMPLE_TOKENS:
        odd, twice = 2 * offsets[:SAMPLE_TOKENS] + 1, 2 * counts.clamp(1, SAMPLE_TOKENS)
        sample = (starts + odd * (counts // twice) + odd * (counts % twice) // twice).clamp(max=tokens - 1)
    places, is_padding = starts + offsets, offsets >= counts
    is_sampled = (offsets[:SAMPLE_TOKENS] < counts)[:, None].float()
    return _Cuts(
        members=places.clamp(max=tokens - 1),
        sample=sample,
        is_sampled=is_sampled.to(dtype),
        shares=(is_sampled / is_sampled.sum(2, keepdim=True).clamp(min=1)).to(dtype),
        is_padding=is_padding,
        second_half=(places >= middles).float() * level.longest,
        targets=places.masked_fill(is_padding, tokens).flatten().long(),
    )


def _all_cuts(tokens: int, block: int, group: int, dtype: torch.dtype, device: torch.device) -> list[_Cuts]:
    return [_cuts_of(level, tokens, dtype, device) for level in levels(tokens, block, group)]


_cuts = Constants(_all_cuts, most=8)


def _direction(sample: Tensor, cuts: _Cuts) -> Tensor:
    """Centres the `[heads, cuts, n, size]` sample in place."""
    sample -= cuts.shares @ sample
    lengths = torch.linalg.vector_norm(sample, dim=3)[:, :, None] * cuts.is_sampled
    firsts = torch.arange(0, lengths.numel(), lengths.shape[3], device=sample.device)
    direction = sample.flatten(0, 2).index_select(0, lengths.argmax(3).flatten() + firsts)
    direction = direction.view(*lengths.shape[:3], -1)
    for _ in range(REFINEMENTS):
        direction = ((direction @ sample.mT > 0) * cuts.is_sampled) @ sample
    return direction


def _halve(rows: Tensor, order: Tensor, cuts: _Cuts) -> Tensor:
    """`order` is int32 `[heads, tokens + 1]`, and numbers the rows of all heads together."""

    def at(places: Tensor) -> tuple[Tensor, Tensor]:
        tokens = order.index_select(1, places.flatten())
        return tokens.view(-1, *places.shape), rows.index_select(0, tokens.flatten()).view(-1, *places.shape, size)

    size, width = rows.shape[1], cuts.members.shape[1]
    members, own = at(cuts.members)
    direction = _direction(own if cuts.sample is None else at(cuts.sample)[1], cuts)
    along = (direction @ own.mT)[:, :, 0].nan_to_num_(0, 0, 0).masked_fill_(cuts.is_padding, torch.inf)
    # A second sort gives both halves their former order back.
    regrouped = (along.sort(stable=True).indices + cuts.second_half).sort().values
    chosen = members.gather(2, torch.where(regrouped >= width, regrouped - width, regrouped).long())
    return torch.empty_like(order).scatter_(1, cuts.targets.expand(len(order), -1), chosen.flatten(1))


def _cluster_heads(members: Tensor, plans: list[_Cuts], features: Tensor) -> list[Tensor]:
    rows, tokens = features.flatten(0, 1).contiguous(), features.shape[1]
    firsts = torch.arange(0, len(rows), tokens, dtype=torch.int32, device=rows.device)[:, None]
    order = firsts + torch.nn.functional.pad(members.int(), (0, 1))
    for cuts in plans:
        order = _halve(rows, order, cuts)
    return [(order[:, :-1] - firsts).long()]


def cluster_tokens(features: Tensor, members: Tensor, block: int, group: int) -> Tensor:
    """`[batch, heads, members]`: for each head, the positions `members` in their new order.

    The features have at most unit length, so no sum leaves the range of float16.
    """
    features = features.float() if len(members) < LONG_SEQUENCE else features
    plans = _cuts(len(members), block, group, features.dtype, features.device)
    parts = features.shape[1] * features.shape[2] // 2**30 + 1  # so that int32 can number a part's rows
    return by_heads(functools.partial(_cluster_heads, members, plans), features, parts=parts)[0]


def _fake(features: Tensor, members: Tensor, *_: Any) -> Tensor:
    return members.new_empty(*features.shape[:2], members.shape[0])


register_step("cluster_tokens", cluster_tokens, _fake)

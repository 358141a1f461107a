"""What stands in for each group of keys in clustered attention. Tensors are BNSD.

A group's true weight is more than its mean key gets, and its true value leans towards the keys that a query scores
highest. The bias and the slope make up for the two. Both grow with the variance of the scores within a group while
that is small, and level off once one key outweighs the others.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..._attention.constants import Constants
from ..._attention.groups import by_heads, group_members, grouped, parts_for, working_dtype
from ..._attention.means import count_groups, locate_tokens
from ..._attention.tables import pieces
from ..._registry import register_step

# For normal scores of small variance, theory says 4 and 4. A gain of 3 gave less error on a video encoder.
VARIANCE_UNIT, BIAS_GAIN = 4.0, 3.0  # as in csrc/cpu/kernels/kernels.h
# A group's harm goes with its variance to this power. Of 0.5 to 1.6, it gave the least error on a video encoder.
VARIANCE_POWER = 1.25  # as in csrc/cpu/kernels/kernels.h
MOST_LENGTHS = 8  # times as long as usual, for a query before the slope is scaled down; as in csrc/cpu/summaries.cpp
_PIECES_OF_HEADS = 8  # the gradient's temporaries are about twelve times as large as a piece of the keys


class _Groups(NamedTuple):
    positions: Tensor  # [groups, width]
    sizes: Tensor
    averaging: Tensor  # [groups, 1, width]
    centring: Tensor  # [groups, width, width]; it gives the members' offsets from their mean, and zeros for the padding
    centring_free: Tensor  # the same, with zeros for keys that are not free


def _describe_groups(
    tokens: int, free_keys: int, block: int, group: int, dtype: torch.dtype, device: torch.device
) -> _Groups:
    positions, weights = group_members(tokens, block, group, device)
    places, is_real = torch.arange(positions.shape[1], device=device), weights > 0
    centring = ((places == places[:, None]).float() - weights[:, None]) * is_real[..., None]
    matrices = weights[:, None], centring, centring * (positions < free_keys)[..., None]
    return _Groups(positions, is_real.float().sum(1), *(x.to(dtype) for x in matrices))


_groups = Constants(_describe_groups, most=8)


def _summarise_heads(
    groups: _Groups, free_keys: int, scale: float, key: Tensor, value: Tensor, metric: Tensor
) -> list[Tensor]:
    def means_and_offsets(x: Tensor, centring: Tensor) -> tuple[Tensor, Tensor]:
        members = grouped(x, groups.positions).to(centring.dtype)
        return (groups.averaging @ members)[:, :, 0].to(x.dtype), (centring @ members).flatten(1, 2)

    dtype, each_group = groups.centring.dtype, (len(key), len(groups.sizes), 1, -1)
    key_means, offsets = means_and_offsets(key, groups.centring)
    squares = (offsets @ (metric * scale**2).to(dtype)).view(each_group) @ offsets.view(each_group).mT
    variance = (squares[..., 0, 0] / groups.sizes).clamp(min=0)
    root = (1 + variance / VARIANCE_UNIT).sqrt()
    damping = root.reciprocal().to(dtype)
    value_means, damped = means_and_offsets(value, groups.centring_free * damping[..., None, None])
    spread = torch.linalg.vector_norm(damped.view(each_group), dim=(2, 3)) * root / groups.sizes.sqrt()
    bias, slope = groups.sizes.log() + BIAS_GAIN * (root - 1), (offsets.mT @ damped).float() * (scale / free_keys)
    return [key_means, value_means, bias, variance**VARIANCE_POWER * spread, slope]


def _limited(slope: Tensor, lengths: Tensor, metric: Tensor) -> Tensor:
    """The slope is linear in the query, and would throw one that dwarfs the others out of the values' range."""
    usual = metric.diagonal(dim1=2, dim2=3).sum(2).sqrt()
    return (slope * (MOST_LENGTHS * usual / lengths.amax(2)).nan_to_num(1).clamp(max=1)[..., None, None]).contiguous()


def summarise_groups(
    key: Tensor, value: Tensor, metric: Tensor, lengths: Tensor, free_keys: int, block: int, group: int, scale: float
) -> tuple[Tensor, ...]:
    """Each group's mean key, mean value, bias and harm, and each key head's slope.

    `metric` is the queries' second moment. Their `lengths`, `[batch, key heads, tokens]`, limit the slope by a constant
    factor. The harm, a constant too, is how badly the means stand in for each unit of weight: it grows with the
    variance of the scores and with the values' distance from their mean. Keys past `free_keys` are always exact, so
    they add nothing to that distance or to the slope.
    """
    groups = _groups(key.shape[2], free_keys, block, group, working_dtype(key), key.device)
    summarise = functools.partial(_summarise_heads, groups, free_keys, scale)
    *of_groups, slope = by_heads(summarise, key, value, metric, parts=parts_for(key))
    return *of_groups, _limited(slope, lengths, metric)


def empty_summaries(
    key: Tensor, value: Tensor, metric: Tensor, lengths: Tensor, free_keys: int, block: int, group: int, *_: Any
) -> tuple[Tensor, ...]:
    batch, heads, tokens, size = key.shape
    groups = (batch, heads, count_groups(tokens, block, group))
    means, numbers = (
        [key.new_empty(*groups, size) for _ in range(2)],
        [key.new_empty(groups, dtype=torch.float32) for _ in range(2)],
    )
    return *means, *numbers, metric.new_empty(batch, heads, size, size)


def _offsets(x: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    members = grouped(x, positions).float()
    return members - weights[:, None] @ members


def _times(offsets: Tensor, square: Tensor) -> Tensor:
    return (offsets.flatten(2, 3) @ square).view_as(offsets)


def _differentiate_heads(
    members: tuple[Tensor, Tensor], slots: Tensor, free_keys: int, scale: float, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`slots` says where each token is among the groups' `members`."""
    key, value, metric, grad_key_means, grad_value_means, grad_bias, grad_slope = tensors
    positions, weights = members

    def of_tokens(grad_offsets: Tensor, grad_means: Tensor) -> Tensor:
        shared = (grad_means - grad_offsets.sum(3)) * weights[:, :1]
        return (grad_offsets + shared[:, :, :, None]).to(key.dtype).flatten(2, 3).index_select(2, slots)

    offsets, grad_slope = _offsets(key, positions, weights), grad_slope * (scale / free_keys)
    through_squares = _times(offsets, (metric + metric.mT) * scale**2)
    through_slope = _times(_offsets(value, positions, weights), grad_slope.mT)
    variance = vecdot(vecdot(offsets, through_squares), weights) / 2
    root = (1 + variance.clamp(min=0) / VARIANCE_UNIT).sqrt()
    shares = ((weights > 0) & (positions < free_keys)).float() / root[..., None]
    grad_root = BIAS_GAIN * grad_bias - vecdot(vecdot(offsets, through_slope), shares) / root
    grad_variance = (grad_root / (2 * VARIANCE_UNIT * root)).masked_fill(variance < 0, 0)
    grad_squares, shares = (grad_variance[..., None] * weights)[..., None], shares[..., None]
    return (
        of_tokens(torch.addcmul(through_slope * shares, through_squares, grad_squares), grad_key_means),
        of_tokens(_times(offsets, grad_slope) * shares, grad_value_means),
        (offsets * grad_squares).flatten(2, 3).mT @ offsets.flatten(2, 3) * scale**2,
    )


def summaries_backward(*arguments: Any) -> tuple[Tensor, ...]:
    """By hand, because autograd through the formula takes longer than the gradient of the kept blocks."""
    key, value, metric, lengths, *grads, grad_slope, free_keys, block, group, scale = arguments
    (_, heads, tokens, _), tensors = key.shape, (key, value, metric, *grads, _limited(grad_slope, lengths, metric))
    layout = tokens, block, group, key.device
    members, (groups, places) = group_members(*layout), locate_tokens(*layout)
    slots = groups * members[0].shape[1] + places
    parts = [
        _differentiate_heads(members, slots, free_keys, scale, [x[:, own] for x in tensors])
        for own in pieces(heads, _PIECES_OF_HEADS)
    ]
    return tuple(torch.cat(each, 1).contiguous() for each in zip(*parts, strict=True))


@torch.no_grad()  # attention, which always follows, refuses a second derivative
def _backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    names, settings = ("key", "value", "metric"), (a[name] for name in ("free_keys", "block", "group", "scale"))
    found = torch.ops.mindiesd_internal.summaries_backward(
        *(a[name] for name in names), a["lengths"], *grads[:3], grads[4], *settings
    )
    return dict(zip(names, found, strict=True))


register_step("summarise_groups", summarise_groups, empty_summaries, _backward)
register_step("summaries_backward", summaries_backward, lambda *given: tuple(x.new_empty(x.shape) for x in given[:3]))

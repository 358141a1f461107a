"""What stands in for each group of keys in clustered attention. Tensors are BNSD.

A group's true weight is more than its mean key gets, and its true value leans towards the keys that a query scores
highest. The bias and the slope make up for the two. Both grow with the variance of the scores within a group while
that is small, and level off once one key outweighs the others.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..._attention.groups import by_heads, group_members, grouped
from ..._attention.means import count_groups, locate_tokens
from ..._attention.tables import count_blocks, pieces
from ..._registry import register_step

# For normal scores of small variance, theory says 4 and 4. A gain of 3 gave less error on a video encoder.
VARIANCE_UNIT, BIAS_GAIN = 4.0, 3.0  # as in csrc/cpu/kernels/kernels.h
_ELEMENTS_PER_PIECE, _MOST_PIECES = 2**20, 16  # the temporaries are about twelve times as large as a piece of the keys
_PIECES_OF_HEADS = 8  # the same holds for the gradient


def _summarise(
    key: Tensor, value: Tensor, moment: Tensor, positions: Tensor, weights: Tensor, free_keys: int
) -> tuple[Tensor, ...]:
    """Of the groups at `positions`. The slope is their share of a mean over the first `free_keys` keys."""
    keys, values, weights = grouped(key, positions), grouped(value, positions), weights[:, None]
    key_means, value_means, sizes = weights @ keys, weights @ values, (weights > 0).sum(2)
    offsets = (keys - key_means).flatten(-3, -2)
    squares = vecdot(offsets @ moment, offsets).unflatten(-1, positions.shape)
    variance = vecdot(squares, weights[:, 0]).clamp(min=0)
    root = (1 + variance / VARIANCE_UNIT).sqrt()
    shares = ((weights[:, 0] > 0) & (positions < free_keys)).float() / (root[..., None] * free_keys)
    slope = offsets.mT @ ((values - value_means) * shares[..., None]).flatten(-3, -2)
    bias = sizes[:, 0].float().log() + BIAS_GAIN * (root - 1)
    return key_means[..., 0, :], value_means[..., 0, :], bias, variance, slope


def _summarise_heads(
    positions: Tensor, weights: Tensor, free_keys: int, scale: float, key: Tensor, value: Tensor, metric: Tensor
) -> list[Tensor]:
    moment, parts, slope = metric * scale**2, [], key.new_zeros((), dtype=torch.float32)
    for own in pieces(len(positions), min(_MOST_PIECES, count_blocks(key.numel(), _ELEMENTS_PER_PIECE))):
        *part, share = _summarise(key, value, moment, positions[own], weights[own], free_keys)
        parts.append(part)
        slope = slope + share
    key_means, value_means, bias, variance = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    return [key_means.to(key.dtype), value_means.to(key.dtype), bias, variance, slope * scale]


def summarise_groups(
    key: Tensor, value: Tensor, metric: Tensor, free_keys: int, block: int, group: int, scale: float
) -> tuple[Tensor, ...]:
    """Each group's mean key, mean value, bias and variance of scores, and each key head's slope.

    `metric` is the queries' second moment. Keys past `free_keys` are always exact, and do not shape the slope.
    """
    members = group_members(key.shape[2], block, group, key.device)
    return tuple(by_heads(functools.partial(_summarise_heads, *members, free_keys, scale), key, value, metric))


def empty_summaries(
    key: Tensor, value: Tensor, metric: Tensor, free_keys: int, block: int, group: int, *_: Any
) -> tuple[Tensor, ...]:
    batch, heads, tokens, size = key.shape
    groups = (batch, heads, count_groups(tokens, block, group))
    means, numbers = (
        [key.new_empty(*groups, size) for _ in range(2)],
        [key.new_empty(groups, dtype=torch.float32) for _ in range(2)],
    )
    return *means, *numbers, metric.new_empty(batch, heads, size, size)


def _offsets(x: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    members = grouped(x, positions)
    return members.sub_(weights[:, None] @ members)


def _times(offsets: Tensor, square: Tensor) -> Tensor:
    return (offsets.flatten(2, 3) @ square).view_as(offsets)


def _differentiate_heads(
    members: tuple[Tensor, Tensor], slots: Tensor, free_keys: int, scale: float, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`slots` says where each token is among the groups' `members`."""
    key, value, metric, grad_key_means, grad_value_means, grad_bias, grad_variance, grad_slope = tensors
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
    grad_variance = (grad_variance + grad_root / (2 * VARIANCE_UNIT * root)).masked_fill(variance < 0, 0)
    grad_squares, shares = (grad_variance[..., None] * weights)[..., None], shares[..., None]
    return (
        of_tokens(torch.addcmul(through_slope * shares, through_squares, grad_squares), grad_key_means),
        of_tokens(_times(offsets, grad_slope) * shares, grad_value_means),
        (offsets * grad_squares).flatten(2, 3).mT @ offsets.flatten(2, 3) * scale**2,
    )


def _backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    """By hand, because autograd through the formula takes longer than the gradient of the kept blocks."""
    names, (_, heads, tokens, _) = ("key", "value", "metric"), a["key"].shape
    layout = tokens, a["block"], a["group"], a["key"].device
    members, (groups, places) = group_members(*layout), locate_tokens(*layout)
    slots, tensors = groups * members[0].shape[1] + places, (*(a[name] for name in names), *grads)
    # Not by_heads: torch.compile traces this, and would unroll every sample and head.
    parts = [
        _differentiate_heads(members, slots, a["free_keys"], a["scale"], [x[:, own] for x in tensors])
        for own in pieces(heads, _PIECES_OF_HEADS)
    ]
    return {name: torch.cat(each, 1) for name, each in zip(names, zip(*parts, strict=True), strict=True)}


register_step("summarise_groups", summarise_groups, empty_summaries, _backward)

"""What tokens are clustered by: their few coordinates that move the scores most. Tensors are BNSD."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._attention.groups import by_heads, parts_for, working_dtype
from ..._registry import register_step
from .metric import spaced, without_outliers

FEATURES = 32  # as in csrc/cpu/kernels/kernels.h
QUERY_WEIGHT = 0.4  # the variance of the queries' part of the features, over that of the keys' part
# Added to each squared length, in units of their mean, before the features are divided by the root. Plain cosines blow
# up the noise of tokens near the mean, which cost up to a third more error in a video encoder's last layers.
SOFTENING = 1.0
WEAKEST = 2e-4  # directions with less of the total strength than this may come out shortened
RIDGE = 1e-6  # keeps the metric positive in spite of rounding
TINY = 1e-30


def newton_schulz_steps(least: float) -> Iterator[tuple[float, float]]:
    """The `a` and `b` of the maps `a * x - b * x**3` that take all of `[least, 1]` to 1 soonest."""
    while least < 0.995:
        gain = (3 / (1 + least + least**2)) ** 0.5
        yield 1.5 * gain, 0.5 * gain**3
        least = 1.5 * gain * least - 0.5 * (gain * least) ** 3


def _total(product: Tensor) -> Tensor:
    return product.sum((-2, -1), keepdim=True).clamp(min=TINY)


def _projection(covariance: Tensor, metric: Tensor) -> Tensor:
    """`[heads, size, FEATURES]`, with which distances are nearly those under the metric.

    The covariance turns arbitrary directions towards the strongest. Newton-Schulz steps then make them orthonormal
    under the metric. Unlike an eigensolver they are only products, so no device waits or leaves its matrix units.
    """
    size, device = metric.shape[1], metric.device
    numbers = torch.arange(size * FEATURES, dtype=torch.int32, device=device).view(size, FEATURES)
    directions = covariance @ ((numbers * numbers % 8191).float() / 8191 - 0.5)
    ridge = RIDGE * metric.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    both = torch.cat([directions, torch.addcmul(metric @ directions, ridge, directions)], 1)
    both *= _total(both[:, :size] * both[:, size:]).rsqrt()
    for a, b in newton_schulz_steps(WEAKEST):
        both = torch.baddbmm(both, both, both[:, :size].mT @ both[:, size:], beta=a, alpha=-b)
    return both[:, size:]


def _features_of_heads(positions: Tensor, metric: Tensor, *given: Tensor) -> list[Tensor]:
    size, sides = metric.shape[1], [x.to(working_dtype(x)).contiguous() for x in given]
    sample = without_outliers(torch.stack([x.index_select(1, positions) for x in sides], 1))
    means = sample.mean(2, keepdim=True)
    sample -= means
    scales = _total(sample.square()).rsqrt()  # so that the sides weigh alike, whatever their units
    joint = (sample * scales).transpose(1, 2).flatten(2)
    covariance = joint.mT @ joint
    of_keys = covariance[:, :size, :size]
    metric = metric / _total(metric * of_keys)
    if len(sides) == 2:
        # Constant queries would get a boundless weight, whose ridge would swamp the keys' metric.
        overlap = _total(of_keys * covariance[:, size:, size:])
        for_queries = of_keys * (QUERY_WEIGHT / overlap * (overlap > TINY))
        metric = pad(metric, (0, size, 0, size)) + pad(for_queries, (size, 0, size, 0))
    weights = (_projection(covariance, metric).unflatten(1, (-1, size)) * scales).to(sides[0].dtype)
    features = torch.baddbmm(-(means @ weights.float()).sum(1).to(weights.dtype), sides[0], weights[:, 0])
    if len(sides) == 2:
        features.baddbmm_(sides[1], weights[:, 1])
    usual = (1 + QUERY_WEIGHT * (len(sides) - 1)) / len(positions)  # the mean squared length, by the scales above
    features *= torch.linalg.vector_norm(features, dim=2, keepdim=True).square_().add_(SOFTENING * usual).rsqrt_()
    return [features.nan_to_num_(0, 0, 0).to(given[0].dtype)]


def token_features(x: Tensor, query: Tensor | None, members: Tensor, metric: Tensor) -> Tensor:
    """`[batch, heads, tokens, FEATURES]`, whose distances are softened cosine distances of `x` under `metric`.

    The mean and the strongest directions are those of the tokens at `members`. If `x` are keys whose order `query`
    will take, tokens are also told apart by their queries. A head that looks up another token's content needs that.
    """
    sides = (x,) if query is None else (x, query)
    sample = spaced(members, len(members), x.device)
    return by_heads(functools.partial(_features_of_heads, sample), metric, *sides, parts=parts_for(x))[0]


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:3], FEATURES))


register_step("token_features", token_features, _fake)

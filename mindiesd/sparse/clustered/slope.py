"""The slope is linear in the query, and would throw one that dwarfs the others out of the values' range."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._registry import fake_like_first, register_step

MOST_LENGTHS = 8  # how many times as long as usual a query may be before the slope is scaled down


def limit_slope(slope: Tensor, lengths: Tensor, metric: Tensor) -> Tensor:
    """The queries' `lengths`, `[batch, key heads, tokens]`, and their second moment, `metric`, are constants."""
    usual = metric.diagonal(dim1=2, dim2=3).sum(2).sqrt()
    return (slope * (MOST_LENGTHS * usual / lengths.amax(2)).nan_to_num(1).clamp(max=1)[..., None, None]).contiguous()


def _backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    return {"slope": torch.ops.mindiesd_internal.limit_slope(grads[0], a["lengths"], a["metric"])}


register_step("limit_slope", limit_slope, fake_like_first, _backward)

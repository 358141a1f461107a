"""How far apart two tokens are: by the scores that the other side of attention gives them. Tensors are BNSD."""

import torch
from torch import Tensor

from ..._attention.groups import by_heads
from ..._registry import register_step
from ..._registry.gradients import by_recomputation

_SAMPLE = 1021  # a prime, so that it keeps in step with no grid
_MOST_LENGTHS = 4  # a token counts as at most this many times as long as the mean


def spaced(members: Tensor) -> Tensor:
    count, size = members.shape[0], torch.sym_min(members.shape[0], _SAMPLE)
    places = (torch.arange(size, dtype=torch.float32, device=members.device) + 0.5) * count / size
    return members.index_select(0, places.long().clamp(max=count - 1))


def without_outliers(sample: Tensor) -> Tensor:
    """In float32. One NaN must not spoil a whole head, and nor must one huge token."""
    sample = sample.float().nan_to_num(0, 0, 0)
    lengths = clipped = torch.linalg.vector_norm(sample, dim=-1, keepdim=True).clamp(min=1e-15)
    for _ in range(2):  # a huge token also raises the first mean
        clipped = lengths.minimum(_MOST_LENGTHS * clipped.mean(-2, keepdim=True))
    return sample * (clipped / lengths)


def _second_moment(x: Tensor, positions: Tensor, mean_weight: float) -> Tensor:
    axis = -3 if x.stride(-3) < x.stride(-2) else -2  # the NPU would first copy a view that is out of order
    sample = without_outliers(x.transpose(axis, -2).index_select(axis, positions).transpose(axis, -2)).contiguous()
    if mean_weight != 1:
        sample = sample - sample.mean(-2, keepdim=True) * (1 - mean_weight**0.5)
    return sample.mT @ sample / sample.shape[-2]


def score_metric(x: Tensor, members: Tensor, mean_weight: float) -> Tensor:
    """`[batch, heads, size, size]`: with it, `d @ metric @ d` is the mean square of the scores that `x` gives `d`.

    Only the tokens at `members` count, and their mean counts `mean_weight` times.
    """
    positions = spaced(members)
    return by_heads(lambda heads: [_second_moment(heads, positions, mean_weight)], x)[0]


def _formula(x: Tensor, members: Tensor, mean_weight: float) -> Tensor:
    return _second_moment(x, spaced(members), mean_weight)


def _fake(x: Tensor, members: Tensor, mean_weight: float) -> Tensor:
    return x.new_empty((*x.shape[:2], x.shape[3], x.shape[3]), dtype=torch.float32)


register_step("score_metric", score_metric, _fake, by_recomputation(_formula))

"""How far apart two tokens are: by the scores that the other side of attention gives them. Tensors are BNSD."""

import torch
from torch import Tensor

from ..._attention.groups import by_heads
from ..._registry import register_step
from ..._registry.gradients import by_recomputation

SAMPLE = 1021  # a prime, so that it keeps in step with no grid
MOST_LENGTHS = 4  # a token counts as at most this many times as long as the mean


def spaced(members: Tensor | None, count: int, device: torch.device) -> Tensor:
    size = torch.sym_min(count, SAMPLE)
    # Exact, so that every device takes the same tokens, and in 32 bits, which the NPU divides on its vector cores.
    odd, twice = torch.arange(1, 2 * size, 2, dtype=torch.int32, device=device), 2 * size
    places = odd * (count // twice) + odd * (count % twice) // twice
    return places if members is None else members.index_select(0, places)


def without_outliers(sample: Tensor) -> Tensor:
    """In float32. One NaN must not spoil a whole head, and nor must one huge token."""
    sample = sample.float().nan_to_num(0, 0, 0)
    lengths = clipped = torch.linalg.vector_norm(sample, dim=-1, keepdim=True).clamp(min=1e-15)
    for _ in range(2):  # a huge token also raises the first mean
        clipped = lengths.minimum(MOST_LENGTHS * clipped.mean(-2, keepdim=True))
    return sample * (clipped / lengths)


def _second_moment(x: Tensor, positions: Tensor, mean_weight: float) -> Tensor:
    axis = -3 if x.stride(-3) < x.stride(-2) else -2  # the NPU would first copy a view that is out of order
    sample = without_outliers(x.transpose(axis, -2).index_select(axis, positions).transpose(axis, -2)).contiguous()
    if mean_weight != 1:
        sample = sample - sample.mean(-2, keepdim=True) * (1 - mean_weight**0.5)
    return sample.mT @ sample / sample.shape[-2]


def score_metric(x: Tensor, members: Tensor | None, count: int, mean_weight: float) -> Tensor:
    """`[batch, heads, size, size]`: with it, `d @ metric @ d` is the mean square of the scores that `x` gives `d`.

    It reads `count` tokens: those at `members`, or else the first. Their mean counts `mean_weight` times.
    """
    positions = spaced(members, count, x.device)
    return by_heads(lambda heads: [_second_moment(heads, positions, mean_weight)], x)[0]


def _formula(x: Tensor, members: Tensor | None, count: int, mean_weight: float) -> Tensor:
    return _second_moment(x, spaced(members, count, x.device), mean_weight)


def _fake(x: Tensor, members: Tensor | None, count: int, mean_weight: float) -> Tensor:
    return x.new_empty((*x.shape[:2], x.shape[3], x.shape[3]), dtype=torch.float32)


register_step("score_metric", score_metric, _fake, by_recomputation(_formula))

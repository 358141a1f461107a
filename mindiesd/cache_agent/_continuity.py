"""Tells from a block's input whether a call belongs to the request that the block last served."""

import weakref
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import normalize

from .._torch import tree_leaves

_TOKENS, _CHANNELS, _LEAST_VALUES = 64, 256, 32
# A flow's next step keeps a correlation of 0.89 even in a run of four steps. Other noise has none.
_LEAST_CORRELATION, _LEAST_DEEP_CORRELATION, _LARGEST_FALL = 0.85, 0.25, 0.5


def has_other_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def floats_to_judge(arguments: Any) -> list[Tensor]:
    """The floating-point tensors, unless the first, which is the input, cannot be read or has too few values."""
    found = [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.is_floating_point()]
    return [] if any(type(x) is not Tensor or x.is_meta or x.numel() < _LEAST_VALUES for x in found[:1]) else found


def sample_of(x: Tensor) -> Tensor:
    """Some of its values on the host, as `[tokens, channels]`. This waits for the device."""
    x = x.detach().squeeze()[..., None]
    x = x.movedim(max(range(max(1, x.dim() - 2)), key=x.size), 0)  # tokens are the longest axis but the channels'
    x = x[:: -(-len(x) // _TOKENS)].flatten(1)
    return x[:, :: -(-x.shape[1] // _CHANNELS)].float().cpu().nan_to_num(0, 0, 0).double()


class History:
    """What one block has been given in this run."""

    def __init__(self, sample: Tensor, tensors: list[Tensor], is_deep: bool) -> None:
        self._first = self._last = sample
        self._tensors, self._is_deep, self._correlation = [*map(weakref.ref, tensors)], is_deep, -1.0

    def continues_with(self, sample: Tensor, tensors: list[Tensor]) -> bool:
        """A new request brings other noise, or with the same seed it goes back to the run's first input."""
        # What all tokens share, such as a bias or a step's modulation, says nothing about the request.
        new, old = (normalize(x - x.mean(0), dim=0, eps=1e-30) for x in (sample, self._last))
        sums = (new * old, new * new, old * old, (sample - self._first).abs(), (sample - self._last).abs())
        shared, *sizes, to_first, to_last = torch.stack(sums).sum((1, 2)).tolist()
        # A new request would have made new tensors. A deeper block's input, or a shard, need not change at all.
        is_repeat = [id(x()) for x in self._tensors] == [*map(id, tensors)]
        goes_back = 10 * to_first < to_last or not (to_first or is_repeat or self._is_deep or has_other_ranks())
        least = _LEAST_DEEP_CORRELATION if self._is_deep else _LEAST_CORRELATION
        if has_other_ranks():
            # Ranks that decide differently hang in the block's collectives. A sampler that adds noise passes through
            # any fixed bar, each shard at its own step, but its correlation does not fall until the next request.
            least = self._correlation - _LARGEST_FALL
        self._last, self._correlation = sample, shared / max(sizes) if any(sizes) else 1.0
        return not any(sizes) or (self._correlation > least and not goes_back)

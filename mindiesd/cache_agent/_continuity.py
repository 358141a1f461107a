"""Tells from a block's input whether a call belongs to the request that the block last served."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .._torch import tree_leaves

_TOKENS, _CHANNELS, _LEAST_VALUES = 64, 256, 32
# A flow's next step keeps a correlation of 0.89 even in a run of four steps. Other noise has none.
_LEAST_CORRELATION, _LEAST_LENIENT_CORRELATION = 0.85, 0.25


def first_float(arguments: Any) -> Tensor | None:
    """The first floating-point tensor, unless it has too few values to judge by."""
    x = next((x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.is_floating_point()), None)
    return None if x is None or x.is_meta or x.numel() < _LEAST_VALUES else x


def sample_of(x: Tensor) -> Tensor:
    """Some of its values on the host, as `[tokens, channels]`. This waits for the device."""
    x = x.detach().squeeze()[..., None]
    x = x.movedim(max(range(max(1, x.dim() - 2)), key=x.size), 0)  # tokens are the longest axis but the channels'
    x = x[:: -(-len(x) // _TOKENS)].flatten(1)
    return x[:, :: -(-x.shape[1] // _CHANNELS)].float().cpu().nan_to_num(0, 0, 0).double()


def _standardised(sample: Tensor) -> Tensor:
    """What all tokens share, such as a bias or a step's modulation, says nothing about the request."""
    return normalize(sample - sample.mean(0), dim=0, eps=1e-30)


def continues(sample: Tensor, first: Tensor, last: Tensor, lenient: bool) -> bool:
    """A new request brings other noise, or with the same seed it goes back to the run's `first` input.

    `lenient` is for a deeper block or one rank's shard, whose input may change a lot, or not at all.
    """
    new, old = _standardised(sample), _standardised(last)
    sums = (new * old, new * new, old * old, (sample - first).abs(), (sample - last).abs())
    shared, *sizes, to_first, to_last = torch.stack(sums).sum((1, 2)).tolist()
    goes_back = 10 * to_first < to_last or not (to_first or lenient)
    least = _LEAST_LENIENT_CORRELATION if lenient else _LEAST_CORRELATION
    return not any(sizes) or (shared > least * max(sizes) and not goes_back)

"""Keeps an MXFP8 weight's scales in cuBLAS's layout, for as long as no change to them can go unseen."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import version_of

_kept, _shared = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def find(scale: Tensor) -> Tensor | None:
    version, tiles = _kept.get(scale, (None, None))
    return tiles if version == version_of(scale) else None


def keep(scale: Tensor, tiles: Tensor) -> None:
    if scale not in _shared and (version := version_of(scale)) is not None:
        _kept[scale] = version, tiles


def forget(scale: Tensor) -> None:
    """After a write within `__torch_dispatch__`, where torch counts no versions."""
    _kept.pop(scale, None)
    if scale.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _shared[scale] = True  # the graph may write again at any time


def shared(scale: Tensor) -> Tensor:
    """For scales that other code gets too. Its writes through `.data` or a collective would count no version either."""
    _kept.pop(scale, None)
    _shared[scale] = True
    return scale

"""RainFusion's token order: 8x8 windows within each frame, and context tokens last."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .geometry import Clip, Geometry, count_blocks, filler_after

WINDOW = 8


class TokenOrder(NamedTuple):
    source: Tensor  # the original position of each new position
    destination: Tensor  # its inverse
    protected: Tensor  # per block: it attends to everything, and everything attends to it


def _clip_order(clip: Clip, device: torch.device) -> Tensor:
    frames = torch.arange(clip.start, clip.stop, device=device).view(clip.frames, clip.height, clip.width)
    rows, columns = clip.height // WINDOW, clip.width // WINDOW
    height, width = rows * WINDOW, columns * WINDOW
    windows = frames[:, :height, :width].reshape(clip.frames, rows, WINDOW, columns, WINDOW).transpose(2, 3)
    parts = (windows, frames[:, height:], frames[:, :height, width:])
    order = torch.cat([part.flatten(1) for part in parts], dim=1)
    if (height, width) != (clip.height, clip.width):
        order[0] = frames[0].flatten()
    return order.flatten()


def _compute(geometry: Geometry, device: torch.device) -> TokenOrder:
    """Works on the device, because a copy from the host would synchronise."""
    tokens, block, protect_first_frame, clips = geometry
    positions = torch.arange(tokens, device=device)
    gaps = zip([0, *(clip.stop for clip in clips)], [*(clip.start for clip in clips), tokens], strict=True)
    context = torch.cat([positions[start:stop] for start, stop in gaps])
    protected = torch.zeros(geometry.blocks, dtype=torch.bool, device=device)
    pieces, placed = [], 0
    for clip in clips:
        if protect_first_frame:
            protected[placed // block :][: count_blocks(clip.height * clip.width, block)].fill_(True)
        placed += clip.stop - clip.start
        taken = len(context) if clip is clips[-1] else filler_after(clip, block)
        if taken:
            protected[placed // block : count_blocks(placed + taken, block)].fill_(True)
        pieces += [_clip_order(clip, device), context[:taken]]
        context, placed = context[taken:], placed + taken
    source = torch.cat(pieces)
    return TokenOrder(source, torch.empty_like(source).scatter_(0, source, positions), protected)


@functools.lru_cache(maxsize=64)
def _cached(geometry: Geometry, device: torch.device, stream: int | None) -> TokenOrder:
    return _compute(geometry, device)


def token_order(geometry: Geometry, device: torch.device) -> TokenOrder:
    """Computed once per geometry and stream. The result is shared, so do not write to it."""
    if device.type == "cpu":
        return _cached(geometry, device, None)
    runtime = torch.get_device_module(device)
    # A captured graph must own what it reads, and fills it only when replayed.
    if runtime.is_current_stream_capturing():
        return _compute(geometry, device)
    return _cached(geometry, device, runtime.current_stream(device).stream_id)

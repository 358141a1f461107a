"""RainFusion's token order: 8x8 windows within each frame, and context tokens last."""

from typing import Any

import torch
from torch import Tensor

from ..._attention.constants import Constants
from ..._attention.geometry import Clip, Geometry, filler_after
from ..._attention.reorder import TokenOrder
from ..._attention.tables import count_blocks
from ..._registry import register_step

WINDOW = 8


def window_order(geometry: Geometry, protect_first_frame: bool, device: torch.device) -> TokenOrder:
    """It is an operator, which keeps its cache out of torch.compile's sight."""
    clips = geometry.clips
    source, protected = torch.ops.mindiesd_internal.window_order(
        tokens=geometry.tokens,
        starts=[clip.start for clip in clips],
        frames=[clip.frames for clip in clips],
        heights=[clip.height for clip in clips],
        widths=[clip.width for clip in clips],
        block=geometry.block,
        protect_first_frame=protect_first_frame,
        device=device,
    )
    return TokenOrder(source, protected)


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


def _compute(geometry: Geometry, protect_first_frame: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Works on the device, because a copy from the host would synchronise."""
    tokens, block, clips = geometry.tokens, geometry.block, geometry.clips
    context = geometry.context_of(torch.arange(tokens, device=device))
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
    return torch.cat(pieces).int(), protected


_orders = Constants(_compute, most=64)


def _window_order(
    tokens: int,
    starts: list[int],
    frames: list[int],
    heights: list[int],
    widths: list[int],
    block: int,
    protect_first_frame: bool,
    device: torch.device,
) -> tuple[Tensor, ...]:
    """It returns copies, because a compiled graph may reuse their memory."""
    geometry = Geometry(tokens, block, tuple(map(Clip, starts, frames, heights, widths)))
    return tuple(x.clone() for x in _orders(geometry, protect_first_frame, device))


def _fake(tokens: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, block, _, device = arguments
    source = torch.empty(tokens, dtype=torch.int32, device=device)
    return source, source.new_empty(count_blocks(tokens, block), dtype=torch.bool)


register_step("window_order", _window_order, _fake)

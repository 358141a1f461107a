"""Where one forward call's image and text tokens lie, and sparse attention over such a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...layers.sparse import sparse_attention

Grid = tuple[int, int, int]  # frames, height, width


@dataclass(frozen=True)
class Layout:
    """Grids follow each other, with the text before or after them all.

    Sizes are held as tensors' shapes. torch.compile makes those symbolic once they vary, whereas it would compile
    again for every new value of an integer, and so for every prompt.
    """

    grids: tuple[Tensor, ...]  # each is [frames, height, width, 0]
    text_first: bool = False
    loose_tokens: int = 0  # with the text first: the tokens after the last grid
    unpadded: tuple[Tensor, ...] | None = None  # each sample's positions that are not padding; None if all are real
    accounts_for_mask: bool = False  # the model hands attention a mask, and `unpadded` says the same


def as_shapes(grids: Sequence[Grid], device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.empty(*grid, 0, device=device) for grid in grids)


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: dict[str, Any]) -> Tensor:
    """Tensors are BSND. Padding gives zeros: no layer attends to it, so it never reaches the model's output."""
    if layout.unpadded is None:
        return _attend_without_padding(q, k, v, layout, options)
    samples = []
    for sample, positions in enumerate(layout.unpadded):
        positions = positions.to(q.device)
        real_q, real_k, real_v = (x[sample : sample + 1].index_select(1, positions) for x in (q, k, v))
        out = _attend_without_padding(real_q, real_k, real_v, layout, options)
        samples.append(out.new_zeros(1, *q.shape[1:]).index_copy_(1, positions, out))
    return torch.cat(samples) if len(samples) > 1 else samples[0]


def _attend_without_padding(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: dict[str, Any]) -> Tensor:
    sizes = [grid.shape[0] * grid.shape[1] * grid.shape[2] for grid in layout.grids]
    start = q.shape[1] - sum(sizes) - layout.loose_tokens if layout.text_first else 0
    spans = []
    for index, grid in enumerate(layout.grids):
        spans.append({"start": start, "latent_shape": grid.shape[:3]})
        start = start + sizes[index]
    # BSND saves diffusers a copy of the result, but with several samples torch.compile would fix the token count.
    input_layout, axis = ("BSND", 1) if q.shape[0] == 1 else ("BNSD", 2)
    return sparse_attention(
        q.transpose(1, axis),
        k.transpose(1, axis),
        v.transpose(1, axis),
        input_layout=input_layout,
        sparse_type="rf_v2",
        video_spans=spans,
        protect_first_frame=layout.grids[0].shape[0] > 1,  # an image is all first frame
        **options,
    ).transpose(1, axis)

"""Cuts a call of attention into pieces without padding, which the sparse methods can take, and joins their results."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._arguments import softmax_scale
from ..._attention.geometry import MAX_TOKENS, Geometry
from ..._torch import sdpa
from ...sparse import Clustered, Method, Problem, RainFusion
from ._attention import MASKED, Attention
from ._layout import Layout, geometry_of
from ._settings import METHODS, Settings

_HIDDEN = -9984.0  # many models hide a key by adding -10000, which bfloat16 rounds to this
_ROWS_PER_STEP = 8192  # of a mask, which may take gigabytes


Request = tuple[Method, Problem]


class Piece(NamedTuple):
    samples: slice
    geometry: Geometry
    real: Tensor | None = None  # the positions of the geometry's tokens, unless they are all there and in order
    padding: Tensor | None = None
    blind: Tensor | None = None  # the queries that see nothing, [tokens, 1]

    def operands(self, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
        own = (x[self.samples] for x in attention[:3])
        q, k, v = own if self.real is None else (x.index_select(2, self.real) for x in own)
        return q, k, v

    def request(self, attention: Attention, settings: Settings, sparsity: float) -> Request:
        rain = RainFusion(self.geometry.clips[0].frames > 1, settings.compensate)
        problem = Problem(self.geometry, self.geometry, sparsity, softmax_scale(attention.scale, attention.query))
        return Clustered() if settings.method == "clustered" else rain, problem


def _read_mask(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample: the keys that are seen, the queries that see them, and whether that is all the mask says."""
    seen = mask if mask.dtype == torch.bool else mask == 0
    keys, queries = seen.any(2).any(1), seen.any(3).any(1)
    parts = zip(seen.split(_ROWS_PER_STEP, 2), queries[:, None, :, None].split(_ROWS_PER_STEP, 2), strict=True)
    is_padding = torch.stack([(part == rows & keys[:, None, None]).flatten(1).all(1) for part, rows in parts]).all(0)
    if mask.is_floating_point():
        # A row that is hidden throughout by a finite number is not hidden at all.
        is_padding &= (seen | (mask <= _HIDDEN)).flatten(1).all(1) & queries.all(1)
    return keys, queries, is_padding & keys.any(1)


def _geometry(sequence: int, start: int, count: int, layout: Layout, settings: Settings) -> Geometry:
    block = min(settings.block_size, MAX_TOKENS)
    if not METHODS[settings.method].needs_grid:
        return geometry_of(sequence, block, start, ((1, 1, count),))
    geometry = geometry_of(sequence, block, start, layout.grids)
    if loose := count - sum(math.prod(clip[1:]) for clip in geometry.clips):
        warnings.warn(
            f"RainFusion keeps the last {loose} image tokens dense: their positions are no grid, or there is too "
            "little text to fill the blocks between the images",
            stacklevel=1,
        )
    return geometry


def cut(attention: Attention, layout: Layout | None, ranks: int, settings: Settings) -> list[Piece] | str:
    """Or the reason why the call must stay dense. A mask costs one wait for the device."""
    q, mask, needs_grid = attention.query, attention.attn_mask, METHODS[settings.method].needs_grid
    sequence = q.shape[2]
    start = None if layout is None else layout.start_in(sequence)
    if layout is None or start is None:
        start, layout = 0, Layout(0, sequence, 0)
    if needs_grid and not layout.grids:
        return "a sequence that does not match the model's grid"
    order = layout.undo_interleaving(sequence, ranks, q.device)
    whole = [Piece(slice(None), _geometry(sequence, start, layout.tokens, layout, settings), order)]
    if mask is None:
        return whole

    keys, queries, is_padding = _read_mask(mask)
    keys = keys if order is None else keys.index_select(1, order)
    counts = (part.sum(1) for part in (keys, keys[:, :start], keys[:, start : start + layout.tokens]))
    facts = torch.stack([is_padding.long(), queries.all(1).long(), *counts], 1).tolist()
    if not all(is_plain for is_plain, *_ in facts):
        return MASKED
    if any(inside < (layout.tokens if needs_grid else 1) for *_, inside in facts):
        return "padding within the image or video"
    if all(all_see and real == sequence for _, all_see, real, _, _ in facts):
        return whole
    # Unlike nonzero, sorting does not wait for the device. The NPU is slow to sort integers.
    real_first = (~keys).float().argsort(dim=1, stable=True)
    real_first = real_first if order is None else order[real_first]
    return [
        Piece(
            slice(None) if len(facts) == 1 else slice(sample, sample + 1),
            _geometry(real, before, inside, layout, settings),
            real_first[sample, :real],
            real_first[sample, real:] if real < sequence else None,
            None if all_see else ~queries[sample, :, None],
        )
        for sample, (_, all_see, real, before, inside) in enumerate(facts)
    ]


Attend = Callable[[Tensor, Tensor, Tensor, Request, bool], Tensor]


def attend_in_pieces(
    attention: Attention, pieces: list[Piece], settings: Settings, sparsity: float, attend: Attend
) -> Tensor:
    """The result lies in memory as the query does. Padded queries attend exactly, to the real keys."""
    tokens_first, results = attention.query.stride(1) < attention.query.stride(2), []
    axis = 1 if tokens_first else 2
    for piece in pieces:
        (q, k, v), request = piece.operands(attention), piece.request(attention, settings, sparsity)
        out = attend(q, k, v, request, tokens_first).transpose(axis, 2)
        if piece.real is not None:
            queries = attention.query[piece.samples]
            out = out.new_empty(queries.transpose(axis, 2).shape).index_copy_(axis, piece.real, out)
            if piece.padding is not None:
                padded = queries.index_select(2, piece.padding)
                exact = sdpa(padded, k, v, scale=request[1].scale, enable_gqa=q.shape[1] != k.shape[1])
                out = out.index_copy_(axis, piece.padding, exact.transpose(axis, 2))
        if piece.blind is not None:
            out = out.masked_fill(piece.blind[None, None].transpose(axis, 2), 0)
        results.append(out)
    return (torch.cat(results) if len(results) > 1 else results[0]).transpose(axis, 2)

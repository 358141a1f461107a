"""Cuts a call of attention into pieces without padding, which the sparse methods can take, and joins their results."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..._arguments import softmax_scale
from ..._attention.dense import dense_attention
from ..._attention.geometry import MAX_TOKENS, Geometry
from .call import MASKED, AttentionCall
from .layout import Layout, geometry_of
from .policy import Dense, Settings

_HIDDEN = -9984.0  # many models hide a key by adding -10000, which bfloat16 rounds to this
_ROWS_PER_STEP = 8192  # of a mask, which may take gigabytes


class Tokens(NamedTuple):
    geometry: Geometry  # without clips, the tokens are attended exactly
    positions: Tensor | slice = slice(None)

    def of(self, x: Tensor) -> Tensor:
        return x.index_select(2, self.positions) if isinstance(self.positions, Tensor) else x[:, :, self.positions]


class Piece(NamedTuple):
    queries: Tokens
    keys: Tokens
    samples: slice = slice(None)
    padding: Tensor | None = None  # the positions of the other queries
    blind: Tensor | None = None  # the queries that see nothing, [tokens, 1]

    @property
    def is_sparse(self) -> bool:
        return bool(self.queries.geometry.clips and self.keys.geometry.clips)

    @property
    def sizes(self) -> tuple[int, int]:
        """The queries and the keys that are neither text nor padding."""
        return self.queries.geometry.video_tokens, self.keys.geometry.video_tokens

    def operands(self, call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (x[self.samples] for x in call[:3])
        return self.queries.of(q), self.keys.of(k), self.keys.of(v)

    def pairs(self, call: AttentionCall) -> int:
        samples = len(range(len(call.query))[self.samples])
        return samples * call.query.shape[1] * self.queries.geometry.blocks * self.keys.geometry.blocks


def cut(call: AttentionCall, layout: Layout | None, ranks: int, settings: Settings) -> list[Piece] | Dense:
    """A mask, or the offsets of packed samples, cost one wait for the device."""
    queries, keys = call.query.shape[2], call.key.shape[2]
    layout = layout or Layout(0, queries, 0)
    if settings.sparse_method().needs_grid and not (layout.grids and layout.text_in(queries) and queries == keys):
        return Dense("a sequence that does not match the model's grid")
    if call.segments is not None:
        pieces = _cut_segments(call, layout, settings)
    else:
        order = layout.undo_interleaving(queries, ranks, call.query.device) if queries == keys else None
        pieces = [_piece(queries, keys, layout, settings, *[slice(None) if order is None else order] * 2)]
    if not any(piece.is_sparse for piece in pieces):
        return Dense("samples that are short, or mostly text")
    return pieces if call.mask is None else _cut_padding(call.mask, pieces[0], layout, settings)


def _geometry(tokens: int, before: int, after: int, layout: Layout, settings: Settings) -> Geometry:
    block, video = min(settings.block_size, MAX_TOKENS), tokens - before - after
    if video <= 0:
        return Geometry(tokens, block, ())
    if not settings.sparse_method().needs_grid:
        return geometry_of(tokens, block, before, ((1, 1, video),))
    geometry = geometry_of(tokens, block, before, layout.grids)
    if loose := video - geometry.video_tokens:
        warnings.warn(
            f"RainFusion keeps the last {loose} image tokens dense: their positions are no grid, or there is too "
            "little text to fill the blocks between the images",
            stacklevel=1,
        )
    return geometry


def _piece(queries: int, keys: int, layout: Layout, settings: Settings, *positions: Tensor | slice) -> Piece:
    text = layout.text_in(queries) or (0, 0), layout.text_in_keys(queries, keys)
    if min(queries, keys) < settings.min_tokens:
        text = (queries, 0), (keys, 0)
    sides = zip((queries, keys), text, positions, strict=True)
    return Piece(*(Tokens(_geometry(count, *ends, layout, settings), where) for count, ends, where in sides))  # type: ignore[arg-type]


def _cut_segments(call: AttentionCall, layout: Layout, settings: Settings) -> list[Piece]:
    q_ends, k_ends = cast(Any, call.segments)
    if isinstance(q_ends, Tensor) and isinstance(k_ends, Tensor):
        q_ends, k_ends = torch.stack([q_ends, k_ends]).tolist()
    # Queries after the last sample see no keys.
    q_spans = itertools.pairwise([0, *q_ends, call.query.shape[2]])
    k_spans = itertools.pairwise([0, *k_ends, k_ends[-1]])
    spans = [(slice(*q), slice(*k)) for q, k in zip(q_spans, k_spans, strict=True) if q[1] > q[0]]
    return [_piece(q.stop - q.start, k.stop - k.start, layout, settings, q, k) for q, k in spans]


def _read_mask(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns for each sample the keys that are seen, the queries that see them, and whether that is all it says."""
    seen = mask if mask.dtype == torch.bool else mask == 0
    keys, queries = seen.any(2).any(1), seen.any(3).any(1)
    parts = zip(seen.split(_ROWS_PER_STEP, 2), queries[:, None, :, None].split(_ROWS_PER_STEP, 2), strict=True)
    is_padding = torch.stack([(part == rows & keys[:, None, None]).flatten(1).all(1) for part, rows in parts]).all(0)
    if mask.is_floating_point():
        # A row that is hidden throughout by a finite number is not hidden at all.
        is_padding &= (seen | (mask <= _HIDDEN)).flatten(1).all(1) & queries.all(1)
    return keys, queries, is_padding & keys.any(1)


def _cut_padding(mask: Tensor, whole: Piece, layout: Layout, settings: Settings) -> list[Piece] | Dense:
    (geometry, order), needs_grid = whole.keys, settings.sparse_method().needs_grid
    start = geometry.clips[0].start
    stop = start + layout.tokens if needs_grid else geometry.clips[0].stop
    keys, queries, is_padding = _read_mask(mask)
    keys = keys.index_select(1, order) if isinstance(order, Tensor) else keys
    counts = (part.sum(1) for part in (keys[:, :start], keys[:, start:stop], keys[:, stop:]))
    facts = torch.stack([is_padding.long(), queries.all(1).long(), *counts], 1).tolist()
    if not all(is_plain for is_plain, *_ in facts):
        return Dense(MASKED)
    if any(inside < (stop - start if needs_grid else 1) for *_, inside, _ in facts):
        return Dense("padding within the image or video")
    if all(all_see and sum(real) == geometry.tokens for _, all_see, *real in facts):
        return [whole]
    # Unlike nonzero, sorting does not wait for the device. The NPU is slow to sort integers.
    real_first = (~keys).float().argsort(dim=1, stable=True)
    real_first, pieces = order[real_first] if isinstance(order, Tensor) else real_first, []
    for sample, (_, all_see, before, inside, after) in enumerate(facts):
        count = before + inside + after
        real = Tokens(_geometry(count, before, after, layout, settings), real_first[sample, :count])
        piece = whole._replace(keys=real, blind=None if all_see else ~queries[sample, :, None])
        if whole.queries.geometry.tokens == geometry.tokens:  # the padded keys' own queries are padding too
            padding = real_first[sample, count:] if count < geometry.tokens else None
            piece = piece._replace(queries=real, padding=padding)
        pieces.append(piece if len(facts) == 1 else piece._replace(samples=slice(sample, sample + 1)))
    return pieces


def has_tokens_first(call: AttentionCall) -> bool:
    return call.query.stride(1) < call.query.stride(2)


def join(call: AttentionCall, pieces: list[Piece], results: Iterable[Tensor]) -> Tensor:
    """The whole result lies in memory as the query does. Padded queries attend exactly, to the real keys."""
    axis, parts = 1 if has_tokens_first(call) else 2, []
    for piece, result in zip(pieces, results, strict=True):
        out, positions = result.transpose(axis, 2), piece.queries.positions
        if isinstance(positions, Tensor):
            q, k, v = (x[piece.samples] for x in call[:3])
            out = out.new_empty(q.transpose(axis, 2).shape).index_copy_(axis, positions, out)
            if piece.padding is not None:
                operands = q.index_select(2, piece.padding), piece.keys.of(k), piece.keys.of(v)
                exact = dense_attention(*operands, scale=softmax_scale(call.scale, q))
                out = out.index_copy_(axis, piece.padding, exact.transpose(axis, 2))
        if piece.blind is not None:
            out = out.masked_fill(piece.blind[None, None].transpose(axis, 2), 0)
        parts.append(out)
    return (torch.cat(parts, 0 if call.segments is None else axis) if len(parts) > 1 else parts[0]).transpose(axis, 2)

"""A module that calls attention: whether a call of it is sparse, and how sparse."""

import itertools
import math
import weakref
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._attention.tables import count_blocks
from ..._torch import current_autograd_node, has_storage, version_of
from ...sparse import attend_sparsely
from ...utils import ModelExecError
from ._attention import Attention
from ._errors import measure
from ._layout import Layout
from ._pieces import Piece, Request, attend_in_pieces, cut
from ._report import Tally
from ._runs import DENSE_STEP
from ._steps import UNKNOWN, Step

if TYPE_CHECKING:
    from ._denoiser import Denoiser

_PLANNED = "the plan"


class Call(NamedTuple):
    """What a model's forward call tells its layers."""

    step: Step = Step()
    layout: Layout | None = None
    cuts: dict[Any, Any] | None = None  # so that a mask which the layers share is read once


class Ticketed:
    """A compiled graph refers to these objects by a tensor, so that one graph serves all of a model's layers."""

    _numbers = itertools.count()
    _holders: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        number = self.number = next(self._numbers)
        with torch.inference_mode(False):  # a backward pass may save it
            self._holders[number], self.ticket = self, torch.tensor([number], device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Ticketed.__init__(self)

    @staticmethod
    def holder_of(ticket: Tensor | int) -> Any:
        holder = Ticketed._holders.get(int(ticket))
        if holder is None:
            raise ModelExecError("this compiled graph has outlived its sparse model: call remove() after backward()")
        return holder


def count_pairs(query_shape: Any, keys: int, block: int) -> int:
    return math.prod(query_shape[:-2]) * count_blocks(query_shape[-2], block) * count_blocks(keys, block)


def pairs_in(pieces: list[Piece], query: Tensor) -> int:
    samples = range(len(query))
    return sum(len(samples[piece.samples]) * query.shape[1] * piece.geometry.blocks**2 for piece in pieces)


def plain_result(q: Tensor, k: Tensor, v: Tensor, request: Request, tokens_first: bool) -> Tensor:
    return attend_sparsely(q, k, v, *request, tokens_first=tokens_first)[0]


class Layer(Ticketed):
    def __init__(self, denoiser: "Denoiser", name: str, exclusion: str | None) -> None:
        super().__init__()
        self.denoiser, self.name, self.tally = denoiser, name, Tally()
        self.exclusion = exclusion  # why it is never sparse
        self.is_listed_dense = False
        self.sparsities: tuple[float | None, ...] = ()  # for equal parts of the schedule

    def sparsity_at(self, step: Step) -> float | str:
        """Or the reason why there is none."""
        if self.is_listed_dense or self.denoiser.has_dense_index(self):
            return "dense_layers"
        if not any(sparsity is not None for sparsity in self.sparsities):
            return _PLANNED
        if step.is_among(*self.denoiser.settings.dense_steps):
            return DENSE_STEP
        if step.total == UNKNOWN:
            sparsity = min(self.sparsities, key=lambda sparsity: -1 if sparsity is None else sparsity)
        else:
            sparsity = self.sparsities[step.number * len(self.sparsities) // step.total]
        return _PLANNED if sparsity is None else sparsity

    def attend(self, attention: Attention, route: str, call: Call, ranks: int, counts: bool = True) -> Tensor:
        """For a call that has no obstacle. Gradient checkpointing repeats calls, which are not counted again."""
        denoiser, settings, counts = self.denoiser, self.denoiser.settings, counts and current_autograd_node() is None
        given, attention = attention, attention.with_heads()
        q = attention.query
        is_short = q.shape[2] < settings.min_tokens or not q.numel()
        sparsity = (
            f"a sequence shorter than min_tokens={settings.min_tokens}" if is_short else self.sparsity_at(call.step)
        )
        if sparsity in (DENSE_STEP, _PLANNED) and any(self.sparsities):
            self._rehearse(attention, call, ranks)
        pieces = sparsity if isinstance(sparsity, str) else self._cut(attention, call, ranks)
        if isinstance(pieces, str) or isinstance(sparsity, str):
            if counts:
                self.count_dense(q.shape, q.shape[2], str(pieces))
            return given.densely(route)
        if denoiser.observer is not None:
            if counts:
                denoiser.observer.observe(self, call.step, attention, pieces)
            return given.densely(route)

        def counted(q: Tensor, k: Tensor, v: Tensor, request: Request, tokens_first: bool) -> Tensor:
            out, tables, _ = attend_sparsely(q, k, v, *request, tokens_first=tokens_first)
            found.append((tables.count_pairs(), measure(out, q, k, v, request[1].scale) if denoiser.measures else None))
            return out

        found: list[tuple[Tensor, Tensor | None]] = []
        out = attend_in_pieces(attention, pieces, settings, sparsity, counted if counts else plain_result)
        if counts:
            self.tally.count_sparse(q.shape[2], pairs_in(pieces, q), found)
            denoiser.runs.note(None)
        return out if given.query.dim() == 4 else out[:, 0]

    def count_dense(self, query_shape: Any, keys: int, reason: str) -> None:
        if current_autograd_node() is None:
            pairs = count_pairs(query_shape, keys, self.denoiser.settings.block_size)
            self.tally.count_dense(query_shape[-2], pairs, reason)
            self.denoiser.runs.note(reason)

    def _cut(self, attention: Attention, call: Call, ranks: int) -> list[Piece] | str:
        mask = attention.attn_mask
        if mask is None or call.cuts is None or not has_storage(mask) or version_of(mask) is None:
            return cut(attention, call.layout, ranks, self.denoiser.settings)
        identity = (mask.device, mask.data_ptr(), mask.dtype, mask.shape, mask.stride(), version_of(mask), ranks)
        if identity not in call.cuts:
            call.cuts.clear()
            # Holding the mask keeps its address from being used again.
            call.cuts[identity] = cut(attention, call.layout, ranks, self.denoiser.settings), mask
        return call.cuts[identity][0]

    @torch.no_grad()
    def _rehearse(self, attention: Attention, call: Call, ranks: int) -> None:
        """So that what the device refuses is refused now, and not when the dense steps are over."""
        q, rehearsed = attention.query, self.denoiser.rehearsed
        kind = (q.device, q.dtype, q.shape[3])
        if kind not in rehearsed:
            pieces = self._cut(attention, call, ranks)
            if not isinstance(pieces, str):
                sparsity = max(sparsity or 0.0 for sparsity in self.sparsities)
                attend_in_pieces(attention, pieces[:1], self.denoiser.settings, sparsity, plain_result)
                rehearsed.add(kind)

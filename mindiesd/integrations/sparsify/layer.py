"""The sparse layer, in which every way into attention ends. It knows no model, and looks nothing up."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._arguments import softmax_scale
from ..._attention.dense import dense_attention
from ..._torch import has_storage, version_of
from ...sparse import Method, Order, Problem, RainFusion, attend_sparsely
from ...sparse.attend import find_order
from .call import AttentionCall
from .estimates import measure
from .layout import Layout
from .orders import Branch
from .pieces import Piece, cut, has_tokens_first, join
from .policy import DENSE_STEP, PLANNED, UNKNOWN, Dense, Policy, Sparse, Step
from .report import LOCK, Tally


@dataclasses.dataclass
class Context:
    """What a host knows about one forward call of a model. It ends with that call."""

    step: Step = Step()  # noqa: RUF009
    layout: Layout | None = None
    branch: Branch | None = None  # where orders are kept, if they may be
    group: Any = None  # the processes over which Ulysses has spread the heads
    uneven_heads: int = 0  # as in Problem
    counts: bool = True  # gradient checkpointing repeats calls, which are not counted again
    shares_masks: Callable[[], bool] = bool  # whether masks of one shape are sure to be equal in all layers
    cuts: dict[Any, Any] = dataclasses.field(default_factory=dict)  # so that a shared mask is read once
    calls: Counter[Any] = dataclasses.field(default_factory=Counter)  # of each layer so far


@dataclasses.dataclass
class Peers:
    """What the layers of one model share."""

    depth: int = 0  # how many there probably are
    running_order: list["SparseLayer"] = dataclasses.field(default_factory=list)  # what dense_layers counts
    tried: set[Any] = dataclasses.field(default_factory=set)  # the kinds of operands that the device has accepted


class SparseLayer:
    def __init__(self, name: str, policy: Policy, peers: Peers | None = None, measures: bool = False) -> None:
        self.name, self.policy, self.peers, self.measures = name, policy, peers or Peers(), measures
        self.tally = Tally(policy.settings.block_size)

    def __call__(self, call: AttentionCall, context: Context, dense: Callable[[], Any]) -> Any:
        """Returns a BNSD tensor, or whatever `dense` does. That makes the original call, with its own arguments."""
        obstacle, tokens = call.obstacle(), call.query.shape[-2] if call.query.numel() else 0
        pieces: list[Piece] | Sparse | Dense
        pieces = decision = self.decide(tokens, context.step) if obstacle is None else Dense(obstacle)
        if not isinstance(decision, Dense):
            pieces = self._within_plan(self._cut(call, context))
            if not isinstance(pieces, Dense):
                return self.attend(call, context, pieces, decision.sparsity, dense)
        elif decision.reason in (DENSE_STEP, PLANNED) and any(self.policy.sparsities):
            self._try_early(call, context)
        if context.counts and isinstance(pieces, Dense):
            self.tally.count_dense(call.query.shape, call.key.shape[-2], pieces.reason)
        return dense()

    def decide(self, tokens: int, step: Step) -> Sparse | Dense:
        order = self.peers.running_order
        with LOCK:
            if self not in order and tokens >= self.policy.settings.min_tokens:
                order.append(self)
            return self.policy.decide(order.index(self) if self in order else UNKNOWN, step, tokens)

    def attend(
        self, call: AttentionCall, context: Context, pieces: list[Piece], sparsity: float, dense: Callable[[], Any]
    ) -> Any:
        """Makes a call that the policy has found sparse. Calibration overrides it."""
        return join(call, pieces, list(self._results(call, context, pieces, sparsity)))

    def problem(self, call: AttentionCall, context: Context, piece: Piece, sparsity: float) -> tuple[Method, Problem]:
        settings, queries, scale = self.policy.settings, piece.queries.geometry, softmax_scale(call.scale, call.query)
        method = settings.sparse_method()
        if isinstance(method, RainFusion):  # a single image would otherwise be protected whole
            method = dataclasses.replace(method, protect_first_frame=queries.clips[0].frames > 1)
        problem = Problem(queries, piece.keys.geometry, sparsity, scale, settings.precision)
        return method, problem._replace(group=context.group, uneven_heads=context.uneven_heads)

    def order(self, q: Tensor, k: Tensor, method: Method, problem: Problem, context: Context) -> Order:
        find = functools.partial(find_order, q, k, method, problem)
        if context.branch is None:
            return find()
        context.calls[self] += 1
        place, fit = (self, context.calls[self]), (problem.queries, problem.keys, q.shape, k.shape, q.device)
        return context.branch.order(place, fit, context.step.number, self.policy.settings.order_lifetime, find)

    def _results(self, call: AttentionCall, context: Context, pieces: list[Piece], sparsity: float) -> Iterator[Tensor]:
        kept, squares = [], []
        for piece in pieces:
            q, k, v = piece.operands(call)
            if not piece.is_sparse:
                kept.append(torch.tensor(piece.pairs(call), device="cpu"))
                yield dense_attention(q, k, v, scale=softmax_scale(call.scale, q))
                continue
            method, problem = self.problem(call, context, piece, sparsity)
            order = self.order(q, k, method, problem, context)
            result = attend_sparsely(q, k, v, method, problem, order, tokens_first=has_tokens_first(call))
            if context.counts:
                kept.append(result.tables.count_pairs())
                squares += [measure(result, q, k, v, problem)] if self.measures else []
            yield result.out
        if context.counts:
            self.tally.count_sparse(call.query.shape[2], sum(piece.pairs(call) for piece in pieces), kept, squares)

    def _within_plan(self, pieces: list[Piece] | Dense) -> list[Piece] | Dense:
        """The same sparsity gives another error at another size, so only dense attention is sure to keep the budget."""
        sizes = self.policy.sizes
        if sizes is None or isinstance(pieces, Dense) or all(sizes.cover(*x.sizes) for x in pieces if x.is_sparse):
            return pieces
        return Dense(f"another size than the plan's {sizes}: calibrate at this size")

    def _cut(self, call: AttentionCall, context: Context) -> list[Piece] | Dense:
        mask, ranks = call.mask, 1 if context.group is None else context.group.size()
        if mask is None or not has_storage(mask):
            return cut(call, context.layout, ranks, self.policy.settings)
        kind = (mask.device, mask.dtype, mask.shape, call.query.shape[2], context.layout, ranks)
        place = mask.data_ptr(), mask.stride(), version_of(mask)
        _, earlier, pieces = context.cuts.get(kind, [None] * 3)  # holding the mask keeps its address from other use
        if pieces is None or not ((place == earlier and place[2] is not None) or context.shares_masks()):
            pieces = cut(call, context.layout, ranks, self.policy.settings)
            context.cuts[kind] = mask, place, pieces
        return pieces

    @torch.no_grad()
    def _try_early(self, call: AttentionCall, context: Context) -> None:
        """What the device refuses is then refused now, and not when the dense steps are over."""
        kind = (call.query.device, call.query.dtype, call.query.shape[3])
        if kind not in self.peers.tried and not isinstance(pieces := self._cut(call, context), Dense):
            piece, sparsity = next(x for x in pieces if x.is_sparse), max(x or 0.0 for x in self.policy.sparsities)
            attend_sparsely(*piece.operands(call), *self.problem(call, context, piece, sparsity))
            self.peers.tried.add(kind)

"""Keeps a NaN or an infinity from passing between a query and a key that it does not see.

Fused kernels give a hidden key the weight 0, and 0 times NaN is NaN. So they get finite copies, and NaN is then put
wherever a non-finite number would have led. Nothing here waits for a device. Tensors are BNSD.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._registry import register_step
from ..tables import count_blocks, pieces
from .sdpa import filled, token_axis, trains, with_equal_heads

_ops = torch.ops.mindiesd_internal
_MASK_ENTRIES_PER_STEP = 2**26


def causal_spans(q: Tensor, k: Tensor, offset: int) -> Tensor:
    """Spans are int64 `[2, queries]`: the first key that each query may see, and the one after its last."""
    stops = torch.arange(offset + 1, offset + 1 + q.shape[2], device=q.device).clamp(0, k.shape[2])
    return torch.stack([torch.zeros_like(stops), stops])


def visible(mask: Tensor) -> Tensor:
    return mask != -torch.inf if mask.is_floating_point() else mask


def has_non_finite(x: Tensor, axes: int | tuple[int, ...] = 3) -> Tensor:
    axis = token_axis(x) if axes == 3 else 2
    return ~x.detach().transpose(axis, 2).abs().amax(axes, keepdim=True).isfinite().transpose(axis, 2)


def without_hidden_keys(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All that is needed if every query sees the same keys."""
    if mask.shape[1] != 1:
        k, v = with_equal_heads(q, k), with_equal_heads(q, v)
    hidden = ~visible(mask).mT
    if trains(q):  # the gradient of a query that sees nothing is 0, whatever it holds
        q = filled(q, hidden.all(2, keepdim=True), 0)
    return q, filled(k, hidden, 0), filled(v, hidden, 0)


def _finite(x: Tensor) -> Tensor:
    axis = token_axis(x)
    return x.transpose(axis, 2).nan_to_num(0, 0, 0).transpose(axis, 2)


def without_leaks(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None
) -> Tensor:
    """`attend(q, k, v)` must let each query see the keys that both `mask` and `spans` allow."""
    out = attend(*(_apply(_MakeFinite, x) for x in (q, k, v)))
    return _apply(_Spoil, out, q, k, v, None if mask is None else mask.detach(), spans)


def _apply(function: Any, x: Tensor, *rest: Tensor | None) -> Tensor:
    if not trains(x):
        return function.forward(x, *rest)
    return (function if torch.compiler.is_compiling() else _WITH_TANGENTS[function]).apply(x, *rest)


class _MakeFinite(torch.autograd.Function):
    """The gradient passes unchanged: that of a value does not depend on the value."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return _finite(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Spoil(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None) -> Tensor:
        return filled(out, _ops.spoiled_results(q.detach(), k.detach(), v.detach(), mask, spans), torch.nan)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, spans = ctx.saved_tensors
        spoiled = _ops.spoiled_gradients(grad.detach(), q.detach(), k.detach(), v.detach(), mask, spans)
        stains = [torch.where(where, torch.nan, 0).to(grad.dtype) for where in spoiled]
        return _finite(grad), stains[0].expand_as(q), stains[1].expand_as(k), stains[2].expand_as(v), None, None


# Both pass their first tangent on. torch.compile would refuse a Function that says so.
_WITH_TANGENTS: dict[Any, Any] = {
    function: type(function.__name__, (function,), {"jvp": staticmethod(lambda ctx, tangent, *_: tangent.clone())})
    for function in (_MakeFinite, _Spoil)
}


class _Sight:
    """Carries boolean marks, `[batch, query heads, tokens, channels]`, between queries and the keys that they see."""

    def __init__(self, query: Tensor, key: Tensor, mask: Tensor | None, spans: Tensor | None) -> None:
        self.queries, self.keys, self.mask, self.spans = query.shape[2], key.shape[2], mask, spans

    def to_queries(self, marks: Tensor) -> Tensor:
        counts = marks.mT.float()
        if self.mask is not None:
            return torch.cat([torch.einsum("bnqk,bnck->bnqc", seen, counts) > 0 for _, seen in self._rows(visible)], 2)
        assert self.spans is not None
        so_far = torch.nn.functional.pad(counts.cumsum(3), (1, 0))
        return (so_far.index_select(3, self.spans[1]) > so_far.index_select(3, self.spans[0])).mT

    def to_keys(self, marks: Tensor) -> Tensor:
        counts = marks.mT.float()
        totals = counts.new_zeros(*counts.shape[:3], self.keys + (self.mask is None))
        if self.mask is not None:
            for rows, seen in self._rows(visible):
                totals += torch.einsum("bnqk,bncq->bnck", seen, counts[..., rows])
            return (totals > 0).mT
        assert self.spans is not None
        steps = totals.index_add_(3, self.spans[0], counts).index_add_(3, self.spans[1], -counts)
        return (steps.cumsum(3)[..., :-1] > 0).mT

    def spoiled_by_bias(self) -> Tensor | bool:
        if self.mask is None or not self.mask.is_floating_point():
            return False
        if self.spans is None:
            return ~(self.mask.amax(3, keepdim=True) < torch.inf)
        return torch.cat([bad.amax(3, keepdim=True) > 0 for _, bad in self._rows(lambda x: ~(x < torch.inf))], 2)

    def _rows(self, counts: Callable[[Tensor], Tensor]) -> Any:
        assert self.mask is not None
        mask = self.mask.expand(-1, -1, self.queries, self.keys)
        for rows in pieces(self.queries, count_blocks(mask.numel(), _MASK_ENTRIES_PER_STEP)):
            seen = counts(mask[:, :, rows])
            if self.spans is not None:
                columns, (first, stop) = torch.arange(self.keys, device=mask.device), self.spans[:, rows, None]
                seen = seen & (columns >= first) & (columns < stop)
            yield rows, seen.float()


def _channels(x: Tensor) -> int:
    """The CPU follows each channel of the values, since it need do so only if one is not finite. An accelerator
    cannot look without waiting, so it follows whole tokens, which is cheap."""
    return x.shape[3] if x.is_cpu else 1


def _marks(x: Tensor) -> Tensor:
    return ~x.isfinite() if x.is_cpu else has_non_finite(x)


def _known_to_be_finite(mask: Tensor | None, *tensors: Tensor) -> bool:
    if not tensors[0].is_cpu or (mask is not None and mask.is_floating_point() and not mask.amax() < torch.inf):
        return False
    return all(bound.isfinite() for x in tensors for bound in (x.amin(), x.amax()))


def _follow(query: Tensor, key: Tensor, value: Tensor, sight: _Sight) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that see a key, those whose weights are NaN, and the results that are."""
    bad_keys = has_non_finite(key)
    marks = torch.cat([torch.ones_like(bad_keys), bad_keys, _marks(value)], 3)
    seen = sight.to_queries(with_equal_heads(query, marks))
    weights = seen[..., 1:2] | (seen[..., :1] & has_non_finite(query)) | sight.spoiled_by_bias()
    return seen[..., :1], weights, weights | seen[..., 2:]


def _none_spoiled(query: Tensor, *_: Any) -> Tensor:
    return query.new_zeros((*query.shape[:3], _channels(query)), dtype=torch.bool)


def _no_gradients_spoiled(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _none_spoiled(query[..., :1]), _none_spoiled(key[..., :1]), _none_spoiled(value)


def spoiled_results(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spans: Tensor | None) -> Tensor:
    if _known_to_be_finite(mask, query, key, value):
        return _none_spoiled(query)
    return _follow(query, key, value, _Sight(query, key, mask, spans))[2].contiguous()


def spoiled_gradients(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spans: Tensor | None
) -> tuple[Tensor, ...]:
    """A NaN result that the loss does not use spoils nothing."""
    if _known_to_be_finite(mask, grad_out, query, key, value):
        return _no_gradients_spoiled(grad_out, query, key, value)
    sight, bad_grads = _Sight(query, key, mask, spans), _marks(grad_out)
    sees_a_key, weights, results = _follow(query, key, value, sight)
    is_used = grad_out != 0 if grad_out.is_cpu else (grad_out != 0).any(3, keepdim=True)
    scores = (bad_grads | (results & is_used)).any(3, keepdim=True) & sees_a_key
    reached = sight.to_keys(torch.cat([scores, bad_grads | (weights & is_used)], 3))
    reached = reached.unflatten(1, (key.shape[1], -1)).any(2)
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in (scores, reached[..., :1], reached[..., 1:]))


register_step("spoiled_results", spoiled_results, _none_spoiled)
register_step("spoiled_gradients", spoiled_gradients, _no_gradients_spoiled)

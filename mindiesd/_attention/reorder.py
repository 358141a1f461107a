"""Moves tokens into a method's order and back. Tensors are BNSD views, with any strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._registry import register_step
from .means import sums_of
from .tables import count_blocks

_ops = torch.ops.mindiesd_internal


class TokenOrder(NamedTuple):
    """The positions are int64: `[tokens]` for every head alike, or `[batch, heads, tokens]`."""

    source: Tensor  # the original position of each new position
    destination: Tensor  # its inverse
    protected: Tensor  # per block: it attends to everything, and everything attends to it

    @staticmethod
    def of(first: Tensor, rest: Tensor | None, protected: Tensor) -> "TokenOrder":
        source, destination = _ops.complete_order(first, rest)
        return TokenOrder(source, destination, protected)

    def apply(self, x: Tensor) -> Tensor:
        return _ops.reorder(x, self.source, self.destination, False)

    def apply_and_pool(self, x: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """Also returns each block's mean, as a float32 constant `[batch, heads, blocks, head_size]`."""
        ordered, means = _ops.reorder_and_pool(x, self.source, self.destination, block)
        return ordered, means.detach()

    def apply_and_measure(self, x: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
        """As `apply_and_pool`, and then each token's length, as a constant."""
        ordered, means, lengths = _ops.reorder_and_measure(x, self.source, self.destination, block)
        return ordered, means.detach(), lengths.detach()

    def undo(self, x: Tensor, tokens_first: bool) -> Tensor:
        """With `tokens_first`, the result is a view of a contiguous BSND tensor."""
        return _ops.reorder(x, self.destination, self.source, tokens_first)


def inverse_of(source: Tensor) -> Tensor:
    # In 32 bits, which the NPU scatters on its vector cores.
    positions = torch.arange(source.shape[-1], dtype=torch.int32, device=source.device).expand(source.shape)
    return positions.scatter(-1, source, positions).long()


def complete_order(first: Tensor, rest: Tensor | None) -> tuple[Tensor, Tensor]:
    """The `source` and `destination` of an order in which `rest`, the same for every head, follows `first`."""
    source = (
        first.to(torch.long, copy=True) if rest is None else torch.cat([first, rest.expand(*first.shape[:-1], -1)], -1)
    )
    return source.contiguous(), inverse_of(source).contiguous()


def empty_order(first: Tensor, rest: Tensor | None) -> tuple[Tensor, Tensor]:
    shape = (*first.shape[:-1], first.shape[-1] + (0 if rest is None else rest.shape[0]))
    return first.new_empty(shape, dtype=torch.long), first.new_empty(shape, dtype=torch.long)


def empty_reordered(x: Tensor, tokens_first: bool) -> Tensor:
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) if tokens_first else x.new_empty(x.shape)


def reorder(x: Tensor, source: Tensor, destination: Tensor | None, tokens_first: bool) -> Tensor:
    """Selects whole rows from the storage, which is one pass on every device whatever the two layouts are."""
    if x.numel() == 0:
        return empty_reordered(x, tokens_first)
    (batch, heads, tokens, size), device = x.shape, x.device
    if x.stride(3) != 1 or any(stride % size for stride in x.stride()[:3]):
        x = x.clone(memory_format=torch.contiguous_format)
    sample_step, head_step, token_step = (stride // size for stride in x.stride()[:3])
    last = (batch - 1) * sample_step + (heads - 1) * head_step + (tokens - 1) * token_step
    firsts = torch.arange(batch, device=device)[:, None] * sample_step + torch.arange(heads, device=device) * head_step
    axis = 1 if tokens_first else 2
    rows = torch.add(firsts[..., None], source, alpha=token_step).transpose(axis, 2)
    selected = x.as_strided((last + 1, size), (size, 1)).index_select(0, rows.flatten())
    return selected.view(*rows.shape, size).transpose(axis, 2)


def reorder_and_pool(x: Tensor, source: Tensor, destination: Tensor, block: int) -> tuple[Tensor, Tensor]:
    ordered, tokens = _ops.reorder(x, source, destination, False), x.shape[2]
    sizes = (tokens - torch.arange(0, tokens, block, device=x.device)).clamp(max=block)
    return ordered, (sums_of(ordered, block) / sizes[:, None]).contiguous()


def empty_pooled(x: Tensor, source: Tensor, destination: Tensor, block: int) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, size = x.shape
    return x.new_empty(x.shape), x.new_empty((batch, heads, count_blocks(tokens, block), size), dtype=torch.float32)


def _wide_enough(x: Tensor) -> torch.dtype | None:
    return torch.float32 if x.dtype == torch.float16 else None  # for its lengths


def reorder_and_measure(*arguments: Any) -> tuple[Tensor, ...]:
    ordered, means = _ops.reorder_and_pool(*arguments)
    return ordered, means, torch.linalg.vector_norm(ordered, dim=3, dtype=_wide_enough(ordered))


def empty_measured(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return *empty_pooled(x, *arguments), x.new_empty(x.shape[:3], dtype=_wide_enough(x))


def _backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    return {"x": _ops.reorder(grads[0], a["destination"], a["source"], False)}


register_step("reorder", reorder, lambda x, source, destination, first: empty_reordered(x, first), _backward)
register_step("reorder_and_pool", reorder_and_pool, empty_pooled, _backward)
register_step("reorder_and_measure", reorder_and_measure, empty_measured, _backward)
register_step("complete_order", complete_order, empty_order)

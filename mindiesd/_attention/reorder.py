"""Moves tokens into a method's order and back. Tensors are BNSD views, with any strides."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._registry import register_step
from .attend import refuse_training
from .means import merge_means, sums_of
from .mix import empty_codes, round_operands
from .tables import count_blocks

_ops = torch.ops.mindiesd_internal


class TokenOrder(NamedTuple):
    source: Tensor  # int32 `[tokens]` or `[batch, heads, tokens]`: the original position of each new position
    protected: Tensor  # per block: it attends to everything, and everything attends to it

    def apply(self, x: Tensor) -> Tensor:
        return _ops.reorder(x, self.source, False, False)

    def undo(self, x: Tensor, tokens_first: bool) -> Tensor:
        """With `tokens_first`, the result is a view of a contiguous BSND tensor."""
        return _ops.reorder(x, self.source, True, tokens_first)


def empty_reordered(x: Tensor, tokens_first: bool) -> Tensor:
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) if tokens_first else x.new_empty(x.shape)


def _inverse_of(source: Tensor) -> Tensor:
    # In 32 bits, which the NPU scatters on its vector cores.
    positions = torch.arange(source.shape[-1], dtype=torch.int32, device=source.device).expand(source.shape)
    return positions.scatter(-1, source.long(), positions)


def reorder(x: Tensor, source: Tensor, undo: bool, tokens_first: bool) -> Tensor:
    """Selects whole rows from the storage, which is one pass on every device whatever the two layouts are."""
    if x.numel() == 0:
        return empty_reordered(x, tokens_first)
    (batch, heads, tokens, size), device = x.shape, x.device
    if x.stride(3) != 1 or any(stride % size for stride in x.stride()[:3]):
        x = x.clone(memory_format=torch.contiguous_format)
    sample_step, head_step, token_step = (stride // size for stride in x.stride()[:3])
    last = (batch - 1) * sample_step + (heads - 1) * head_step + (tokens - 1) * token_step
    steps = functools.partial(torch.arange, dtype=torch.int32 if last < 2**31 else torch.int64, device=device)
    firsts, axis = torch.add(steps(batch)[:, None] * sample_step, steps(heads), alpha=head_step), 2 - tokens_first
    rows = torch.add(firsts[..., None], _inverse_of(source) if undo else source, alpha=token_step).transpose(axis, 2)
    selected = x.as_strided((last + 1, size), (size, 1)).index_select(0, rows.flatten())
    return selected.view(*rows.shape, size).transpose(axis, 2)


def _means_of(x: Tensor, block: int) -> Tensor:
    sizes = (x.shape[2] - torch.arange(0, x.shape[2], block, device=x.device)).clamp(max=block)
    return sums_of(x, block) / sizes[:, None]


def _length_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype == torch.float16 else x.dtype


def reorder_operands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_source: Tensor,
    k_source: Tensor,
    q_block: int,
    k_block: int | None,
    rounds: bool,
    means_of: Callable[[Tensor, int], Tensor] = _means_of,
) -> list[Tensor]:
    """All three in order, and then constants that a kernel finds on the way.

    Those are the float32 means of the queries' blocks; those of the keys' blocks, or without `k_block` the queries'
    lengths; and, if it `rounds`, the `Codes` of the keys and values.
    """
    q = _ops.reorder(query, q_source, False, False)
    q_means = means_of(q, q_block).float().contiguous()  # first, so that its temporary is gone before the next copy
    k = _ops.reorder(key, k_source, False, False)
    measured = means_of(k, k_block).float() if k_block else torch.linalg.vector_norm(q, dim=3, dtype=_length_dtype(q))
    v = _ops.reorder(value, k_source, False, False)
    return [q, k, v, q_means, measured.contiguous(), *(round_operands(k, v) if rounds else ())]


def empty_operands(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> list[Tensor]:
    *_, q_block, k_block, rounds = arguments

    def means_of(x: Tensor, block: int) -> Tensor:
        return x.new_empty((*x.shape[:2], count_blocks(x.shape[2], block), x.shape[3]), dtype=torch.float32)

    lengths = k_block is None
    measured = query.new_empty(query.shape[:3], dtype=_length_dtype(query)) if lengths else means_of(key, k_block)
    copies = (x.new_empty(x.shape) for x in (query, key, value))
    return [*copies, means_of(query, q_block), measured, *(empty_codes(key) if rounds else ())]


def merge_and_undo(out: Tensor, lse: Tensor, source: Tensor, tokens_first: bool, *arguments: Any) -> Tensor:
    """What `merge_means` makes of `out`, back in the caller's order. It has no gradient."""
    merge_means(out := out.clone(), lse.clone(), *arguments)
    return _ops.reorder(out, source, True, tokens_first)


def _backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    return {"x": _ops.reorder(grads[0], a["source"], not a["undo"], False)}


def _operands_backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    sources = {"query": a["q_source"], "key": a["k_source"], "value": a["k_source"]}
    return {name: _ops.reorder(grad, sources[name], True, False) for name, grad in zip(sources, grads, strict=False)}


register_step("reorder", reorder, lambda x, source, undo, first: empty_reordered(x, first), _backward)
register_step("reorder_operands", reorder_operands, empty_operands, _operands_backward)
register_step(
    "merge_and_undo", merge_and_undo, lambda out, lse, source, first, *_: empty_reordered(out, first), refuse_training
)

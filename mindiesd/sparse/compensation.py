"""Lets the unselected keys take part in the softmax, a group at a time, as internal operators.

A group is up to GROUP consecutive keys of one block. It stands in as its mean key and mean value, with the log of its
size added to the score. Tensors are `[batch, heads, tokens, ...]` views, and `kept` is the int8 block mask.

These forms serve every device. The CPU and CUDA have kernels that replace them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch import without_autocast
from .geometry import count_blocks

GROUP = 32
_SCORES_PER_STEP = 2**25  # bounds the memory

_library = torch.library.Library("mindiesd_internal", "FRAGMENT")
_library.define("pool_groups(Tensor key, Tensor value, SymInt block) -> (Tensor, Tensor, Tensor)")
_library.define(
    "attend_to_means_backward(Tensor grad, Tensor query, Tensor key_means, Tensor value_means, Tensor kept,"
    " Tensor sparse, Tensor sparse_lse, SymInt key_tokens, SymInt block, int group, float scale)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def count_groups(tokens: int, block: int) -> int:
    return tokens // block * count_blocks(block, GROUP) + count_blocks(tokens % block, GROUP)


def _group_sizes(tokens: int, block: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """With the block that each group lies in."""
    groups, per_block = torch.arange(count_groups(tokens, block), device=device), count_blocks(block, GROUP)
    blocks, offsets = groups // per_block, groups % per_block * GROUP
    return ((tokens - blocks * block).clamp(max=block) - offsets).clamp(max=GROUP), blocks


def _sums(x: Tensor, size: int) -> Tensor:
    """Of stretches along the last axis but one."""
    count = x.shape[-2] // size
    whole, rest = x[..., : count * size, :].unflatten(-2, (count, size)), x[..., count * size :, :]
    sums = whole.sum(-2, dtype=torch.float32)
    return torch.cat([sums, rest.sum(-2, keepdim=True, dtype=torch.float32)], -2) if rest.shape[-2] else sums


def _group_sums(x: Tensor, block: int) -> Tensor:
    if block % GROUP == 0:
        return _sums(x, GROUP)
    count = x.shape[2] // block
    whole = _sums(x[:, :, : count * block].unflatten(2, (count, block)), GROUP).flatten(2, 3)
    return torch.cat([whole, _sums(x[:, :, count * block :], GROUP)], 2)


def pool_groups(key: Tensor, value: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The groups' mean keys and values, and for each block its keys' mean squared distance from their means."""
    sizes, per_block = _group_sizes(key.shape[2], block, key.device)[0][:, None], count_blocks(block, GROUP)
    key_means, value_means = (_group_sums(x, block) / sizes for x in (key, value))
    squares = _sums(torch.linalg.vector_norm(key, dim=3, keepdim=True, dtype=torch.float32).square(), block)
    of_means = _sums(key_means.square().sum(3, keepdim=True) * sizes, per_block)
    spread = (squares - of_means).clamp(min=0) / _sums(sizes, per_block)
    return key_means.to(key.dtype).contiguous(), value_means.to(key.dtype).contiguous(), spread[..., 0].contiguous()


def empty_pools(key: Tensor, value: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, tokens, size = key.shape
    means = [key.new_empty(batch, heads, count_groups(tokens, block), size) for _ in range(2)]
    return means[0], means[1], key.new_empty((batch, heads, count_blocks(tokens, block)), dtype=torch.float32)


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """Query heads that share a key head become more of its rows."""
    return x.float().reshape(x.shape[0], key_heads, -1, x.shape[3])


def _weights(
    query: Tensor, key_means: Tensor, kept: Tensor, sparse_lse: Tensor, key_tokens: int, block: int, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For a few queries at a time: the softmax's weight of the sparse result, and those of the groups."""
    batch, heads, tokens, _ = query.shape
    sizes, key_blocks = _group_sizes(key_tokens, block, query.device)
    step, keys = max(1, _SCORES_PER_STEP // (batch * heads * len(sizes))), key_means.float().mT * scale
    for start in range(0, tokens, step):
        rows = slice(start, min(start + step, tokens))
        row_blocks = torch.arange(rows.start, rows.stop, device=query.device) // block
        is_exact = kept.index_select(2, row_blocks).index_select(3, key_blocks) != 0
        scores = _by_key_head(query[:, :, rows], keys.shape[1]) @ keys + sizes.float().log()
        scores.masked_fill_(is_exact.view(scores.shape), -torch.inf)
        weights = torch.cat([_by_key_head(sparse_lse[:, :, rows, None], keys.shape[1]), scores], 3).softmax(3)
        yield rows, weights[..., :1], weights[..., 1:]


def attend_to_means(
    query: Tensor,
    key_means: Tensor,
    value_means: Tensor,
    kept: Tensor,
    sparse: Tensor,
    sparse_lse: Tensor,
    key_tokens: int,
    block: int,
    group: int,
    scale: float,
) -> Tensor:
    """Merges the groups of the blocks that are not kept into `sparse`, the attention over those that are."""
    out, values = torch.empty_like(sparse), value_means.float()
    with without_autocast():
        for rows, own, weights in _weights(query, key_means, kept, sparse_lse, key_tokens, block, scale):
            merged = own * _by_key_head(sparse[:, :, rows], values.shape[1]) + weights @ values
            out[:, :, rows] = merged.view(out[:, :, rows].shape)
    return out


def _empty_gradients(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(inputs[index].new_empty(inputs[index].shape) for index in (0, 1, 2, 4, 5))


def _attend_to_means_backward(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    query, key_means, value_means, kept, sparse, sparse_lse, key_tokens, block, _, scale = inputs
    grad_query, grad_keys, grad_values, grad_sparse, grad_lse = _empty_gradients(grad, *inputs)
    keys, values = key_means.float(), value_means.float()
    sums = keys.new_zeros((2, *keys.shape))
    with without_autocast():
        for rows, own, weights in _weights(query, key_means, kept, sparse_lse, key_tokens, block, scale):
            upstream, q, exact = (_by_key_head(x[:, :, rows], keys.shape[1]) for x in (grad, query, sparse))
            grad_own, grad_weights = (upstream * exact).sum(3, keepdim=True), upstream @ values.mT
            mean = own * grad_own + (weights * grad_weights).sum(3, keepdim=True)
            grad_scores = weights * (grad_weights - mean) * scale
            parts = grad_scores @ keys, own * upstream, own * (grad_own - mean)
            for target, part in zip((grad_query, grad_sparse, grad_lse), parts, strict=True):
                target[:, :, rows] = part.view(target[:, :, rows].shape)
            sums[0] += grad_scores.mT @ q
            sums[1] += weights.mT @ upstream
    return grad_query, grad_keys.copy_(sums[0]), grad_values.copy_(sums[1]), grad_sparse, grad_lse


for _name, _step, _fake in (
    ("pool_groups", pool_groups, empty_pools),
    ("attend_to_means", attend_to_means, lambda *inputs: torch.empty_like(inputs[4])),
    ("attend_to_means_backward", _attend_to_means_backward, _empty_gradients),
):
    _library.impl(_name, _step, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mindiesd_internal::{_name}", _fake, lib=_library)


def _remember_groups(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.tokens, ctx.block = inputs[0].shape[2], inputs[2]
    ctx.mark_non_differentiable(output[2])  # the spread only chooses blocks


def _share_out(ctx: Any, grad_keys: Tensor, grad_values: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    positions = torch.arange(ctx.tokens, device=grad_keys.device)
    groups = positions // ctx.block * count_blocks(ctx.block, GROUP) + positions % ctx.block // GROUP
    sizes = _group_sizes(ctx.tokens, ctx.block, grad_keys.device)[0][:, None]
    return *((grad / sizes).index_select(2, groups) for grad in (grad_keys, grad_values)), None


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = torch.ops.mindiesd_internal.attend_to_means_backward(grad, *ctx.saved_tensors, *ctx.settings)
    return *grads[:3], None, *grads[3:], *[None] * len(ctx.settings)


for _name, _backward, _setup in (
    ("pool_groups", _share_out, _remember_groups),
    ("attend_to_means", _differentiate, _remember_inputs),
):
    torch.library.register_autograd(f"mindiesd_internal::{_name}", _backward, setup_context=_setup, lib=_library)

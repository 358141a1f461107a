"""Lets the keys of dropped blocks take part in the softmax, a group at a time. Tensors are BNSD.

A group is up to GROUP consecutive keys of one block. It stands in as one key and one value, with a bias added to its
score, such as the log of its size.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._registry import register_step
from .tables import Blocking, BlockTables, count_blocks, pieces

GROUP = 32
_SCORES_PER_STEP = 2**25  # bounds the memory


class Means(NamedTuple):
    keys: Tensor  # [batch, key heads, groups, head_size]
    values: Tensor
    bias: Tensor  # float32 [batch, key heads, groups]
    # [batch, key heads, head_size, head_size]; `query @ slope` is added to every value. Its gradient is a sum over all
    # queries, so it is float32 until `attend` hands it to a device.
    slope: Tensor | None = None


def count_groups(tokens: int, block: int, group: int = GROUP) -> int:
    return tokens // block * count_blocks(block, group) + count_blocks(tokens % block, group)


def group_sizes(tokens: int, block: int, device: torch.device, group: int = GROUP) -> Tensor:
    # In 32 bits, which the NPU divides on its vector cores.
    groups = torch.arange(count_groups(tokens, block, group), dtype=torch.int32, device=device)
    per_block = count_blocks(block, group)
    return ((tokens - groups // per_block * block).clamp(max=block) - groups % per_block * group).clamp(max=group)


def locate_tokens(tokens: int, block: int, group: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's group, and its place there."""
    positions = torch.arange(tokens, dtype=torch.int32, device=device)
    offsets = positions % block
    return positions // block * count_blocks(block, group) + offsets // group, offsets % group


def sums_of(x: Tensor, size: int) -> Tensor:
    """In float32, of stretches along the last axis but one. The last may be short."""
    count = x.shape[-2] // size
    whole, rest = x[..., : count * size, :].unflatten(-2, (count, size)), x[..., count * size :, :]
    sums = whole.sum(-2, dtype=torch.float32)
    return torch.cat([sums, rest.sum(-2, keepdim=True, dtype=torch.float32)], -2) if rest.shape[-2] else sums


def _group_sums(x: Tensor, block: int, group: int) -> Tensor:
    if block % group == 0:
        return sums_of(x, group)
    count = x.shape[2] // block
    whole = sums_of(x[:, :, : count * block].unflatten(2, (count, block)), group).flatten(2, 3)
    return torch.cat([whole, sums_of(x[:, :, count * block :], group)], 2)


def pool_groups(key: Tensor, value: Tensor, block: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """The groups' mean keys and values, and for each block its keys' mean squared distance from their means."""
    sizes, per_block = group_sizes(key.shape[2], block, key.device, group)[:, None], count_blocks(block, group)
    key_means, value_means = (_group_sums(x, block, group) / sizes for x in (key, value))
    squares = sums_of(torch.linalg.vector_norm(key, dim=3, keepdim=True, dtype=torch.float32).square(), block)
    of_means = sums_of(key_means.square().sum(3, keepdim=True) * sizes, per_block)
    spread = (squares - of_means).clamp(min=0) / sums_of(sizes, per_block)
    return key_means.to(key.dtype).contiguous(), value_means.to(key.dtype).contiguous(), spread[..., 0].contiguous()


def empty_pools(key: Tensor, value: Tensor, block: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, tokens, size = key.shape
    keys, values = (key.new_empty(batch, heads, count_groups(tokens, block, group), size) for _ in range(2))
    return keys, values, key.new_empty((batch, heads, count_blocks(tokens, block)), dtype=torch.float32)


def _share_out(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    """The spread only chooses blocks, so it is a constant."""
    tokens, device, block, group = a["key"].shape[2], a["key"].device, a["block"], a["group"]
    groups, _ = locate_tokens(tokens, block, group, device)
    sizes = group_sizes(tokens, block, device, group)[:, None]
    return {name: (grad / sizes).index_select(2, groups) for name, grad in zip(("key", "value"), grads, strict=False)}


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """Query heads that share a key head become more of its rows."""
    return x.float().reshape(x.shape[0], key_heads, -1, x.shape[3])


def _scores(
    query: Tensor, mask: Tensor, means: Means, block: int, group: int, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    """Of a few queries at a time, by key head. They are -inf for the groups of the blocks in `mask`."""
    (batch, heads, tokens, _), groups = query.shape, means.keys.shape[2]
    key_blocks = torch.arange(groups, dtype=torch.int32, device=query.device) // count_blocks(block, group)
    keys = means.keys.float().mT * scale
    for rows in pieces(tokens, count_blocks(batch * heads * tokens * groups, _SCORES_PER_STEP)):
        row_blocks = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=query.device) // block
        is_exact = mask.index_select(2, row_blocks).index_select(3, key_blocks)
        scores = (_by_key_head(query[:, :, rows], keys.shape[1]) @ keys).add_(means.bias[:, :, None])
        yield rows, scores.masked_fill_(is_exact.view(scores.shape), -torch.inf)


def merge_means(
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    mask: Tensor,
    key_means: Tensor,
    value_means: Tensor,
    bias: Tensor,
    slope: Tensor | None,
    block: int,
    group: int,
    scale: float,
) -> None:
    """Adds the groups of the other blocks to `out` and `lse`, the attention over the blocks in `mask`."""
    values, heads = value_means.float(), value_means.shape[1]
    for rows, scores in _scores(query, mask, Means(key_means, value_means, bias), block, group, scale):
        exact = _by_key_head(lse[:, :, rows, None], heads)
        total = torch.cat([exact, scores], 3).logsumexp(3, keepdim=True)
        weights = scores.sub_(total).exp_()
        merged = (exact - total).exp() * _by_key_head(out[:, :, rows], heads) + weights @ values
        if slope is not None:
            merged += weights.sum(3, keepdim=True) * (_by_key_head(query[:, :, rows], heads) @ slope.float())
            most = torch.finfo(out.dtype).max  # the slope may overshoot values near the end of the range
            merged = torch.where(merged.isinf(), merged, merged.clamp(-most, most))
        out[:, :, rows], lse[:, :, rows] = merged.view(out[:, :, rows].shape), total.view(lse[:, :, rows].shape)


def means_backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    blocks: Tensor,
    counts: Tensor | None,
    key_means: Tensor,
    value_means: Tensor,
    bias: Tensor,
    slope: Tensor | None,
    block: int,
    group: int,
    scale: float,
) -> list[Tensor]:
    """The means' share of the query's gradient, and then the gradient of each part of the means that is given."""
    mask = BlockTables(blocks, counts).mask(Blocking(query, key, (block, block)))
    means, heads = Means(key_means, value_means, bias, slope), key_means.shape[1]
    given = [x for x in means if x is not None]
    keys, values, grad_query = key_means.float(), value_means.float(), query.new_empty(query.shape)
    sums = Means(*(x.new_zeros(x.shape, dtype=torch.float32) for x in given))
    for rows, scores in _scores(query, mask, means, block, group, scale):
        upstream, q, result, total, grad_total = (
            _by_key_head(x[:, :, rows], heads) for x in (grad_out, query, out, lse[..., None], grad_lse[..., None])
        )
        if slope is not None:
            result = result - q @ slope.float()  # the same as adding it to the values
        weights, mean = scores.sub_(total).clamp_(max=0).exp_(), (upstream * result).sum(3, keepdim=True) - grad_total
        grad_scores = (upstream @ values.mT).sub_(mean).mul_(weights)
        grad_q = (grad_scores @ keys).mul_(scale)
        if slope is not None and sums.slope is not None:
            shared = upstream * weights.sum(3, keepdim=True)
            grad_q += shared @ slope.float().mT
            sums.slope.add_(q.mT @ shared)
        grad_query[:, :, rows] = grad_q.view(grad_query[:, :, rows].shape)
        sums.keys.add_(grad_scores.mT @ q, alpha=scale)
        sums.values.add_(weights.mT @ upstream)
        sums.bias.add_(grad_scores.sum(2))
    return [grad_query, *(total.to(x.dtype) for total, x in zip(sums, given, strict=False) if total is not None)]


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    _, _, _, _, query, _, _, _, *means, _, _, _ = arguments
    return [x.new_empty(x.shape) for x in (query, *means) if x is not None]


register_step("pool_groups", pool_groups, empty_pools, _share_out)
register_step("merge_means", merge_means, lambda *_: None)
register_step("means_backward", means_backward, _empty_gradients)

"""The gradient of block-sparse attention from PyTorch's operators, for the calls that CANN has no kernel for.

It takes one tile of queries at a time, so that memory is linear in tokens.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._attention.tables import Blocking, BlockTables, count_blocks

_QUERIES_PER_STEP = 128


class _Queries(NamedTuple):
    """One sample's views, `[heads, tokens, ...]`."""

    query: Tensor
    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor
    grad: Tensor


class _Keys(NamedTuple):
    key: Tensor
    value: Tensor
    grad_key: Tensor
    grad_value: Tensor


def _samples(tensors: Sequence[Tensor], lengths: Sequence[int] | None) -> Iterator[tuple[Tensor, ...]]:
    def split(x: Tensor) -> list[Tensor]:
        if tensors[0].dim() == 3:
            return [part.transpose(0, 1) for part in x.split(list(lengths or [len(x)]))]
        return [part[:, :length] for part, length in zip(x, lengths or [x.shape[2]] * len(x), strict=True)]

    return zip(*map(split, tensors), strict=True)


def _selected_keys(indices: Tensor, counts: Tensor, block: int, keys: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each table row, `[heads, n]` key positions and whether each is real. Waits once for the device."""
    block = min(block, keys)
    widths = counts.clamp(0, indices.shape[2]).amax(1).tolist()
    offsets = torch.arange(block, device=indices.device)
    for row, count, width in zip(indices, counts, widths, strict=True):
        entries = row[:, :width].long()
        used = (torch.arange(width, device=row.device) < count[:, None]) & (entries >= 0) & (entries < keys)
        if keys % block:  # the forward pass counts a short block once, however often it is named
            is_short = used & (entries == keys // block)
            used &= ~is_short | (is_short.float().cumsum(1) == 1)
        positions = entries[..., None] * block + offsets
        real = (used[..., None] & (positions < keys)).flatten(1)
        yield positions.flatten(1), real


def _accumulate_sample(
    queries: _Queries, keys: _Keys, lists: Sequence[Tensor], block_shape: Sequence[int], scale: float, has_means: bool
) -> None:
    (heads, tokens, size), (kv_heads, length, _), (block_q, block_kv) = queries.query.shape, keys.key.shape, block_shape
    firsts = (torch.arange(heads, dtype=torch.int32, device=keys.key.device) // (heads // kv_heads)).long() * length
    # Entries that are not real read a spare row of zeros and write to it, so a NaN passes neither way.
    spare = kv_heads * length
    operands = [torch.nn.functional.pad(x.reshape(spare, size), (0, 0, 0, 1)) for x in (keys.key, keys.value)]
    key_sums, value_sums = keys.key.new_zeros((2, spare + 1, size), dtype=torch.float32)
    indices, counts = lists
    for block, (positions, real) in enumerate(_selected_keys(indices, counts, block_kv, length)):
        targets, absent = torch.where(real, firsts[:, None] + positions, spare).flatten(), ~real[:, None]
        k, v = (x.index_select(0, targets).view(*real.shape, size).float() for x in operands)
        stop = min((block + 1) * block_q, tokens)
        for start in range(block * block_q, stop, _QUERIES_PER_STEP):
            rows = slice(start, min(start + _QUERIES_PER_STEP, stop))
            q, upstream = queries.query[:, rows].float(), queries.grad_out[:, rows].float()
            scores = (q @ k.mT).mul_(scale).masked_fill_(absent, -torch.inf)
            # Large scores round differently here than in the forward pass, so a whole row is normalised anew.
            weights = scores.sub_(queries.lse[:, rows, None]).clamp_(max=0).exp_() if has_means else scores.softmax(-1)
            mean = (upstream * queries.out[:, rows]).sum(-1) - queries.grad_lse[:, rows]
            grad_scores = (upstream @ v.mT).sub_(mean[..., None]).mul_(weights).masked_fill_(absent, 0).mul_(scale)
            queries.grad[:, rows] = grad_scores @ k
            key_sums.index_add_(0, targets, (grad_scores.mT @ q).flatten(0, 1))
            value_sums.index_add_(0, targets, (weights.mT @ upstream).flatten(0, 1))
    keys.grad_key.copy_(key_sums[:spare].view(keys.key.shape))
    keys.grad_value.copy_(value_sums[:spare].view(keys.key.shape))


def composed_backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    tables: BlockTables,
    blocking: Blocking,
    scale: float,
    has_means: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Reads `lse` only if the call `has_means`."""
    query, key, block_shape, q_lens, kv_lens = blocking
    grad_query, grad_key, grad_value = (x.new_zeros(x.shape) for x in (query, key, value))
    lists, row = tables.lists(blocking), 0
    by_query = map(_Queries._make, _samples((query, out, lse, grad_out, grad_lse, grad_query), q_lens))
    by_key = map(_Keys._make, _samples((key, value, grad_key, grad_value), kv_lens))
    for queries, keys in zip(by_query, by_key, strict=True):
        rows = slice(row, row := row + count_blocks(queries.query.shape[1], block_shape[0]))
        if queries.query.numel() and keys.key.numel():
            own = [table[rows] for table in lists]
            _accumulate_sample(queries, keys, own, block_shape, scale, has_means)
    return grad_query, grad_key, grad_value

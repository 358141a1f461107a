"""The gradient of block-sparse attention: one tile of queries at a time, so that memory is linear in tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import without_autocast

_QUERIES_PER_STEP = 128

_library = torch.library.Library("mindiesd_internal", "FRAGMENT")
# With counts, the selection is a table of indices. Without, it is a block mask, or None for dense attention.
_library.define(
    "attention_backward(Tensor grad_out, Tensor grad_lse, Tensor query, Tensor key, Tensor value, Tensor? selection,"
    " Tensor? counts, int[] block_shape, int[]? q_lens, int[]? kv_lens, float scale) -> (Tensor, Tensor, Tensor)"
)


def _samples(x: Tensor, lengths: list[int] | None, packed: bool) -> list[Tensor]:
    """Views of `[heads, tokens, ...]`."""
    if packed:
        return [part.transpose(0, 1) for part in x.split(lengths or [len(x)])]
    return [part[:, :length] for part, length in zip(x, lengths or [x.shape[2]] * len(x), strict=True)]


def _selected_keys(indices: Tensor, counts: Tensor, block: int, keys: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each table row, `[heads, n]` key positions and whether each is real. Waits once for the device."""
    block = min(block, keys)
    widths = counts.clamp(0, indices.shape[2]).amax(1).tolist()
    offsets = torch.arange(block, device=indices.device)
    for row, count, width in zip(indices, counts, widths, strict=True):
        entries = row[:, :width].long()
        used = (torch.arange(width, device=row.device) < count[:, None]) & (entries >= 0) & (entries < keys)
        positions = entries[..., None] * block + offsets
        real = (used[..., None] & (positions < keys)).flatten(1)
        yield positions.flatten(1) * real, real


def _tables_of_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    kept = (mask != 0).transpose(0, 1)
    return kept.float().argsort(dim=-1, descending=True), kept.sum(-1)


def _accumulate_sample(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    tables: tuple[Tensor, Tensor],
    block_shape: list[int],
    scale: float,
) -> None:
    (query, grad_out, grad_lse, grad_query), (key, value, grad_key, grad_value) = queries, keys
    heads, length = len(query), key.shape[1]
    kv_heads = torch.arange(heads, device=query.device)[:, None] // (heads // len(key))
    sums = key.new_zeros((2, len(key) * length, key.shape[2]), dtype=torch.float32)
    for block, (positions, real) in enumerate(_selected_keys(*tables, block_shape[1], length)):
        k, v = (x[kv_heads, positions].float().masked_fill_(~real[..., None], 0) for x in (key, value))
        targets, absent = (kv_heads * length + positions).flatten(), ~real[:, None]
        stop = min((block + 1) * block_shape[0], query.shape[1])
        for start in range(block * block_shape[0], stop, _QUERIES_PER_STEP):
            rows = slice(start, min(start + _QUERIES_PER_STEP, stop))
            q, upstream = query[:, rows].float(), grad_out[:, rows].float()
            weights = (q @ k.mT).mul_(scale).masked_fill_(absent, -torch.inf).softmax(-1).masked_fill_(absent, 0)
            grad_scores = upstream @ v.mT
            grad_scores += grad_lse[:, rows, None] - (weights * grad_scores).sum(-1, keepdim=True)
            grad_scores.mul_(weights).mul_(scale)
            grad_query[:, rows] = grad_scores @ k
            sums[0].index_add_(0, targets, (grad_scores.mT @ q).flatten(0, 1))
            sums[1].index_add_(0, targets, (weights.mT @ upstream).flatten(0, 1))
    grad_key.copy_(sums[0].view(key.shape))
    grad_value.copy_(sums[1].view(key.shape))


def _attention_backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    selection: Tensor | None,
    counts: Tensor | None,
    block_shape: list[int],
    q_lens: list[int] | None,
    kv_lens: list[int] | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value = (x.new_zeros(x.shape) for x in (query, key, value))
    packed, row = query.dim() == 3, 0
    by_query = zip(*(_samples(x, q_lens, packed) for x in (query, grad_out, grad_lse, grad_query)), strict=True)
    by_key = zip(*(_samples(x, kv_lens, packed) for x in (key, value, grad_key, grad_value)), strict=True)
    for sample, (queries, keys) in enumerate(zip(by_query, by_key, strict=True)):
        rows, columns = (-(-x.shape[1] // size) for x, size in zip((queries[0], keys[0]), block_shape, strict=True))
        if selection is None:
            tables = _tables_of_mask(query.new_ones(query.shape[1], rows, columns))
        elif counts is None:
            tables = _tables_of_mask(selection[sample, :, :rows, :columns])
        else:
            tables = selection[row : row + rows], counts[row : row + rows]
        row += rows
        if queries[0].numel() and keys[0].numel():
            with without_autocast():
                _accumulate_sample(queries, keys, tables, block_shape, scale)
    return grad_query, grad_key, grad_value


def _fake(grad_out: Tensor, grad_lse: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in operands[:3])


_library.impl("attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake("mindiesd_internal::attention_backward", _fake, lib=_library)


def attention_gradients(
    arguments: dict[str, Any], grad_out: Tensor, grad_lse: Tensor, *settings: Any
) -> dict[str, Tensor | None]:
    """`settings` are the internal operator's arguments from `selection` on."""
    if torch.is_grad_enabled():
        raise RuntimeError("block-sparse attention has no second derivative, so create_graph=True is not supported")
    names = ("query", "key", "value")
    grads = torch.ops.mindiesd_internal.attention_backward(
        grad_out, grad_lse, *(arguments[n] for n in names), *settings
    )
    return dict(zip(names, grads, strict=True))

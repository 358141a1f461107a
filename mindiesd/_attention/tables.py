"""`BlockTables`, the one form of a selection. csrc/ops/selection.h is its C++ side, which does the converting."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._registry import register_step

_ops = torch.ops.mindiesd_internal


def count_blocks(tokens: int, block: int) -> int:
    return (tokens + block - 1) // block


def pieces(rows: int, most: int) -> Iterator[slice]:
    """Cuts rows into at most `most` stretches, for work whose temporaries would be too large at once."""
    step = max(1, count_blocks(rows, max(1, most)))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class Blocking(NamedTuple):
    """How a call's tokens are cut into blocks. The tensors are TND or BNSD, and only their shapes count."""

    query: Tensor
    key: Tensor
    block_shape: Sequence[int]
    q_lens: Sequence[int] | None = None
    kv_lens: Sequence[int] | None = None


class BlockTables(NamedTuple):
    """Which key blocks each query block attends to, in the form that its maker had. With no tensor, all of them."""

    blocks: Tensor | None = None  # a mask [batch, heads, q_blocks, k_blocks], or lists [batch * q_blocks, heads, width]
    counts: Tensor | None = None  # the lists' lengths, [batch * q_blocks, heads]

    def mask(self, blocking: Blocking) -> Tensor:
        if self.blocks is not None and self.counts is None:
            return self.blocks.bool()
        return _ops.block_mask(*self, *blocking)

    def lists(self, blocking: Blocking) -> tuple[Tensor, Tensor]:
        if self.blocks is not None and self.counts is not None:
            return self.blocks, self.counts
        return _ops.block_lists(self.blocks, *blocking)

    def count_pairs(self) -> Tensor:
        """How many pairs of blocks a selection step has kept, without waiting for the device."""
        assert self.blocks is not None
        return (self.blocks if self.counts is None else self.counts).sum()


def sample_lengths(x: Tensor, given: Sequence[int] | None) -> Sequence[int]:
    return given or ([x.shape[0]] if x.dim() == 3 else [x.shape[2]] * x.shape[0])


def _block_counts(x: Tensor, lengths: Sequence[int] | None, block: int) -> tuple[list[int], int]:
    """Of each sample, and of a mask's axis."""
    counts = [count_blocks(length, block) for length in sample_lengths(x, lengths)]
    return counts, max(counts) if x.dim() == 3 else count_blocks(x.shape[2], block)


def _fake_mask(blocks: Tensor | None, counts: Tensor | None, *blocking: Any) -> Tensor:
    query, key, (block_q, block_kv), q_lens, kv_lens = blocking
    (samples, rows), (_, columns) = _block_counts(query, q_lens, block_q), _block_counts(key, kv_lens, block_kv)
    return query.new_empty((len(samples), query.shape[1], rows, columns), dtype=torch.bool)


def _fake_lists(mask: Tensor | None, *blocking: Any) -> tuple[Tensor, ...]:
    query, key, (block_q, block_kv), q_lens, kv_lens = blocking
    (samples, _), (_, columns) = _block_counts(query, q_lens, block_q), _block_counts(key, kv_lens, block_kv)
    rows = (sum(samples), query.shape[1])
    return tuple(query.new_empty(shape, dtype=torch.int32) for shape in ((*rows, columns), rows))


register_step("block_mask", None, _fake_mask)
register_step("block_lists", None, _fake_lists)
register_step("list_blocks", None, lambda *_: None)

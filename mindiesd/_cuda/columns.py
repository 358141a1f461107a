"""Transposes block lists on their device: which query blocks attend to each key block."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._attention.tables import count_blocks, pieces

_ENTRIES_PER_SORT = 2**24  # sorting takes about 40 bytes for each


class Columns(NamedTuple):
    """One row for each sample and key head. An entry is `query block * group + the head's place in its group`.

    Key block `j` has the ordinary entries from `starts[2 * j]`, and then those that need care from `starts[2 * j + 1]`.
    """

    entries: Tensor
    starts: Tensor


def transpose(indices: Tensor, counts: Tensor, needs_care: Tensor, kv_heads: int, kv_blocks: int) -> Columns:
    """The tensors are `[samples, heads, q_blocks, ...]`. Bad entries are left out, and duplicates stay."""
    indices, counts, needs_care = (
        x.unflatten(1, (kv_heads, -1)).transpose(2, 3) for x in (indices, counts[..., None], needs_care[..., None])
    )
    width, device = indices.shape[4], indices.device
    used = (torch.arange(width, device=device) < counts) & (indices >= 0) & (indices < kv_blocks)
    entries = torch.add(needs_care, indices.int(), alpha=2).masked_fill_(~used, 2 * kv_blocks).flatten(2).flatten(0, 1)
    # A radix sort is quicker with short keys.
    bounds = torch.arange(2 * kv_blocks + 1, dtype=torch.int16 if kv_blocks < 2**14 else torch.int32, device=device)
    entries, starts = entries.contiguous(), entries.new_empty(len(entries), len(bounds))
    for rows in pieces(len(entries), count_blocks(entries.numel(), _ENTRIES_PER_SORT)):
        ranked, places = entries[rows].to(bounds.dtype).sort(stable=True)
        torch.searchsorted(ranked, bounds.repeat(len(ranked), 1), out_int32=True, out=starts[rows])
        entries[rows] = places // width
    return Columns(entries, starts)

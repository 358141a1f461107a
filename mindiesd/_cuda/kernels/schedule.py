"""Orders the rows of a selection table so that no long one is left running alone at the end."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import support
from .launch import coded_strides, launch
from .tiles import coded_head_of

_CHUNK = tl.constexpr(4096)


@triton.jit
def _read_counts(counts: tl.tensor, strides: tl.tuple, sizes: tl.tuple, start: tl.tensor) -> tl.tuple:
    rows = start + tl.arange(0, _CHUNK)
    sample, head, block = rows // sizes[2] // sizes[1], rows // sizes[2] % sizes[1], rows % sizes[2]
    pointers = coded_head_of(counts, strides, sample, head) + block.to(tl.int64) * strides[2]
    return rows, sample < sizes[0], tl.load(pointers, sample < sizes[0], other=0).to(tl.float32)


@triton.jit(do_not_specialize=["samples", "heads", "blocks"])
def _partition(
    counts: tl.tensor, order: tl.tensor, strides: tl.tuple, samples: tl.int32, heads: tl.int32, blocks: tl.int32
) -> None:
    sizes, total = (samples, heads, blocks), samples * heads * blocks
    threshold = 0.0
    for start in range(0, total, _CHUNK):
        threshold += tl.sum(_read_counts(counts, strides, sizes, start)[2]) * 1.5 / total
    placed = 0
    for wanted in tl.static_range(2):
        for start in range(0, total, _CHUNK):
            rows, present, lengths = _read_counts(counts, strides, sizes, start)
            chosen = (present & ((lengths <= threshold) == wanted)).to(tl.int32)
            tl.store(order + placed + tl.cumsum(chosen, 0) - 1, rows, chosen != 0)
            placed += tl.sum(chosen)


def long_rows_first(counts: Tensor) -> Tensor:
    """Flat indices into `[samples, heads, blocks]`. Apart from rows well above the mean they stay head by head,
    which keeps one head's keys and values in L2.
    """
    order = counts.new_empty(counts.numel(), dtype=torch.int32)
    warps = 32 if support.capability(counts.device) else 16  # 1,024 threads: AMD's warps have up to 64
    launch(_partition, 1, counts, order, coded_strides(counts), *counts.shape, num_warps=warps)
    return order

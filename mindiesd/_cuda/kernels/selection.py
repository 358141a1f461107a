"""Selecting and listing blocks, each in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import coded_strides, launch
from .tiles import coded_row_of

_MAX_KEY_BLOCKS = 16384  # a row of scores must fit one program's registers
_CHUNK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["heads", "q_blocks", "columns", "width"])
def _list(
    mask: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    strides: tl.tuple,  # of the above, coded
    heads: tl.int32,
    q_blocks: tl.int32,
    columns: tl.int32,
    width: tl.int32,
) -> None:
    program, count = tl.program_id(0), tl.full([], 0, tl.int32)
    sample, head, q_block = program // q_blocks // heads, program // q_blocks % heads, program % q_blocks
    mask = coded_row_of(mask, strides[0], sample, head, q_block)
    indices = coded_row_of(indices, strides[1], sample, head, q_block)
    for first in range(0, columns, _CHUNK):
        blocks = first + tl.arange(0, _CHUNK)
        kept = (tl.load(mask + blocks.to(tl.int64) * strides[0][3], blocks < columns, other=0) != 0).to(tl.int32)
        tl.store(indices + (count + tl.cumsum(kept, 0) - 1) * strides[1][3], blocks, kept != 0)
        count += tl.sum(kept)
    for first in range(count, width, _CHUNK):
        places = first + tl.arange(0, _CHUNK)
        tl.store(indices + places * strides[1][3], -1, places < width)
    tl.store(coded_row_of(counts, strides[2], sample, head, q_block), count)


def list_blocks(mask: Tensor, indices: Tensor, counts: Tensor) -> None:
    strides = tuple(map(coded_strides, (mask, indices, counts[..., None])))
    launch(_list, counts.numel(), mask, indices, counts, strides, *mask.shape[1:], indices.shape[3])


@triton.jit(do_not_specialize=["heads", "q_blocks", "k_blocks", "keep"])
def _select(
    scores: tl.tensor,
    q_protected: tl.tensor,
    k_protected: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    heads: tl.int32,
    q_blocks: tl.int32,
    k_blocks: tl.int32,
    keep: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    q_block, head, sample = program % q_blocks, program // q_blocks % heads, program // q_blocks // heads
    columns = tl.arange(0, WIDTH)
    present = columns < k_blocks
    # As unsigned integers in the order of the floats. Absent columns rank lowest and lose every tie.
    bits = tl.load(scores + program * k_blocks + columns, present, other=0.0).to(tl.int32, bitcast=True)
    ranks = tl.where(present, bits ^ (bits >> 31 | -0x80000000), 0).to(tl.uint32, bitcast=True)
    # The keep-th largest, one bit at a time.
    threshold = tl.full([], 0, tl.uint32)
    for shift in range(32):
        candidate = threshold | (tl.full([], 0x80000000, tl.uint32) >> tl.cast(shift, tl.uint32))
        threshold = tl.where(tl.sum((ranks >= candidate).to(tl.int32)) >= keep, candidate, threshold)
    above, tied = ranks > threshold, ranks == threshold
    kept = above | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= keep - tl.sum(above.to(tl.int32))))
    kept |= tl.load(k_protected + columns, present, other=0) != 0
    kept = (kept | (tl.load(q_protected + q_block) != 0)) & present

    row = (sample * q_blocks + q_block) * heads + head
    count = tl.sum(kept.to(tl.int32))
    tl.store(indices + row * k_blocks + tl.cumsum(kept.to(tl.int32), 0) - 1, columns, kept)
    tl.store(indices + row * k_blocks + columns, -1, present & (columns >= count))
    tl.store(counts + row, count)


def select_best(
    scores: Tensor, q_protected: Tensor, k_protected: Tensor, keep: int, indices: Tensor, counts: Tensor
) -> None:
    """Fills contiguous `indices`, `[batch, q_blocks, heads, k_blocks]`, and `counts`."""
    _, heads, q_blocks, k_blocks = scores.shape
    if k_blocks > _MAX_KEY_BLOCKS:
        kept = (k_protected | q_protected[:, None]).expand(scores.shape).scatter(3, scores.topk(keep).indices, True)
        indices.copy_(kept.sort(descending=True, stable=True).indices.transpose(1, 2))
        counts.copy_(kept.sum(3).transpose(1, 2))
        return
    width = max(32, triton.next_power_of_2(k_blocks))
    launch(
        _select,
        counts.numel(),
        *(scores, q_protected, k_protected, indices, counts, heads, q_blocks, k_blocks, keep),
        WIDTH=width,
        num_warps=max(1, width // 1024),
    )

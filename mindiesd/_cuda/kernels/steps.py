"""Reordering tokens, and selecting and listing blocks, each in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from ..._attention.reorder import empty_order
from .launch import coded_strides, launch
from .tiles import coded_head_of, coded_row_of

_MAX_KEY_BLOCKS = 16384  # a row of scores must fit one program's registers
_ROWS, _CHUNK = 32, tl.constexpr(1024)


@triton.jit(do_not_specialize=["heads", "tokens", "blocks"])
def _gather(
    x: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,  # or None
    lengths: tl.tensor,  # or None
    source: tl.tensor,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    source_strides: tl.tuple,  # coded
    heads: tl.int32,
    tokens: tl.int32,
    blocks: tl.int32,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    channels = tl.arange(0, TILE_D).to(tl.int64)[None, :]
    x += sample * x_strides[0] + head * x_strides[1] + channels * x_strides[3]
    out += sample * out_strides[0] + head * out_strides[1] + channels
    source = coded_head_of(source, source_strides, sample, head)
    size = tl.minimum(BLOCK, tokens - block * BLOCK).to(tl.int32)
    sums = tl.zeros([ROWS, TILE_D], tl.float32)
    for start in range(0, size, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        present = (rows < size) & (channels < DIM)
        origins = tl.load(source + (block * BLOCK + rows) * source_strides[2], rows < size, other=0)
        values = tl.load(x + origins * x_strides[2], present, other=0.0)
        tl.store(out + (block * BLOCK + rows) * out_strides[2], values, present)
        wide = values.to(tl.float32)
        sums += wide
        if lengths is not None:
            first = (sample * heads + head) * tokens + block * BLOCK
            tl.store(lengths + first + rows, tl.sqrt(tl.sum(wide * wide, 1, keep_dims=True)), rows < size)
    if means is not None:
        means += ((sample * heads + head) * blocks + block) * DIM + channels
        tl.store(means, tl.sum(sums, 0, keep_dims=True) / size, channels < DIM)


def gather_tokens(
    x: Tensor, source: Tensor, out: Tensor, block: int, means: Tensor | None = None, lengths: Tensor | None = None
) -> None:
    """Fills `out` with the tokens at `source`, and, if given, its blocks' `means` and its tokens' `lengths`."""
    batch, heads, tokens, size = x.shape
    blocks = triton.cdiv(tokens, block)
    launch(
        _gather,
        batch * heads * blocks,
        *(x, out, means, lengths, source, x.stride(), out.stride(), coded_strides(source.expand(x.shape[:3]))),
        *(heads, tokens, blocks),
        BLOCK=block,
        DIM=size,
        ROWS=_ROWS,
        TILE_D=triton.next_power_of_2(size),
    )


@triton.jit(do_not_specialize=["count", "tokens"])
def _complete(
    first: tl.tensor, rest: tl.tensor, source: tl.tensor, destination: tl.tensor, count: tl.int32, tokens: tl.int32
) -> None:
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, _CHUNK)
    head, places = program // chunks, program % chunks * _CHUNK + tl.arange(0, _CHUNK)
    origins = tl.load(first + head * count + places, places < count, other=0).to(tl.int64)
    if rest is not None:
        origins += tl.load(rest + (places - count), (places >= count) & (places < tokens), other=0)
    tl.store(source + head * tokens + places, origins, places < tokens)
    tl.store(destination + head * tokens + origins, places, places < tokens)


def complete_order(first: Tensor, rest: Tensor | None) -> tuple[Tensor, Tensor]:
    source, destination = empty_order(first, rest)
    count, tokens = first.shape[-1], source.shape[-1]
    tensors = first.contiguous(), rest.contiguous() if rest is not None and len(rest) else None, source, destination
    launch(_complete, first.shape[:-1].numel() * triton.cdiv(tokens, _CHUNK.value), *tensors, count, tokens)
    return source, destination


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

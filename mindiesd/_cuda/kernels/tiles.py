"""Reading, multiplying and writing tiles. A view is one head's address, and its strides along tokens and channels."""

import os

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` may be None. Sums of int8 products are exact in float32 up to 1,024 channels."""
    sums = tl.zeros([a.shape[0], b.shape[1]], tl.float32) if total is None else total
    if _INTERPRETED:
        # It cannot multiply bfloat16, and unlike a GPU's, its sums in float32 round by the shape of the tile.
        wide = tl.dot(a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        sums += wide.to(tl.float32)
    elif a.dtype == tl.int8:
        tl.static_assert(total is None)
        sums = tl.dot(a, b, out_dtype=tl.int32).to(tl.float32)
    elif a.dtype == tl.float32:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    else:
        sums = tl.dot(a, b, sums)
    return sums


@triton.jit
def dot_as(inputs: tl.tensor, a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Multiplies float32 tiles with as many digits as the tensor at `inputs` has. TF32 has those of float16."""
    if inputs.dtype.element_ty == tl.float16:
        total = tl.dot(a, b, total)
    else:
        total = dot(a.to(inputs.dtype.element_ty), b.to(inputs.dtype.element_ty), total)
    return total


@triton.jit
def head_of(base: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    return base + sample.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def coded_head_of(base: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    return head_of(base, ((strides[0] - 3) // 2, (strides[1] - 3) // 2), sample, head)


@triton.jit
def coded_row_of(base: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    return coded_head_of(base, strides, sample, head) + row.to(tl.int64) * ((strides[2] - 3) // 2)


@triton.jit
def origins_of(
    source: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor, rows: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """Where an order took these rows from. Its strides are coded."""
    return tl.load(coded_head_of(source, strides, sample, head) + rows.to(tl.int64) * strides[2], real, other=0)


@triton.jit
def load_rows(
    view: tl.tuple, tokens: tl.tensor, present: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, TILE_D)
    pointers = view[0] + tokens.to(tl.int64)[:, None] * view[1] + channels.to(tl.int64)[None, :] * view[2]
    return tl.load(pointers, present[:, None] & (channels < DIM)[None, :], other=0.0)


@triton.jit
def view_of(base: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor) -> tl.tuple:
    return head_of(base, strides, sample, head), strides[2], strides[3]


@triton.jit
def store_rows(view: tl.tuple, tokens: tl.tensor, present: tl.tensor, rows: tl.tensor, DIM: tl.constexpr) -> None:
    channels = tl.arange(0, rows.shape[1])
    pointers = view[0] + tokens.to(tl.int64)[:, None] * view[1] + channels.to(tl.int64)[None, :] * view[2]
    tl.store(pointers, rows, present[:, None] & (channels < DIM)[None, :])


@triton.jit
def load_tile(
    matrix: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Of a small matrix whose rows are contiguous."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * stride + columns[None, :], inside, other=0.0)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def rank_of(x: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the float32 numbers. Both zeros get the same."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)

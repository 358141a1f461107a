"""The fused layers: each program reads whole rows once. csrc/ops/rows.h gives the formula."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import support
from .launch import launch

_LAYER_NORM = _HALF = tl.constexpr(1)  # in the enumerations Norm and Rotation


@triton.jit
def _rows_of(base: tl.tensor, strides: tl.tuple, index: tl.tuple) -> tl.tensor:
    return (base + index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2])[:, None]


@triton.jit
def _read(base: tl.tensor, strides: tl.tuple, index: tl.tuple, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(_rows_of(base, strides, index) + columns, inside, other=0.0).to(tl.float32)


@triton.jit
def _piece(part: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The columns of one part of a row, and which of them are real."""
    offsets = tl.arange(0, COLUMNS)[None, :]
    return part * STEP + offsets, (offsets < STEP) & (part * STEP + offsets < WIDTH)


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def _compute_rows(
    x: tl.tensor,
    weight: tl.tensor,  # any of these but `out` may be None
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    mean_out: tl.tensor,
    rstd_out: tl.tensor,
    strides: tl.tuple,  # three for each of the above
    rows: tl.int32,
    middle: tl.int32,
    inner: tl.int32,
    epsilon: tl.float32,
    NORM: tl.constexpr,
    ROTATION: tl.constexpr,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,  # real columns per part
    COLUMNS: tl.constexpr,  # STEP rounded up to a power of two
) -> None:
    PARTS: tl.constexpr = (WIDTH + STEP - 1) // STEP
    # Spare lanes repeat the last row, and write the same values again.
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)
    index = ((row // inner // middle).to(tl.int64), (row // inner % middle).to(tl.int64), (row % inner).to(tl.int64))

    # A row is held as several parts, so that a width such as 5120 wastes no lanes.
    parts = ()
    for part in tl.static_range(PARTS):
        columns, inside = _piece(part, WIDTH, STEP, COLUMNS)
        parts += (_read(x, strides[0], index, columns, inside),)
    mean = tl.zeros([ROWS, 1], tl.float32)
    residue = tl.zeros([ROWS, 1], tl.float32)
    if NORM == _LAYER_NORM:
        total = parts[0]
        for part in tl.static_range(1, PARTS):
            total += parts[part]
        mean = tl.sum(total, 1, keep_dims=True) / WIDTH
        # What rounding left of a large mean
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for part in tl.static_range(PARTS):
            columns, inside = _piece(part, WIDTH, STEP, COLUMNS)
            total += tl.where(inside, parts[part] - mean, 0.0)
        residue = tl.sum(total, 1, keep_dims=True) / WIDTH
    if NORM != 0:
        squares = tl.zeros([ROWS, COLUMNS], tl.float32)
        for part in tl.static_range(PARTS):
            columns, inside = _piece(part, WIDTH, STEP, COLUMNS)
            centred = tl.where(inside, parts[part] - mean - residue, 0.0)
            squares += centred * centred
        rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + epsilon)
    if mean_out is not None:
        tl.store(_rows_of(mean_out, strides[8], index), mean)
        tl.store(_rows_of(rstd_out, strides[9], index), rstd)

    results = ()
    for part in tl.static_range(PARTS):
        columns, inside = _piece(part, WIDTH, STEP, COLUMNS)
        y = parts[part]
        if NORM != 0:
            y = (y - mean - residue) * rstd
        if weight is not None:
            y *= _read(weight, strides[1], index, columns, inside)
        if bias is not None:
            y += _read(bias, strides[2], index, columns, inside)
        if scale is not None:
            y = y * (1 + _read(scale, strides[3], index, columns, inside)) + _read(
                shift, strides[4], index, columns, inside
            )
        if GELU:
            y = y / (1 + tl.exp(-1.702 * y))
        results += (y,)

    for part in tl.static_range(PARTS):
        columns, inside = _piece(part, WIDTH, STEP, COLUMNS)
        y = results[part]
        if ROTATION != 0:
            if ROTATION == _HALF:  # the two parts are the halves
                rotated = results[1 - part] * (2 * part - 1)
            else:
                even, odd = tl.split(tl.reshape(y, [ROWS, COLUMNS // 2, 2]))
                rotated = tl.reshape(tl.join(-odd, even), [ROWS, COLUMNS])
            y = y * _read(cos, strides[5], index, columns, inside) + rotated * _read(
                sin, strides[6], index, columns, inside
            )
        tl.store(_rows_of(out, strides[7], index) + columns, y, inside)


def choose_tiling(width: int, rotation: int) -> tuple[int, int, int]:
    """Rows per program, real columns per part, and warps. Measured on an H200."""
    step = width // 2 if rotation == _HALF.value else min(width, 1024)
    return max(1, 1024 // triton.next_power_of_2(width)), step, 2 if width <= 1024 else 4


# Triton takes longer to match arguments to a compiled kernel than these kernels take to run on an image model.
# Calling a compiled kernel directly is undocumented, so it is done only with the versions in which it is tested.
_launchers: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...]]] = {}
_MAX_LAUNCHERS = 1024


def _may_remember(device: torch.device) -> bool:
    """For AMD, Triton also compiles by the size of each tensor's allocation, which the key leaves out."""
    return support.is_tested_triton() and support.capability(device) is not None


def run_rows(
    inputs: list[Tensor | None],
    out: Tensor,
    mean: Tensor | None,
    rstd: Tensor | None,
    sizes: list[int],
    strides: list[int],
    norm: int,
    epsilon: float,
    rotation: int,
    fast_gelu: bool,
) -> None:
    tensors, width = (*inputs, out, mean, rstd), out.shape[0]
    kinds = [None if x is None else (x.dtype, x.data_ptr() % 16) for x in tensors]
    key = (out.device, width, norm, epsilon, rotation, fast_gelu, *kinds, *sizes, *strides)
    if known := _launchers.get(key):
        known[0](*tensors, *known[1])
        return
    rows, (per_program, step, warps) = sizes[0] * sizes[1] * sizes[2], choose_tiling(width, rotation)
    programs = triton.cdiv(rows, per_program)
    settings = (
        tuple(zip(strides[0::3], strides[1::3], strides[2::3], strict=True)),
        *(rows, sizes[1], sizes[2], epsilon),
        *(norm, rotation, fast_gelu, width, per_program, step, triton.next_power_of_2(step)),
    )
    compiled = launch(_compute_rows, programs, *tensors, *settings, num_warps=warps)
    if compiled is not None and _may_remember(out.device):  # the interpreter compiles nothing
        if len(_launchers) >= _MAX_LAUNCHERS:
            _launchers.clear()
        _launchers[key] = compiled[programs, 1, 1], settings

"""The summaries of mindiesd.sparse.clustered.summaries in one pass over the keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...sparse.clustered import summaries
from .launch import fitting, launch
from .tiles import head_of, load_rows

_VARIANCE_UNIT, _BIAS_GAIN = tl.constexpr(summaries.VARIANCE_UNIT), tl.constexpr(summaries.BIAS_GAIN)
_VARIANCE_POWER, _GROUPS_PER_PROGRAM = tl.constexpr(summaries.VARIANCE_POWER), tl.constexpr(64)


@triton.jit
def _centre(
    view: tl.tuple, tokens: tl.tensor, real: tl.tensor, mean: tl.tensor, DIM: tl.constexpr, TILE_D: tl.constexpr
) -> tl.tensor:
    """Stores the tokens' mean, and returns their offsets from it."""
    x, channels = load_rows(view, tokens, real, DIM, TILE_D).to(tl.float32), tl.arange(0, TILE_D)
    average = tl.sum(x, 0) / tl.sum(real.to(tl.float32))
    tl.store(mean + channels, average, channels < DIM)
    return tl.where(real[:, None], x - average[None, :], 0.0)


@triton.jit(do_not_specialize=["heads", "tokens", "free_keys", "groups", "block", "group"])
def _summarise(
    key: tl.tensor,
    value: tl.tensor,
    metric: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    bias: tl.tensor,
    harm: tl.tensor,
    covariances: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    heads: tl.int32,
    tokens: tl.int32,
    free_keys: tl.int32,
    groups: tl.int32,
    block: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program, parts, per_block = tl.program_id(0), tl.cdiv(groups, _GROUPS_PER_PROGRAM), tl.cdiv(block, group)
    head, first = (program // parts).to(tl.int64), program % parts * _GROUPS_PER_PROGRAM
    keys = (head_of(key, key_strides, head // heads, head % heads), key_strides[2], key_strides[3])
    values = (head_of(value, value_strides, head // heads, head % heads), value_strides[2], value_strides[3])
    channels, rows = tl.arange(0, TILE_D), tl.arange(0, ROWS)
    moment = load_rows((metric + head * DIM * DIM, DIM, 1), channels, channels < DIM, DIM, TILE_D) * scale * scale
    covariance = tl.zeros([TILE_D, TILE_D], tl.float32)
    for number in range(first, tl.minimum(first + _GROUPS_PER_PROGRAM, groups)):
        offset, target = number % per_block * group, head * groups + number
        start = number // per_block * block + offset
        size = tl.minimum(tl.minimum(group, block - offset), tokens - start)
        k = _centre(keys, start + rows, rows < size, key_means + target * DIM, DIM, TILE_D)
        v = _centre(values, start + rows, rows < size, value_means + target * DIM, DIM, TILE_D)
        variance = tl.sum(tl.dot(k, moment, input_precision=PRECISION) * k) / size
        variance = tl.where(variance < 0, 0.0, variance)
        root = tl.sqrt(1 + variance / _VARIANCE_UNIT)
        v = tl.where((start + rows < free_keys)[:, None], v, 0.0)
        tl.store(harm + target, tl.exp2(_VARIANCE_POWER * tl.log2(variance)) * tl.sqrt(tl.sum(v * v) / size))
        tl.store(bias + target, tl.log(size.to(tl.float32)) + _BIAS_GAIN * (root - 1))
        covariance = tl.dot(k.T, v / root, covariance, input_precision=PRECISION)
    square = covariances + program.to(tl.int64) * DIM * DIM + channels[:, None] * DIM + channels[None, :]
    tl.store(square, covariance, (channels < DIM)[:, None] & (channels < DIM)[None, :])


def summarise_groups(
    key: Tensor, value: Tensor, metric: Tensor, free_keys: int, block: int, group: int, scale: float
) -> tuple[Tensor, ...]:
    *of_groups, _ = summaries.empty_summaries(key, value, metric, free_keys, block, group)
    (batch, heads, tokens, size), groups = key.shape, of_groups[0].shape[2]
    covariances = metric.new_empty(batch, heads, triton.cdiv(groups, _GROUPS_PER_PROGRAM.value), size, size)
    launch(
        _summarise,
        covariances.shape[:3].numel(),
        *(key, value, metric.contiguous(), *of_groups, covariances, key.stride(), value.stride()),
        *(heads, tokens, free_keys, groups, block, group, scale),
        DIM=size,
        ROWS=fitting(group, group),
        TILE_D=fitting(size, 256),
        # By default tensor cores cut operands to 10 bits, which is all that 16-bit keys have.
        PRECISION="ieee" if key.element_size() == 4 else None,
        num_warps=8,
        num_stages=1,
    )
    # A sample at a time, so that the order of the sum does not depend on the batch.
    covariance = torch.stack([sample.sum(1) for sample in covariances])
    return *of_groups, covariance * (scale / free_keys)

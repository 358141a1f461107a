"""`attend` with the exact blocks in 8 bits. Tensors are BNSD.

The operator takes unrounded operands, so that a device is free in how it rounds and lays them out. A device with a
kernel of its own registers `attend_with` bound to it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import call_checked
from . import attend as unrounded
from ._registration import fake_like_first, register_step
from .block_scaling import FP8, Format, rounded, say_it_gains_no_speed
from .means import GROUP, Means
from .rotation import hadamard_order, hadamard_signs
from .tables import Blocking, BlockTables

PRECISIONS = ("fp8", "mix")
_ops = torch.ops.mindiesd_internal


class Call(NamedTuple):
    """What a kernel gets: centred keys, and operands that are already rotated."""

    query: Tensor
    key: Tensor
    value: Tensor
    tables: BlockTables
    block: int
    scale: float
    precision: str
    wants_lse: bool


class Result(NamedTuple):
    out: Tensor
    lse: Tensor
    tables: BlockTables  # the blocks that it covers, which may be more than were asked for


def fp8_key_block(block: int) -> int:
    """CANN's FP8 kernel takes keys 256 at a time."""
    return 256 if block == 128 else block


def attend_8bit(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tables: BlockTables,
    *,
    block: int,
    scale: float,
    precision: str,
    rotate: bool,
    means: Means | None = None,
) -> Tensor:
    """`"fp8"` rounds all three per block. `"mix"` rounds queries and keys to int8, and values to FP8 per channel.

    With `rotate`, a Hadamard matrix first turns the queries and keys. The means are not rounded.
    """
    stand_ins = means or (None,) * len(Means._fields)
    settings = block, GROUP, scale, precision, rotate
    return call_checked(_ops.attend_8bit.default, query, key, value, *tables, *stand_ins, *settings)


def simulate(call: Call) -> Result:
    say_it_gains_no_speed()
    if call.precision == "fp8":
        formats = Format(FP8, call.block), *[Format(FP8, fp8_key_block(call.block))] * 2
    else:
        size = call.query.shape[3]
        formats = Format(torch.int8, 1, size), Format(torch.int8, 64, size), Format(FP8, call.key.shape[2], 1)
    q, k, v = map(rounded, (call.query, call.key, call.value), formats)
    found = unrounded.attend(q, k, v, call.tables, block=call.block, scale=call.scale, wants_lse=call.wants_lse)
    return Result(*found, call.tables)


def attend_with(
    kernel: Callable[[Call], Result],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Tensor | None,
    counts: Tensor | None,
    key_means: Tensor | None,
    value_means: Tensor | None,
    bias: Tensor | None,
    slope: Tensor | None,
    block: int,
    group: int,
    scale: float,
    precision: str,
    rotate: bool,
) -> Tensor:
    # Moving all keys alike changes no softmax. The factors are powers of two that keep float16 from overflowing.
    shift = key.mean(2, keepdim=True).nan_to_num_(0, 0, 0).mul_(-0.5)
    q, k, factor = query, torch.add(shift, key, alpha=0.5), 2
    if rotate:
        order = hadamard_order(q.shape[3])
        rotation = (hadamard_signs(q.shape[3], q.device) / order).to(q.dtype)
        q, k, factor = q @ rotation, k @ rotation, 2 * order
    has_means = key_means is not None
    out, lse, tables = kernel(
        Call(q, k, value, BlockTables(blocks, counts), block, factor * scale, precision, has_means)
    )
    out = out.to(query.dtype)
    if key_means is not None:
        mask, most = tables.mask(Blocking(query, key, (block, block))), torch.finfo(query.dtype).max
        slope = None if slope is None else slope.clamp(-most, most).to(query.dtype)
        means = torch.add(shift, key_means, alpha=0.5), value_means, bias, slope
        _ops.merge_means(out, lse, query, mask, *means, block, group, 2 * scale)
    return out


def _backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    """Rounding is a staircase, so the gradient that can train a model is that of unrounded attention."""
    arguments = {name: value for name, value in a.items() if name not in ("precision", "rotate", "outputs")}
    arguments |= {"inner_precise": 0, "wants_lse": False}
    with torch.no_grad():
        outputs = _ops.attend(**arguments)
    return unrounded.gradients(arguments | {"outputs": outputs}, (grads[0], torch.zeros_like(outputs[1])))


register_step("attend_8bit", functools.partial(attend_with, simulate), fake_like_first, _backward, saves_outputs=True)

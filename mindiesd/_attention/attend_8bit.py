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
from .._registry import fake_like_first, register_step
from . import attend as unrounded
from .block_scaling import FP8, Format, rounded, say_it_gains_no_speed
from .means import GROUP, Means
from .mix import KEY_TILE, Codes, centre_of, round_operands
from .rotation import hadamard_order, hadamard_signs
from .tables import Blocking, BlockTables

PRECISIONS = ("fp8", "mix")
_ops = torch.ops.mindiesd_internal


class Call(NamedTuple):
    """A kernel gets it with centred keys, and with operands that are already rotated."""

    query: Tensor
    key: Tensor
    value: Tensor
    tables: BlockTables
    means: Means | None
    block: int
    scale: float
    precision: str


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
    """`"fp8"` rounds all three per block. `"mix"` rounds queries and keys to int8, and values and weights to FP8.

    With `rotate`, a Hadamard matrix first turns the queries and keys. The means are not rounded.
    """
    stand_ins = means or (None,) * len(Means._fields)
    settings = block, scale, precision, rotate
    return call_checked(_ops.attend_8bit.default, query, key, value, *tables, *stand_ins, *settings)


def takes_codes(precision: str, block: int) -> bool:
    return precision == "mix" and block % KEY_TILE == 0


def _formats(call: Call) -> tuple[Format, ...]:
    if call.precision == "fp8":
        return Format(FP8, call.block), *[Format(FP8, fp8_key_block(call.block))] * 2
    size = call.query.shape[3]
    return Format(torch.int8, 1, size), Format(torch.int8, KEY_TILE, size), Format(FP8, call.key.shape[2], 1)


def round_only_operands(call: Call) -> Tensor:
    say_it_gains_no_speed()
    q, k, v = map(rounded, call[:3], _formats(call))
    return unrounded.attend(q, k, v, call.tables, means=call.means, block=call.block, scale=call.scale)[0]


def with_means(call: Call, out: Tensor, lse: Tensor, mask: Tensor | None = None) -> Tensor:
    """Adds the means of the blocks that are not in `mask`, which defaults to the call's tables."""
    if call.means is None:
        return out
    query, most, slope = call.query, torch.finfo(call.query.dtype).max, call.means.slope
    mask = call.tables.mask(Blocking(query, call.key, (call.block, call.block))) if mask is None else mask
    out, slope = out.to(query.dtype), None if slope is None else slope.clamp(-most, most).to(query.dtype)
    _ops.merge_means(out, lse, query, mask, *call.means[:3], slope, call.block, GROUP, call.scale)
    return out


def _centred(call: Call, rotate: bool) -> Call:
    """Moving all keys alike changes no softmax. The factors are powers of two that keep float16 from overflowing."""
    query, key, means, scale = call.query, call.key, call.means, 2 * call.scale
    shift, slope = centre_of(key)[:, :, None].mul_(-0.5), means and means.slope
    keys = [torch.add(shift, x, alpha=0.5) for x in ((key, means.keys) if means else (key,))]
    if rotate:
        order, signs = hadamard_order(key.shape[3]), hadamard_signs(key.shape[3], key.device)
        rotation = (signs / order).to(key.dtype)
        query, keys, scale = query @ rotation, [x @ rotation for x in keys], order * scale
        slope = None if slope is None else signs @ slope.float()
    return call._replace(
        query=query, key=keys[0], means=means and means._replace(keys=keys[1], slope=slope), scale=scale
    )


def attend_with(
    kernel: Callable[[Call], Tensor],
    rounding: Callable[[Tensor, Tensor], Codes] | None,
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
    scale: float,
    precision: str,
    rotate: bool,
) -> Tensor:
    """A device that has `attend_codes` gives its `rounding`. The calls that those cannot take go to its `kernel`."""
    means = (
        None if key_means is None or value_means is None or bias is None else Means(key_means, value_means, bias, slope)
    )
    call = Call(query, key, value, BlockTables(blocks, counts), means, block, scale, precision)
    if rounding and takes_codes(precision, block) and not rotate:
        results = _ops.attend_codes(query, *rounding(key, value), blocks, counts, key.shape[2], block, scale)
        return with_means(call, *results)
    return kernel(_centred(call, rotate)).to(key.dtype)


def _backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    """Rounding is a staircase, so the gradient that can train a model is that of unrounded attention."""
    arguments = {name: value for name, value in a.items() if name not in ("precision", "rotate", "outputs")}
    arguments |= {"group": GROUP, "wants_lse": False}
    grad = grads[0]
    if grad.device.type == "npu" and grad.dtype == torch.float32:  # as in the forward pass
        operands = [name for name in ("query", "key", "value", "key_means", "value_means") if a[name] is not None]
        arguments, grad = arguments | {name: a[name].bfloat16() for name in operands}, grad.bfloat16()
    with torch.no_grad():
        outputs = _ops.attend(**arguments)
    return unrounded.gradients(arguments | {"outputs": outputs}, (grad, torch.zeros_like(outputs[1])))


_plain = functools.partial(attend_with, round_only_operands, round_operands)
register_step("attend_8bit", _plain, fake_like_first, _backward, saves_outputs=True)

"""`attend` with the exact blocks in 8 bits. Tensors are BNSD.

The operator takes unrounded operands, so that a device is free in how it rounds and lays them out. A device with a
kernel of its own registers `attend_with` bound to it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments import call_checked
from .._registry import fake_like_first, register_step
from . import attend as unrounded
from .block_scaling import FP8, Format, round_to_fp8_, rounded, say_it_gains_no_speed
from .means import GROUP, Means
from .rotation import hadamard_order, hadamard_signs
from .tables import Blocking, BlockTables, count_blocks, pieces

PRECISIONS = ("fp8", "mix")
KEY_TILE = 64  # in "mix", these many keys share a scale, and so do a query's weights for them
_SCORES = 2**20  # that the simulation holds at once
_ops = torch.ops.mindiesd_internal


class Call(NamedTuple):
    """What a kernel gets: centred keys, and operands that are already rotated."""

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


def fits_mix_kernel(call: Call) -> bool:
    is_tiled = call.block % KEY_TILE == 0 and call.query.shape[3] <= 256
    return call.precision == "mix" and is_tiled and call.query.numel() > 0 and call.key.numel() > 0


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


def _with_fp8_weights(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over float32 matrices, and its log-sum-exp. Each tile's largest weight is scaled to 256."""
    missing = -len(k) % KEY_TILE
    scores = pad(q @ k.T, (0, missing), value=-math.inf).unflatten(1, (-1, KEY_TILE))
    largest = scores.amax(2, keepdim=True)
    top = largest.amax(1, keepdim=True)
    weights, shares = scores.sub_(largest).exp_().mul_(256), (largest - top).exp_() / 256
    total = (weights.sum(2, keepdim=True) * shares).sum(1)
    out = round_to_fp8_(weights).mul_(shares / total[:, None]).flatten(1)[:, : len(k)] @ v
    return out, (top[:, 0] + total.log())[:, 0]


def simulate(call: Call) -> Tensor:
    """Rounds all that the GPU's kernel rounds. It reads the tables on the host."""
    if not fits_mix_kernel(call):
        return round_only_operands(call)
    say_it_gains_no_speed()
    (batch, heads, tokens, _), block = call.query.shape, call.block
    mask = call.tables.mask(Blocking(call.query, call.key, (block, block)))
    out, lse = call.query.new_zeros(call.query.shape), torch.full_like(unrounded.empty_result(call.query)[1], -math.inf)
    key_blocks = torch.arange(call.key.shape[2], device=out.device) // block
    for sample, head in itertools.product(range(batch), range(heads)):
        operands = (x[sample, head * x.shape[1] // heads].float()[None, None] for x in call[:3])
        q, k, v = (rounded(x, form)[0, 0] for x, form in zip(operands, _formats(call), strict=True))
        most = v.nan_to_num(0).abs().amax(0)
        for start, kept in zip(range(0, tokens, block), mask[sample, head], strict=True):
            chosen, count = kept[key_blocks].nonzero()[:, 0], min(block, tokens - start)
            keys, values = (x if len(chosen) == len(x) else x.index_select(0, chosen) for x in (k, v))
            for part in pieces(count if len(chosen) else 0, count_blocks(count * len(chosen), _SCORES)):
                rows = slice(start + part.start, start + part.stop)
                found, lse[sample, head, rows] = _with_fp8_weights(q[rows] * call.scale, keys, values)
                out[sample, head, rows] = found.clamp_(-most, most)
    return with_means(call, out, lse, mask)


def attend_with(
    kernel: Callable[[Call], Tensor],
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
    # Moving all keys alike changes no softmax. The factors are powers of two that keep float16 from overflowing.
    shift = key.mean(2, keepdim=True).nan_to_num_(0, 0, 0).mul_(-0.5)
    keys, scale = [torch.add(shift, x, alpha=0.5) for x in (key, key_means) if x is not None], 2 * scale
    if rotate:
        order, signs = hadamard_order(key.shape[3]), hadamard_signs(key.shape[3], key.device)
        rotation = (signs / order).to(key.dtype)
        query, keys, scale = query @ rotation, [x @ rotation for x in keys], order * scale
        slope = None if slope is None else signs @ slope.float()
    means = None if value_means is None or bias is None else Means(keys[1], value_means, bias, slope)
    return kernel(Call(query, keys[0], value, BlockTables(blocks, counts), means, block, scale, precision)).to(
        key.dtype
    )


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


register_step("attend_8bit", functools.partial(attend_with, simulate), fake_like_first, _backward, saves_outputs=True)

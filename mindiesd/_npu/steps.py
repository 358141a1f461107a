"""The NPU's forms of the steps around the attention kernel. Their plain forms say what each computes.

CANN casts a whole input to float32 before it reduces to that dtype, so these reduce in the input's own.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import means as plain_means
from .._attention import reorder as plain_order
from .._attention.dense.sdpa import with_equal_heads
from .._attention.means import Means, group_sizes, sums_of
from .._attention.tables import count_blocks, pieces
from .._torch import without_autocast
from . import flash

_MOST_HALF = torch.finfo(torch.float16).max
_library = torch.library.Library("mindiesd_internal", "IMPL")


def _means_of(x: Tensor, size: int) -> Tensor:
    """Of stretches of tokens. The last may be short. They have the dtype of `x`, or float32."""
    count, common = x.shape[2] // size, math.gcd(x.shape[2], size)
    if x.shape[2] % size and common >= 8:  # CANN would copy the slices below, so first reduce what needs none
        return _means_of(x.unflatten(2, (-1, common)).mean(3).float(), size // common)
    means = x[:, :, : count * size].unflatten(2, (count, size)).mean(3)
    return torch.cat([means, x[:, :, count * size :].mean(2, keepdim=True)], 2) if x.shape[2] % size else means


def reorder_operands(*arguments: Any) -> list[Tensor]:
    return plain_order.reorder_operands(*arguments, means_of=_means_of)  # type: ignore[misc]


def pool_groups(key: Tensor, value: Tensor, block: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
    if block % group:
        return plain_means.pool_groups(key, value, block, group)
    (batch, heads, tokens, _), per_block = key.shape, block // group
    count, (key_means, value_means) = tokens // group, (_means_of(x, group).to(x.dtype) for x in (key, value))
    # The spread comes from distances, because squared norms in half precision would cancel to nothing.
    whole = key[:, :, : count * group].unflatten(2, (count, group)) - key_means[:, :, :count, None]
    wide = torch.float32 if key.dtype == torch.float16 else None  # or the norms would overflow
    norms = [torch.linalg.vector_norm(whole, dim=4, dtype=wide).view(batch, heads, count * group)]
    if tokens % group:
        norms.append(torch.linalg.vector_norm(key[:, :, count * group :] - key_means[:, :, count:], dim=3, dtype=wide))
    squares = sums_of(torch.cat(norms, 2).float().square()[..., None], block)
    spread = squares / sums_of(group_sizes(tokens, block, key.device, group)[:, None], per_block)
    return key_means.contiguous(), value_means.contiguous(), spread[..., 0].contiguous()


class Stretch(NamedTuple):
    """Some blocks of queries, as flash attention has seen them: each block is a head, and each head a sample."""

    tokens: slice
    operands: tuple[Tensor, Tensor, Tensor]
    scale: float
    bias: Tensor
    result: flash.Result
    lse: Tensor  # [batch, heads, tokens]


def attend_to_means(
    query: Tensor, mask: Tensor, means: Means, block: int, group: int, scale: float
) -> Iterator[Stretch]:
    """Attention over the groups of the blocks that are not in `mask`, without the slope.

    CANN's flash attention takes a row of bias for each head. That row hides the groups that a block attends to exactly.
    """
    batch, heads, tokens, size = query.shape
    keys, scale = flash.with_usable_scale(means.keys, scale)
    bias, top = (with_equal_heads(query, x) for x in flash.as_bias(means.bias, scale, query.dtype))
    keys, values = (with_equal_heads(query, x).flatten(0, 1)[:, None] for x in (keys, means.values))
    whole = tokens // block
    for blocks in (
        *pieces(whole, count_blocks(whole, flash.MOST_HEADS)),
        *[slice(whole, whole + 1)] * (tokens % block > 0),
    ):
        own = slice(blocks.start * block, blocks.stop * block)
        is_exact = mask[:, :, blocks].repeat_interleave(count_blocks(block, group), 3)[..., : bias.shape[2]]
        rows = torch.where(is_exact, flash.hiding_bias(query.dtype), bias[:, :, None]).flatten(0, 1)[:, :, None]
        operands = query[:, :, own].reshape(*rows.shape[:2], -1, size), keys, values
        result = flash.attend(*operands, scale, "BNSD", pse=rows)
        lse = result.log_sum_exp().view(batch, heads, rows.shape[1], -1) + top[..., None]
        lse.masked_fill_(mask[:, :, blocks].all(3, keepdim=True), -torch.inf)
        yield Stretch(own, operands, scale, rows, result, lse.flatten(2))


def merge_means(
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    mask: Tensor,
    key_means: Tensor,
    value_means: Tensor,
    bias: Tensor,
    slope: Tensor | None,
    block: int,
    group: int,
    scale: float,
) -> None:
    means = Means(key_means, value_means, bias, slope)
    if not flash.fits(query[:, :1, :block], key_means):
        return plain_means.merge_means(out, lse, query, mask, *means, block, group, scale)
    parts = [
        (x.result.out.view(*x.lse.shape, -1), x.lse) for x in attend_to_means(query, mask, means, block, group, scale)
    ]
    other, other_lse = (torch.cat(each, 2).contiguous() for each in zip(*parts, strict=True))
    del parts
    if slope is not None:
        by_key_head = (len(query) * slope.shape[1], -1, query.shape[3])
        other.view(by_key_head).baddbmm_(query.reshape(by_key_head), slope.flatten(0, 1))
        if out.dtype == torch.float16:
            other.clamp_(-_MOST_HALF, _MOST_HALF)  # the slope may overshoot values near the end of the range
    out.lerp_(other, (other_lse - lse).sigmoid().to(out.dtype)[..., None])
    lse.copy_(torch.logaddexp(lse, other_lse))


def serve_on_npu(step: Callable[..., Any]) -> None:
    """Makes it the NPU's form of the internal operator of its name."""

    def in_its_own_dtypes(*arguments: Any) -> Any:
        with without_autocast():
            return step(*arguments)

    _library.impl(step.__name__, in_its_own_dtypes, "PrivateUse1")


for _step in (reorder_operands, pool_groups, merge_means):
    serve_on_npu(_step)

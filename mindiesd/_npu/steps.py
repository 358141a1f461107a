"""The NPU's forms of the steps around the attention kernel. Their plain forms say what each computes.

CANN casts a whole input to float32 before it reduces to that dtype, so these reduce in the input's own.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._attention import means as plain_means
from .._attention.dense.sdpa import with_equal_heads
from .._attention.means import group_sizes, sums_of
from .._attention.reorder import reorder
from .._attention.tables import count_blocks, pieces
from .._torch import without_autocast
from . import flash

_MOST_HALF = torch.finfo(torch.float16).max
_library = torch.library.Library("mindiesd_internal", "IMPL")


def _means_of(x: Tensor, size: int) -> Tensor:
    """Of stretches of tokens. The last may be short."""
    count, common = x.shape[2] // size, math.gcd(x.shape[2], size)
    if x.shape[2] % size and common >= 8:  # CANN would copy the slices below, so first reduce what needs none
        return _means_of(x.unflatten(2, (-1, common)).mean(3).float(), size // common).to(x.dtype)
    means = x[:, :, : count * size].unflatten(2, (count, size)).mean(3)
    return torch.cat([means, x[:, :, count * size :].mean(2, keepdim=True)], 2) if x.shape[2] % size else means


def reorder_and_pool(x: Tensor, source: Tensor, destination: Tensor, block: int) -> tuple[Tensor, Tensor]:
    ordered = reorder(x, source, destination, False)
    return ordered, _means_of(ordered, block).float().contiguous()


def pool_groups(key: Tensor, value: Tensor, block: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
    if block % group:
        return plain_means.pool_groups(key, value, block, group)
    (batch, heads, tokens, _), per_block = key.shape, block // group
    count, key_means = tokens // group, _means_of(key, group)
    # The spread comes from distances, because squared norms in half precision would cancel to nothing.
    whole = key[:, :, : count * group].unflatten(2, (count, group)) - key_means[:, :, :count, None]
    norms = [torch.linalg.vector_norm(whole, dim=4).view(batch, heads, count * group)]
    if tokens % group:
        norms.append(torch.linalg.vector_norm(key[:, :, count * group :] - key_means[:, :, count:], dim=3))
    squares = sums_of(torch.cat(norms, 2).float().square()[..., None], block)
    spread = squares / sums_of(group_sizes(tokens, block, key.device, group)[:, None], per_block)
    return key_means.contiguous(), _means_of(value, group).contiguous(), spread[..., 0].contiguous()


def _attend_to_means(
    query: Tensor, mask: Tensor, keys: Tensor, values: Tensor, bias: Tensor, block: int, group: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention over the groups of the blocks that are not in `mask`, and its log-sum-exp.

    CANN's flash attention takes a row of bias for each head. So each block of queries becomes a head, each head a
    sample, and the row hides the groups that the block attends to exactly.
    """
    batch, heads, tokens, size = query.shape
    keys, scale = flash.with_usable_scale(keys, scale)
    bias, top = (with_equal_heads(query, x) for x in flash.as_bias(bias, scale, query.dtype))
    keys, values = (with_equal_heads(query, x).flatten(0, 1)[:, None] for x in (keys, values))
    whole, outputs, sums = tokens // block, [], []
    stretches = [
        *pieces(whole, count_blocks(whole, flash.MOST_HEADS)),
        *[slice(whole, whole + 1)] * (tokens % block > 0),
    ]
    for blocks in stretches:
        q = query[:, :, blocks.start * block : blocks.stop * block]
        is_exact = mask[:, :, blocks].repeat_interleave(count_blocks(block, group), 3)[..., : bias.shape[2]]
        rows = torch.where(is_exact, flash.hiding_bias(q.dtype), bias[:, :, None]).flatten(0, 1)[:, :, None]
        result = flash.attend(q.reshape(*rows.shape[:2], -1, size), keys, values, scale, "BNSD", pse=rows)
        lse = result.log_sum_exp().view(batch, heads, rows.shape[1], -1) + top[..., None]
        outputs.append(result.out.view(q.shape))
        sums.append(lse.masked_fill_(mask[:, :, blocks].all(3, keepdim=True), -torch.inf).flatten(2))
    return torch.cat(outputs, 2).contiguous(), torch.cat(sums, 2)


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
    if not flash.fits(query[:, :1, :block], key_means):
        means = key_means, value_means, bias, slope
        return plain_means.merge_means(out, lse, query, mask, *means, block, group, scale)
    other, other_lse = _attend_to_means(query, mask, key_means, value_means, bias, block, group, scale)
    if slope is not None:
        by_key_head = (len(query) * slope.shape[1], -1, query.shape[3])
        other.view(by_key_head).baddbmm_(query.reshape(by_key_head), slope.flatten(0, 1))
        if out.dtype == torch.float16:
            other.clamp_(-_MOST_HALF, _MOST_HALF)  # the slope may overshoot values near the end of the range
    out.lerp_(other, (other_lse - lse).sigmoid().to(out.dtype)[..., None])
    lse.copy_(torch.logaddexp(lse, other_lse))


def _in_its_own_dtypes(step: Callable[..., Any], *arguments: Any) -> Any:
    with without_autocast():
        return step(*arguments)


for _step in (reorder_and_pool, pool_groups, merge_means):
    _library.impl(_step.__name__, functools.partial(_in_its_own_dtypes, _step), "PrivateUse1")

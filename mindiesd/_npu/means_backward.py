"""The gradient of the means of dropped blocks on the NPU, from that of CANN's flash attention.

The kernel knows neither the slope, nor the gradient of a bias or of a log-sum-exp. The slope is taken out of the result
that it reads. The other two ride in an extra channel, which is 1 in the queries, -1 in the result, the log-sum-exp's
gradient in the result's, and 0 in the keys and values.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._attention import means as plain_means
from .._attention.means import Means
from .._attention.tables import Blocking, BlockTables
from . import flash
from .steps import attend_to_means, serve_on_npu


def means_backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    blocks: Tensor,
    counts: Tensor | None,
    key_means: Tensor,
    value_means: Tensor,
    bias: Tensor,
    slope: Tensor | None,
    block: int,
    group: int,
    scale: float,
) -> list[Tensor]:
    (batch, key_heads, groups, size), extra = key_means.shape, 16 - key_means.shape[3] % 16
    if not flash.fits(query[:, :1, :block], key_means):
        given = grad_out, grad_lse, out, lse, query, key, blocks, counts, key_means, value_means, bias, slope
        return plain_means.means_backward(*given, block, group, scale)

    def by_key_head(x: Tensor) -> Tensor:
        return x.reshape(batch, key_heads, -1, size)

    mask = BlockTables(blocks, counts).mask(Blocking(query, key, (block, block)))
    wide_means = Means(pad(key_means, (0, extra)), pad(value_means, (0, extra)), bias)
    if slope is not None:
        rounded_slope = slope.clamp(-torch.finfo(query.dtype).max, torch.finfo(query.dtype).max).to(query.dtype)
        out = out - (by_key_head(query) @ rounded_slope).view(out.shape)
    upstream, grad_query = query.new_empty(query.shape), query.new_empty(query.shape)
    sums = key_means.new_zeros((2, batch, key_heads, groups, size + extra), dtype=torch.float32)
    for stretch in attend_to_means(pad(query, (0, extra), value=1), mask, wide_means, block, group, scale):
        own, shape = stretch.tokens, stretch.result.out.shape
        # The kernel's weights sum to 1, so the means' share of the whole softmax goes into what it is given.
        share = (stretch.lse - lse[:, :, own]).clamp_(max=0).exp_()[..., None]
        upstream[:, :, own] = weighted = grad_out[:, :, own] * share.to(query.dtype)
        of_lse = pad((grad_lse[:, :, own, None] * share).to(query.dtype), (0, extra - 1))
        result = stretch.result._replace(out=pad(out[:, :, own], (0, extra), value=-1).reshape(shape))
        of_queries, *of_means = flash.gradients(
            torch.cat([weighted, of_lse], 3).reshape(shape), stretch.operands, result, stretch.scale, stretch.bias
        )
        grad_query[:, :, own] = of_queries.reshape(*stretch.lse.shape, -1)[..., :size]
        sums += torch.stack(of_means).view(2, batch, key_heads, -1, groups, size + extra).sum(3, dtype=torch.float32)
    of_keys, of_values = sums[0, ..., :size] * (scale / stretch.scale), sums[1, ..., :size]
    found = [grad_query, of_keys.to(query.dtype), of_values.to(query.dtype), sums[0, ..., size] / stretch.scale]
    if slope is not None:
        grad_query += (by_key_head(upstream) @ rounded_slope.mT).view(query.shape)
        wide = torch.float32 if query.dtype == torch.float16 else query.dtype  # it is a sum over all the queries
        found.append((by_key_head(query).to(wide).mT @ by_key_head(upstream).to(wide)).to(slope.dtype))
    return [x.contiguous() for x in found]


serve_on_npu(means_backward)

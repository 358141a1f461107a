"""`precision="mix"`: queries and keys in int8, and values and the softmax's weights in FP8. Tensors are BNSD.

These are the plain forms of CUDA's kernels. They round all that the kernels round.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._linear import int8
from .._registry import register_step
from .attend import empty_result, refuse_training
from .block_scaling import FP8, round_to_fp8_, say_it_gains_no_speed
from .groups import by_heads
from .tables import Blocking, BlockTables, count_blocks, pieces

KEY_TILE = 64  # these many keys share a scale, and so do a query's weights for them
TINY = torch.finfo(torch.float32).tiny  # the least scale
_SCORES = 2**20  # that the plain form holds at once


class Codes(NamedTuple):
    """Rounded keys and values. Tokens are padded with zeros to whole tiles, and channels to `padded_size`."""

    keys: Tensor  # int8, of their offsets from `centre`
    key_scales: Tensor  # for each tile; it is not finite if one of the keys is not
    values: Tensor  # [batch, heads, channels, tokens], as an FP8 product needs them; NaN for what is not finite
    value_scales: Tensor  # for each channel
    centre: Tensor  # the mean key, which would use up the digits


def padded_size(size: int) -> int:
    return max(32, 1 << (int(size) - 1).bit_length())  # an 8-bit product sums at least 32 channels


def empty_codes(key: Tensor) -> Codes:
    from .._cuda.support import capability  # that package imports this module

    *heads, tokens, size = key.shape
    value_dtype = FP8 if (capability(key.device) or 0) >= 89 else torch.float16  # Ampere has no FP8
    tiles, width = count_blocks(tokens, KEY_TILE), padded_size(size)
    return Codes(
        key.new_empty((*heads, tiles * KEY_TILE, width), dtype=torch.int8),
        key.new_empty((*heads, tiles), dtype=torch.float32),
        key.new_empty((*heads, width, tiles * KEY_TILE), dtype=value_dtype),
        key.new_empty((*heads, width), dtype=torch.float32),
        key.new_empty((*heads, size)),
    )


def blocking_of(query: Tensor, codes: Tensor, length: int, block: int) -> Blocking:
    return Blocking(query, query.new_empty(()).expand(*codes.shape[:2], length, query.shape[3]), (block, block))


def centre_of(key: Tensor) -> Tensor:
    return key.mean(2).nan_to_num_(0, 0, 0).contiguous()


def _round_heads(key: Tensor, value: Tensor, centre: Tensor) -> list[Tensor]:
    heads, tokens, size = key.shape
    padding = 0, padded_size(size) - size, 0, -tokens % KEY_TILE
    k, v = pad(key.float() - centre[:, None], padding), pad(value.float(), padding)
    keys, key_scales = int8.quantize(k.reshape(-1, KEY_TILE * k.shape[2]))
    v = v.nan_to_num(math.nan, math.nan, math.nan)
    value_scales = (v.abs().nan_to_num_(0).amax(1) / 448).clamp_(min=TINY)
    return [keys.view(k.shape), key_scales.view(heads, -1), (v / value_scales[:, None]).mT.to(FP8), value_scales]


def round_operands(key: Tensor, value: Tensor) -> Codes:
    centre = centre_of(key)
    return Codes._make([*by_heads(_round_heads, key, value, centre), centre])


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


def attend_codes(
    query: Tensor,
    keys: Tensor,
    key_scales: Tensor,
    values: Tensor,
    value_scales: Tensor,
    centre: Tensor,
    blocks: Tensor | None,
    counts: Tensor | None,
    length: int,
    block: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Attention over `length` rounded keys, and its log-sum-exp. This form reads the tables on the host."""
    say_it_gains_no_speed()
    (batch, heads, tokens, size), keys = query.shape, keys[:, :, :length, : query.shape[3]]
    mask = BlockTables(blocks, counts).mask(blocking_of(query, keys, length, block))
    out, lse = empty_result(query)
    out, lse = out.zero_(), lse.fill_(-math.inf)
    positions = torch.arange(length, device=out.device)
    for sample, head in itertools.product(range(batch), range(heads)):
        own, exact = (sample, head * keys.shape[1] // heads), query[sample, head].float()
        q, k = int8.dequantize(*int8.quantize(exact)), keys[own] * key_scales[own][positions // KEY_TILE, None]
        v, most = (values[own].float().T * value_scales[own])[:length, :size], 448 * value_scales[own][:size]
        for start, kept in zip(range(0, tokens, block), mask[sample, head], strict=True):
            chosen, count = kept[positions // block].nonzero()[:, 0], min(block, tokens - start)
            operands = [x if len(chosen) == len(x) else x.index_select(0, chosen) for x in (k, v)]
            for part in pieces(count if len(chosen) else 0, count_blocks(count * len(chosen), _SCORES)):
                rows = slice(start + part.start, start + part.stop)
                found, lse[sample, head, rows] = _with_fp8_weights(q[rows] * scale, *operands)
                out[sample, head, rows] = found.clamp_(-most, most)
        lse[sample, head] += exact @ centre[own].float() * scale
    return out, lse


register_step("attend_codes", attend_codes, empty_result, refuse_training)

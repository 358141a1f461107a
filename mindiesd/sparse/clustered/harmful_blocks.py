"""Clustered attention's selection: the blocks whose means would stand in worst. Tensors are BNSD."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._attention.groups import by_heads, working_dtype
from ..._attention.tables import count_blocks, pieces
from ..._registry import register_step

_SCORES_PER_PIECE = {True: 2**18, False: 2**27}  # by whether the CPU's cache should hold them
FAR = 1e30  # beyond every logarithm of a harm


def _harm_of_heads(
    free: tuple[int, int], per_block: list[int], scale: float, queries: Tensor, keys: Tensor, bias: Tensor, harm: Tensor
) -> list[Tensor]:
    (rows, columns), (per_row, per_column), dtype, parts = free, per_block, working_dtype(keys), []
    # A short last block repeats its last group of queries, and gets groups of keys that have no weight.
    places = torch.arange(rows * per_row, device=queries.device).clamp(max=queries.shape[1] - 1)
    queries = pad(queries.to(dtype).index_select(1, places).nan_to_num_(0, 0, 0), (0, 1), value=1)
    missing, keys = (0, -keys.shape[1] % per_column), keys.to(dtype)
    # The bias is one more channel. Offsets that all keys share change no weight, and would use up the digits.
    bias = pad(bias - bias.amin(1, keepdim=True), missing, value=-FAR).to(dtype)
    keys = torch.cat([pad((keys - keys.mean(1, keepdim=True)) * scale, (0, 0, *missing)), bias[..., None]], 2)
    log_harm = pad(harm, missing).clamp(min=1 / FAR).log()[:, None]
    for own in pieces(rows, count_blocks(queries.shape[:2].numel() * keys.shape[1], _SCORES_PER_PIECE[keys.is_cpu])):
        weights = (queries[:, own.start * per_row : own.stop * per_row] @ keys.mT).log_softmax(2)
        parts.append((weights.unflatten(1, (-1, per_row)).amax(2) + log_harm).unflatten(2, (-1, per_column)).amax(3))
    # What is not finite takes no blocks from the other heads.
    found = torch.cat(parts, 1)[..., :columns].nan_to_num(-FAR, -FAR, -FAR)
    return [found.scatter_(2, found.argmax(2, keepdim=True), FAR)]


def block_harm(
    query_means: Tensor,
    key_means: Tensor,
    bias: Tensor,
    harm: Tensor,
    rows: int,
    columns: int,
    groups_per_block: list[int],
    scale: float,
) -> Tensor:
    """`[batch, heads, rows, columns]`: the logarithm of the harm of dropping each of the first pairs of blocks.

    The harm of a pair of groups is the weight that the mean query gives the keys, times their own `harm`. A pair of
    blocks counts as its worst pair of groups. The worst of each row is raised above all others, so that none is empty.
    """
    of_keys = [key_means, bias, harm]
    if (shared := query_means.shape[1] // key_means.shape[1]) > 1:
        of_keys = [x.repeat_interleave(shared, 1) for x in of_keys]
    of_heads = functools.partial(_harm_of_heads, (rows, columns), groups_per_block, scale)
    return by_heads(of_heads, query_means, *of_keys)[0]


def _keep_in_sample(harm: Tensor, keep: int) -> Tensor:
    """By a threshold, because the NPU scatters a long row one entry at a time."""
    least = harm.topk(keep, sorted=False).values.amin()
    above, tied, counter = harm > least, harm == least, torch.int32 if len(harm) < 2**31 else torch.int64
    return above | (tied & (tied.cumsum(0, dtype=counter) <= keep - above.sum(dtype=counter)))


def harmful_blocks(harm: Tensor, keep: int, rows: int, columns: int) -> Tensor:
    """A block mask with each sample's `keep` most harmful pairs, over all its heads, and those that `harm` lacks.

    Ties go to the earlier pair.
    """
    mask = harm.new_ones((*harm.shape[:2], rows, columns), dtype=torch.bool)
    for own, sample in zip(mask, harm, strict=True):
        own[:, : harm.shape[2], : harm.shape[3]] = _keep_in_sample(sample.flatten(), keep).view(sample.shape)
    return mask


def _fake_harm(
    query_means: Tensor, keys: Tensor, bias: Tensor, harm: Tensor, rows: int, columns: int, *_: Any
) -> Tensor:
    return query_means.new_empty((*query_means.shape[:2], rows, columns))


def _fake_mask(harm: Tensor, keep: int, rows: int, columns: int) -> Tensor:
    return harm.new_empty((*harm.shape[:2], rows, columns), dtype=torch.bool)


register_step("block_harm", block_harm, _fake_harm)
register_step("harmful_blocks", harmful_blocks, _fake_mask)

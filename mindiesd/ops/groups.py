"""What the steps of clustered attention share: how they walk over heads, and read tokens as groups."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .means import count_groups, group_sizes
from .tables import count_blocks, pieces

_SAMPLE = 1021  # a prime, so that it keeps in step with no grid


def by_heads(function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Applies `function` to `[heads, ...]` parts of `[batch, heads, ...]` tensors. The last has the fewest heads.

    Each sample goes alone, so that not even its rounding depends on the batch. The CPU also takes one key head at a
    time, which stays in its cache; an accelerator takes a quarter of them, since it pays for each launch.
    """
    (batch, heads), results = tensors[-1].shape[:2], []
    for sample in range(batch):
        for part in pieces(heads, heads if tensors[0].is_cpu else 4):
            results.append(function(*(x[sample].unflatten(0, (heads, -1))[part].flatten(0, 1) for x in tensors)))
    return [torch.cat(parts).unflatten(0, (batch, -1)) for parts in zip(*results, strict=True)]


def spaced(count: int, device: torch.device) -> Tensor:
    """Up to about a thousand evenly spaced positions."""
    size = torch.sym_min(count, _SAMPLE)
    return ((torch.arange(size, dtype=torch.float32, device=device) + 0.5) * count / size).long().clamp(max=count - 1)


def finite_sample(x: Tensor, positions: Tensor, heads: int) -> Tensor:
    """Tokens of `[..., some heads, tokens, size]` as float32 `[..., heads, n, size]`. One NaN must not spoil a head."""
    sample = x.index_select(-2, positions).float().nan_to_num(0, 0, 0)
    if x.shape[-3] < heads:
        return sample.repeat_interleave(heads // x.shape[-3], -3)
    return sample.unflatten(-3, (heads, -1)).flatten(-3, -2)


def group_members(tokens: int, block: int, group: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`[groups, width]` positions, and weights that sum to 1. A short group repeats its last token with weight 0."""
    groups = torch.arange(count_groups(tokens, block, group), dtype=torch.int32, device=device)[:, None]
    sizes, per_block = group_sizes(tokens, block, device, group)[:, None], count_blocks(block, group)
    offsets = torch.arange(torch.sym_min(block, group), dtype=torch.int32, device=device)
    positions = groups // per_block * block + groups % per_block * group + offsets.minimum(sizes - 1)
    return positions, (offsets < sizes) / sizes


def grouped(x: Tensor, positions: Tensor) -> Tensor:
    """Float32 `[..., groups, width, size]`."""
    return x.index_select(-2, positions.flatten()).float().unflatten(-2, positions.shape)

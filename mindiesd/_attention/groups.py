"""What the steps of clustered attention share: how they walk over heads, and read tokens as groups."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .means import count_groups, group_sizes
from .tables import count_blocks, pieces


def by_heads(function: Callable[..., Sequence[Tensor]], *tensors: Tensor, parts: int = 1) -> list[Tensor]:
    """Applies `function` to `[heads, ...]` parts of `[batch, heads, ...]` tensors.

    Each sample goes alone, so that not even its rounding depends on the batch. The CPU also takes one head at a
    time, which stays in its cache; an accelerator, which pays for each launch, takes them in `parts` parts.
    """
    (batch, heads), results = tensors[0].shape[:2], []
    for sample in range(batch):
        for part in pieces(heads, heads if tensors[0].is_cpu else parts):
            results.append(function(*(x[sample, part] for x in tensors)))
    return [torch.cat(each).unflatten(0, (batch, -1)) for each in zip(*results, strict=True)]


def group_members(tokens: int, block: int, group: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`[groups, width]` positions, and weights that sum to 1. A short group repeats its last token with weight 0."""
    groups = torch.arange(count_groups(tokens, block, group), dtype=torch.int32, device=device)[:, None]
    sizes, per_block = group_sizes(tokens, block, device, group)[:, None], count_blocks(block, group)
    offsets = torch.arange(torch.sym_min(block, group), dtype=torch.int32, device=device)
    positions = groups // per_block * block + groups % per_block * group + offsets.minimum(sizes - 1)
    return positions, (offsets < sizes).float() / sizes


def grouped(x: Tensor, positions: Tensor) -> Tensor:
    """Float32 `[..., groups, width, size]`."""
    return x.index_select(-2, positions.flatten()).float().unflatten(-2, positions.shape)

"""What the steps of clustered attention share: how they walk over heads, and read tokens as groups."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._native.loader import native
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
    joined = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    return [x.contiguous().unflatten(0, (batch, -1)) for x in joined]


def working_dtype(x: Tensor) -> torch.dtype:
    """Of the steps' products. Float16 lacks the range for them, and some CPUs the instructions for bfloat16."""
    is_fast = not x.is_cpu or native.facts.instruction_set() in ("amx", "avx512_bf16")
    return x.dtype if x.dtype == torch.bfloat16 and is_fast else torch.float32


def parts_for(x: Tensor) -> int:
    """For `by_heads`, so that copies in the working dtype take no more memory than `x` does."""
    return 1 if working_dtype(x) == x.dtype else 2


def group_members(tokens: int, block: int, group: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`[groups, width]` positions, and weights that sum to 1. A short group repeats its last token with weight 0."""
    groups = torch.arange(count_groups(tokens, block, group), dtype=torch.int32, device=device)[:, None]
    sizes, per_block = group_sizes(tokens, block, device, group)[:, None], count_blocks(block, group)
    offsets = torch.arange(torch.sym_min(block, group), dtype=torch.int32, device=device)
    positions = groups // per_block * block + groups % per_block * group + offsets.minimum(sizes - 1)
    return positions, (offsets < sizes).float() / sizes


def grouped(x: Tensor, positions: Tensor) -> Tensor:
    """`[..., groups, width, size]`, which is a view if no group is short."""
    members = x if positions.numel() == x.shape[-2] else x.index_select(-2, positions.flatten())
    return members.unflatten(-2, positions.shape)

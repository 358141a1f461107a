"""The differentiable all-to-all between sharded tokens and sharded heads. Tensors are BSND."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..._attention.ranks import AllToAll


def gather_tokens(tensors: Sequence[Tensor], lengths: list[int], group: dist.ProcessGroup) -> list[Tensor]:
    """From this rank's tokens of all heads to all tokens of this rank's heads, in one collective for all tensors."""
    ranks, own = len(lengths), tensors[0].shape[1]
    # With tokens outermost, what arrives is already in sequence order.
    parts = [x.unflatten(2, (ranks, x.shape[2] // ranks)).permute(2, 1, 0, 3, 4) for x in tensors]
    rows = AllToAll.apply(torch.cat(parts, dim=3).flatten(0, 1), [own] * ranks, lengths, group)
    return list(rows.transpose(0, 1).split([part.shape[3] for part in parts], dim=2))


def gather_heads(x: Tensor, lengths: list[int], group: dist.ProcessGroup) -> Tensor:
    """The inverse of `gather_tokens`."""
    ranks, own = len(lengths), lengths[dist.get_rank(group)]
    rows = AllToAll.apply(x.transpose(0, 1), lengths, [own] * ranks, group)
    return rows.unflatten(0, (ranks, own)).permute(2, 1, 0, 3, 4).flatten(2, 3)

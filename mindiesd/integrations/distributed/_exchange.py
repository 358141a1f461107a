"""The differentiable all-to-all between sharded tokens and sharded heads. Tensors are BSND."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    """torch.distributed's differentiable versions are deprecated or private."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.reverse = received, sent, group
        out = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


def gather_tokens(tensors: Sequence[Tensor], lengths: list[int], group: dist.ProcessGroup) -> list[Tensor]:
    """From this rank's tokens of all heads to all tokens of this rank's heads, in one collective for all tensors."""
    ranks, own = len(lengths), tensors[0].shape[1]
    # With tokens outermost, what arrives is already in sequence order.
    parts = [x.unflatten(2, (ranks, x.shape[2] // ranks)).permute(2, 1, 0, 3, 4) for x in tensors]
    rows = _AllToAll.apply(torch.cat(parts, dim=3).flatten(0, 1), [own] * ranks, lengths, group)
    return list(rows.transpose(0, 1).split([part.shape[3] for part in parts], dim=2))


def gather_heads(x: Tensor, lengths: list[int], group: dist.ProcessGroup) -> Tensor:
    """The inverse of `gather_tokens`."""
    ranks, own = len(lengths), lengths[dist.get_rank(group)]
    rows = _AllToAll.apply(x.transpose(0, 1), lengths, [own] * ranks, group)
    return rows.unflatten(0, (ranks, own)).permute(2, 1, 0, 3, 4).flatten(2, 3)

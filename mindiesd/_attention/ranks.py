"""Differentiable exchanges between the ranks over which Ulysses has spread a layer's heads."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class AllToAll(torch.autograd.Function):
    """torch.distributed's differentiable versions are deprecated or private."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        out = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(gradient, *ctx.reverse), None, None, None


def count_ranks(group: Any) -> int:
    return 1 if group is None else dist.get_world_size(group)


def of_all_ranks(x: Tensor, group: Any, uneven_heads: int = 0) -> Tensor:
    """Joins every rank's `[batch, heads, ...]` along the heads. Without a group, this process has them all."""
    if group is None:
        return x
    sent = [x.shape[1]] * (ranks := count_ranks(group))
    received = [len(own) for own in torch.empty(uneven_heads, device="meta").chunk(ranks)] if uneven_heads else sent
    return AllToAll.apply(torch.cat([x.transpose(0, 1)] * ranks), sent, received, group).transpose(0, 1).contiguous()


def of_this_rank(x: Tensor, group: Any) -> Tensor:
    """The inverse of `of_all_ranks`."""
    return x if group is None else x.chunk(count_ranks(group), 1)[dist.get_rank(group)].contiguous()

"""The steps around the attention kernel, as internal operators.

Being operators, they keep the cached token order out of torch.compile's sight, and let a device bring fused kernels.
Tensors are BNSD when `token_axis` is 2, and BSND when it is 1.
"""

from typing import Any

import torch
from torch import Tensor

from .geometry import Geometry
from .order import token_order

_library = torch.library.Library("mindiesd_internal", "FRAGMENT")
_library.define("permute_tokens(Tensor x, int token_axis, SymInt[] geometry, bool restore) -> Tensor")
_library.define("permute_and_pool(Tensor x, int token_axis, SymInt[] geometry) -> (Tensor, Tensor)")
_library.define(
    "select_blocks(Tensor q_means, Tensor k_means, SymInt[] q_geometry, SymInt[] k_geometry, float scale, SymInt keep)"
    " -> (Tensor, Tensor)"
)


def permute_tokens(x: Tensor, token_axis: int, geometry: list[int], restore: bool) -> Tensor:
    """Puts the tokens in RainFusion's order, or back."""
    order = token_order(Geometry.decode(geometry), x.device)
    return x.index_select(token_axis, order.destination if restore else order.source).contiguous()


def permute_and_pool(x: Tensor, token_axis: int, geometry: list[int]) -> tuple[Tensor, Tensor]:
    """Also returns each block's mean, as float32 `[batch, heads, blocks, head_size]`."""
    permuted = permute_tokens(x, token_axis, geometry, restore=False)
    tokens, block = geometry[:2]
    whole, rest = permuted.transpose(token_axis, 2).split([tokens - tokens % block, tokens % block], dim=2)
    means = [whole.unflatten(2, (tokens // block, block)).mean(3, dtype=torch.float32)]
    if tokens % block:
        means.append(rest.mean(2, keepdim=True, dtype=torch.float32))
    return permuted, torch.cat(means, dim=2).contiguous()


def empty_means(x: Tensor, token_axis: int, geometry: list[int]) -> Tensor:
    shape = (x.shape[0], x.shape[3 - token_axis], Geometry.decode(geometry).blocks, x.shape[3])
    return x.new_empty(shape, dtype=torch.float32)


def block_scores(q_means: Tensor, k_means: Tensor, scale: float) -> Tensor:
    """`[batch, heads, q_blocks, k_blocks]`. The softmax that would follow changes no ranking."""
    batch, heads, q_blocks, size = q_means.shape
    grouped = (q_means * scale).view(batch, k_means.shape[1], -1, size)
    with torch.autocast(q_means.device.type, enabled=False):
        return (grouped @ k_means.mT).view(batch, heads, q_blocks, k_means.shape[2])


def select_blocks(
    q_means: Tensor, k_means: Tensor, q_geometry: list[int], k_geometry: list[int], scale: float, keep: int
) -> tuple[Tensor, Tensor]:
    """The attention kernel's tables: each row's `keep` best key blocks and the protected ones, ascending."""
    scores = block_scores(q_means, k_means, scale).transpose(1, 2)
    blocks, device = scores.shape[-1], scores.device
    kept = torch.zeros(scores.shape, dtype=torch.bool, device=device)
    kept.scatter_(-1, scores.topk(keep, sorted=False).indices, True)
    kept |= token_order(Geometry.decode(k_geometry), device).protected
    kept |= token_order(Geometry.decode(q_geometry), device).protected[:, None, None]
    kept = kept.flatten(0, 1)
    # The NPU sorts floats on its vector cores, but not integers.
    ranked = torch.where(kept, torch.arange(blocks, dtype=torch.float32, device=device), blocks).sort().values
    return ranked.masked_fill_(ranked == blocks, -1).long(), kept.sum(-1)


def _fake_permute_tokens(x: Tensor, token_axis: int, geometry: list[int], restore: bool) -> Tensor:
    return x.new_empty(x.shape)


def _fake_permute_and_pool(x: Tensor, token_axis: int, geometry: list[int]) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), empty_means(x, token_axis, geometry)


def _fake_select_blocks(q_means: Tensor, k_means: Tensor, *settings: object) -> tuple[Tensor, Tensor]:
    rows = (q_means.shape[0] * q_means.shape[2], q_means.shape[1])
    return q_means.new_empty((*rows, k_means.shape[2]), dtype=torch.int64), q_means.new_empty(rows, dtype=torch.int64)


for _step, _fake in (
    (permute_tokens, _fake_permute_tokens),
    (permute_and_pool, _fake_permute_and_pool),
    (select_blocks, _fake_select_blocks),
):
    _library.impl(_step.__name__, _step, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mindiesd_internal::{_step.__name__}", _fake, lib=_library)


def _remember_permutation(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.token_axis, ctx.geometry, ctx.arguments = inputs[1], inputs[2], len(inputs)
    ctx.restored = len(inputs) > 3 and inputs[3]
    if not isinstance(output, Tensor):
        ctx.mark_non_differentiable(output[1])  # the means only choose blocks


def _undo_permutation(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    undone = torch.ops.mindiesd_internal.permute_tokens(grad, ctx.token_axis, ctx.geometry, not ctx.restored)
    return undone, *[None] * (ctx.arguments - 1)


for _name in ("permute_tokens", "permute_and_pool"):
    torch.library.register_autograd(
        f"mindiesd_internal::{_name}", _undo_permutation, setup_context=_remember_permutation, lib=_library
    )

"""`ulysses_attention`: each rank attends over the whole sequence with a share of the heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._arguments import as_choice, as_int, as_ints, as_tensor, autocast_operands, check_operands
from ..._attention.dense.checks import unexpanded
from ...layers.sparse import sparse_attention
from ...utils import ParametersInvalid
from ._agreement import agree, checksum, describe, device_types, fail_everywhere, message_device
from ._exchange import gather_heads, gather_tokens


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    shard_lengths: Sequence[int] | None = None,
    input_layout: str = "BNSD",
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`sparse_attention`, sparse or dense, over a sequence whose tokens are spread over the ranks of a group.

    The shards, in rank order, make up the sequence. They may have any lengths, including none. Every rank of the group
    must make the call, and any backward pass through it.

    Args:
        q: This rank's tokens, with all heads. The group's size must divide the head count.
        k: Laid out as `q`. Its head count divides the query's, and may be below the group's size.
        v: Shaped as `k`.
        group: Defaults to all processes.
        shard_lengths: Every rank's token count, the same for `q` and `k`. With it, the ranks do not compare their
            arguments, which saves a small collective and a wait for the device. A mistake on only some of the ranks
            can then leave the others waiting.
        input_layout: `"BNSD"` or `"BSND"`.
        attn_mask: Dense attention only. It covers the whole sequence and all heads, or broadcasts to them, and is the
            same on every rank. It gets no gradient.
        **options: For `sparse_attention`. They describe the whole sequence, and are the same on every rank.

    Returns:
        This rank's tokens of the result, with the shape and layout of `q`.

    Raises:
        ParametersInvalid: On every rank, if an argument is wrong on any of them or differs between them.
    """
    group = _own_group(group)
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    compare = shard_lengths is None and ranks > 1
    try:
        q, k, v = _checked_as_bsnd(q, k, v, input_layout, options.pop("head_num", 1), ranks)
        _check_mask(attn_mask, q)
        if compare:
            description = _describe_call(q, k, v, attn_mask, options | {"input_layout": input_layout}, group)
    except Exception as error:
        if compare:
            fail_everywhere(error, group, message_device(group, q))
        raise
    if compare:
        q_lengths, k_lengths = agree(description, (q.shape[1], k.shape[1]), group, message_device(group, q))
    elif shard_lengths is not None:
        q_lengths = k_lengths = _checked_lengths(shard_lengths, q, k, rank, ranks)

    # The ranks now hold equal arguments, so whatever sparse_attention refuses, it refuses on all of them.
    copies = math.lcm(k.shape[2], ranks) // k.shape[2]  # a key head whose queries go to several ranks goes to each
    if ranks > 1:
        q, k, v = _own_heads(q, k, v, copies, q_lengths, k_lengths, group)
        options["_ranks"] = group, copies
    if attn_mask is not None and attn_mask.dim() >= 3 and attn_mask.shape[-3] > 1:
        attn_mask = attn_mask.chunk(ranks, dim=-3)[rank]
    out = sparse_attention(q, k, v, attn_mask=attn_mask, input_layout="BSND", **options)
    del q, k, v
    if ranks > 1:
        out = gather_heads(out, q_lengths, group)
    return out.transpose(1, input_layout.index("S"))


def _own_group(group: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ParametersInvalid("ulysses_attention needs torch.distributed.init_process_group to have been called")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):  # new_group gives the processes that it leaves out a number
        raise ParametersInvalid(f"group must be a process group that this process belongs to, got {group!r}")
    return group


def _checked_as_bsnd(q: Tensor, k: Tensor, v: Tensor, layout: str, head_num: int, ranks: int) -> list[Tensor]:
    token_axis = as_choice(layout, "input_layout", ("BNSD", "BSND")).index("S")
    q, k, v = autocast_operands(as_tensor(q, "q"), as_tensor(k, "k"), as_tensor(v, "v"))
    check_operands({"q": q, "k": k, "v": v}, head_axis=3 - token_axis)
    heads = q.shape[3 - token_axis]
    if heads % ranks:
        raise ParametersInvalid(f"q's head count must be a multiple of the group's {ranks} ranks, got {heads}")
    if as_int(head_num, "head_num") not in (1, heads):
        raise ParametersInvalid(f"head_num must be q's head count, {heads}, or the default 1, got {head_num}")
    return [x.transpose(1, token_axis) for x in (q, k, v)]


def _check_mask(mask: Tensor | None, q: Tensor) -> None:
    if mask is None:
        return
    if as_tensor(mask, "attn_mask").device != q.device or (mask.dim() >= 3 and mask.shape[-3] not in (1, q.shape[2])):
        raise ParametersInvalid(
            f"attn_mask must have 1 or {q.shape[2]} heads and be on {q.device}, got {list(mask.shape)} on {mask.device}"
        )
    if mask.requires_grad and torch.is_grad_enabled():
        raise ParametersInvalid("attn_mask must not require a gradient, of which each rank would get only a part")


def _checked_lengths(shard_lengths: Sequence[int], q: Tensor, k: Tensor, rank: int, ranks: int) -> list[int]:
    lengths = as_ints(shard_lengths, "shard_lengths")
    if len(lengths) != ranks or not lengths[rank] == q.shape[1] == k.shape[1]:
        raise ParametersInvalid(
            f"shard_lengths must hold the token counts of {ranks} ranks, got {lengths} on rank {rank}, "
            f"where q has {q.shape[1]} tokens and k has {k.shape[1]}"
        )
    return lengths


def _describe_call(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any], group: dist.ProcessGroup
) -> dict[str, str]:
    """All that must be equal on every rank."""
    if q.device.type not in device_types(group):
        raise ParametersInvalid(f"q must be on a device of the group's, {device_types(group)}, got {q.device}")
    facts = {
        "the batch size": q.shape[0],
        "the head count of q and k": (q.shape[2], k.shape[2]),
        "the head size": q.shape[3],
        "the dtype": q.dtype,
        "the device type": q.device.type,
        "requires_grad of q, k and v": [x.requires_grad and torch.is_grad_enabled() for x in (q, k, v)],
        "attn_mask": None if mask is None else (mask.dtype, mask.shape),
        "the checksum of attn_mask's values": None if mask is None else checksum(unexpanded(mask)),
    }
    return describe(options | facts)


def _own_heads(
    q: Tensor, k: Tensor, v: Tensor, copies: int, q_lengths: list[int], k_lengths: list[int], group: dist.ProcessGroup
) -> list[Tensor]:
    if copies > 1:
        k, v = (x.repeat_interleave(copies, dim=2) for x in (k, v))
    if q_lengths == k_lengths:
        return gather_tokens((q, k, v), q_lengths, group)
    return gather_tokens((q,), q_lengths, group) + gather_tokens((k, v), k_lengths, group)

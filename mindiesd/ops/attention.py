"""Attention over blocks that the caller has chosen."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._arguments import as_choice, as_int, as_ints, as_tensor, call_checked, softmax_scale
from ._attention_backward import attention_gradients
from ._registration import register


def _fake_rainfusion(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=torch.float32)


def _fake_block_sparse(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    out, lse = _fake_rainfusion(query)
    return out, lse.unsqueeze(-1)


def _rainfusion_backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    names = ("select_idx", "select_num_idx", "blockshape", "actual_seq_qlen", "actual_seq_kvlen", "scale")
    return attention_gradients(a, grads[0], grads[1], *(a[name] for name in names))


def _block_sparse_backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    names = ("block_shape", "actual_seq_lengths", "actual_seq_lengths_kv", "scale_value")
    return attention_gradients(
        a, grads[0], grads[1][..., 0], a["block_sparse_mask"], None, *(a[name] for name in names)
    )


register("rainfusionattention", _fake_rainfusion, _rainfusion_backward, "scaled_dot_product_attention")
register("block_sparse_attention", _fake_block_sparse, _block_sparse_backward, "scaled_dot_product_attention")


@overload
def rain_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None = ...,
    head_num: int | None = ...,
    input_layout: str = ...,
    select_idx: Tensor | None = ...,
    select_num_idx: Tensor | None = ...,
    blockshape: Sequence[int] | None = ...,
    actual_seq_lengths: Sequence[int] | None = ...,
    actual_seq_lengths_kv: Sequence[int] | None = ...,
    inner_precise: int = ...,
    *,
    return_lse: Literal[False] = ...,
) -> Tensor: ...


@overload
def rain_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None = ...,
    head_num: int | None = ...,
    input_layout: str = ...,
    select_idx: Tensor | None = ...,
    select_num_idx: Tensor | None = ...,
    blockshape: Sequence[int] | None = ...,
    actual_seq_lengths: Sequence[int] | None = ...,
    actual_seq_lengths_kv: Sequence[int] | None = ...,
    inner_precise: int = ...,
    *,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def rain_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None = None,
    head_num: int | None = None,
    input_layout: str = "TND",
    select_idx: Tensor | None = None,
    select_num_idx: Tensor | None = None,
    blockshape: Sequence[int] | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    inner_precise: int = 0,
    *,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention in which each block of queries sees only the key blocks listed for it.

    Args:
        query: `[tokens, heads, head_size]` (TND) or `[batch, heads, tokens, head_size]` (BNSD), with any strides.
        key: Laid out as `query`. Its head count divides the query's.
        value: Shaped as `key`.
        scale: Multiplies the scores. Defaults to `head_size ** -0.5`.
        head_num: The head count of `key`. Optional, and only checked.
        input_layout: `"TND"` or `"BNSD"`.
        select_idx: Required. Integers `[query_blocks, heads, width]`: the key blocks for each query block, counted
            within its sample. The query blocks of all samples are stacked. The NPU needs ascending rows.
        select_num_idx: Integers `[query_blocks, heads]`: how many leading entries of each row count. Defaults to
            the number that are not negative.
        blockshape: Tokens per query block and per key block. Defaults to `(128, 128)`.
        actual_seq_lengths: Each sample's own query count, not cumulative. Defaults to one sample in TND, and to
            no padding in BNSD.
        actual_seq_lengths_kv: The same for keys.
        inner_precise: 1 lets the NPU compute the softmax of float16 inputs in float16. Other devices ignore it.
        return_lse: Also return the float32 log-sum-exp, shaped as `query` without its last axis. It is `-inf`
            where nothing is selected, and NaN throughout on the NPU, whose kernel does not compute it.

    Returns:
        A contiguous tensor shaped as `query`. Padding rows, and rows with nothing selected, are zero.

    Raises:
        ParametersInvalid: An argument has the wrong type, shape, dtype, device or value.
    """
    layout = as_choice(input_layout, "input_layout", ("TND", "BNSD"))
    indices = as_tensor(select_idx, "select_idx")
    out, lse = call_checked(
        torch.ops.mindiesd.rainfusionattention.default,
        as_tensor(query, "query"),
        as_tensor(key, "key"),
        as_tensor(value, "value"),
        indices,
        (indices >= 0).sum(-1) if select_num_idx is None else as_tensor(select_num_idx, "select_num_idx"),
        [128, 128] if blockshape is None else as_ints(blockshape, "blockshape", minimum=1),
        actual_seq_qlen=_lengths(actual_seq_lengths, "actual_seq_lengths"),
        actual_seq_kvlen=_lengths(actual_seq_lengths_kv, "actual_seq_lengths_kv"),
        q_input_layout=layout,
        kv_input_layout=layout,
        head_num=1 if head_num is None else as_int(head_num, "head_num", minimum=1),
        scale=softmax_scale(scale, query),
        inner_precise=as_int(inner_precise, "inner_precise"),
        renamed={"actual_seq_qlen": "actual_seq_lengths", "actual_seq_kvlen": "actual_seq_lengths_kv"},
    )
    return (out, lse) if return_lse else out


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_sparse_mask: Tensor | None = None,
    block_shape: Sequence[int] = (128, 128),
    q_input_layout: str = "BNSD",
    kv_input_layout: str = "BNSD",
    num_key_value_heads: int = 1,
    scale_value: float = 1.0,
    inner_precise: int = 0,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    softmax_lse_flag: int = 0,
) -> tuple[Tensor, Tensor]:
    """`rain_fusion_attention` from a `[batch, heads, q_blocks, kv_blocks]` mask; None is dense.

    Also returns the log-sum-exp, with a trailing axis of 1. On the NPU it is NaN unless `softmax_lse_flag` is 1.
    """
    return call_checked(
        torch.ops.mindiesd.block_sparse_attention.default,
        *(query, key, value, block_sparse_mask, as_ints(block_shape, "block_shape", minimum=1)),
        *(q_input_layout, kv_input_layout, num_key_value_heads, scale_value, inner_precise),
        _lengths(actual_seq_lengths, "actual_seq_lengths"),
        _lengths(actual_seq_lengths_kv, "actual_seq_lengths_kv"),
        softmax_lse_flag,
    )


def _lengths(lengths: Sequence[int] | None, name: str) -> list[int] | None:
    return None if lengths is None else as_ints(lengths, name)

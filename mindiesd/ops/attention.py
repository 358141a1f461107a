"""Attention over blocks that the caller has chosen."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from .._arguments import as_choice, as_int, as_ints, as_tensor, call_checked, softmax_scale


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
            within its sample. The query blocks of all samples are stacked.
        select_num_idx: Integers `[query_blocks, heads]`: how many leading entries of each row count. Defaults to
            the number that are not negative.
        blockshape: Tokens per query block and per key block. Defaults to `(128, 128)`.
        actual_seq_lengths: Each sample's own query count, not cumulative. Defaults to one sample in TND, and to
            no padding in BNSD.
        actual_seq_lengths_kv: The same for keys.
        inner_precise: A hint, which changes nothing: the softmax is float32 wherever the device allows it.
        return_lse: Also return the float32 log-sum-exp, shaped as `query` without its last axis. It is `-inf`
            where nothing is selected. The NPU needs CANN 9.0 for it, and the 950 9.1.

    Returns:
        A contiguous tensor shaped as `query`. Padding rows, and rows with nothing selected, are zero.

    Raises:
        ParametersInvalid: An argument has the wrong type, shape, dtype, device or value.
    """
    layout = as_choice(input_layout, "input_layout", ("TND", "BNSD"))
    indices = as_tensor(select_idx, "select_idx")
    operator = (
        torch.ops.mindiesd_internal.rainfusionattention_with_lse
        if return_lse
        else torch.ops.mindiesd.rainfusionattention
    )
    out, lse = call_checked(
        operator.default,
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
    q_dequant_scale: Tensor | None = None,
    k_dequant_scale: Tensor | None = None,
    v_dequant_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention in which each block of queries sees only the key blocks that a mask marks for it.

    Args:
        query: `[batch, heads, tokens, head_size]` (BNSD) or `[tokens, heads, head_size]` (TND), with any strides.
        key: Laid out as `query`. Its head count divides the query's.
        value: Shaped as `key`.
        block_sparse_mask: Booleans or integers, `[batch, heads, query_blocks, key_blocks]`; non-zero attends. In TND
            the block counts are those of the longest samples. None means dense attention.
        block_shape: Tokens per query block and per key block.
        q_input_layout: `"BNSD"` or `"TND"`.
        kv_input_layout: The same as `q_input_layout`.
        num_key_value_heads: The head count of `key`. Only checked; 1 skips the check.
        scale_value: Multiplies the scores. **The default is 1**, as in MindIE-SD; most models need `head_size ** -0.5`.
        inner_precise: A hint, which changes nothing: the softmax is float32 wherever the device allows it.
        actual_seq_lengths: Each sample's own query count, not cumulative. Defaults to one sample in TND, and to
            no padding in BNSD.
        actual_seq_lengths_kv: The same for keys.
        softmax_lse_flag: 1 makes the NPU compute the log-sum-exp, which is otherwise NaN there.
        q_dequant_scale: For BNSD operands that are all `float8_e4m3fn`, what each block of queries is multiplied by:
            float32 `[batch, heads, query_blocks, ceil(head_size / 128)]`. The result is then bfloat16.
        k_dequant_scale: The same for the blocks of keys, with the key's head count.
        v_dequant_scale: The same for the values.

    Returns:
        A contiguous tensor shaped as `query`, and the float32 log-sum-exp, whose last axis has size 1. Padding rows,
        and rows with nothing selected, are zero and `-inf`.

    Raises:
        ParametersInvalid: An argument has the wrong type, shape, dtype, device or value.
    """
    return call_checked(
        torch.ops.mindiesd.block_sparse_attention.default,
        query,
        key,
        value,
        block_sparse_mask=block_sparse_mask,
        block_shape=as_ints(block_shape, "block_shape", minimum=1),
        q_input_layout=q_input_layout,
        kv_input_layout=kv_input_layout,
        num_key_value_heads=num_key_value_heads,
        scale_value=scale_value,
        inner_precise=inner_precise,
        actual_seq_lengths=_lengths(actual_seq_lengths, "actual_seq_lengths"),
        actual_seq_lengths_kv=_lengths(actual_seq_lengths_kv, "actual_seq_lengths_kv"),
        softmax_lse_flag=softmax_lse_flag,
        q_dequant_scale=q_dequant_scale,
        k_dequant_scale=k_dequant_scale,
        v_dequant_scale=v_dequant_scale,
    )


def _lengths(lengths: Sequence[int] | None, name: str) -> list[int] | None:
    return None if lengths is None else as_ints(lengths, name)

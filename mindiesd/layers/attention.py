"""MindIE-SD's attention functions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _arguments
from .._arguments import (
    as_choice,
    as_flag,
    as_float,
    as_int,
    as_ints,
    as_tensor,
    as_truth,
    autocast_operands,
    check_operands,
    softmax_scale,
    warn_unknown,
)
from .._attention.block_scaling import FP8
from .._attention.dense import check_elements, check_scores, dense_attention, packed_attention
from ..ops.attention import block_sparse_attention
from ..utils import ParametersInvalid

# They pick among the vendor's kernels, and never change the result.
_KERNEL_HINTS = {
    "op_type": ("fused_attn_score", "prompt_flash_attn", "ascend_laser_attention"),
    "layout": ("BNSD", "BSND", "BSH"),
}


def _operands(**named: Tensor) -> dict[str, Tensor]:
    q, k, v = (as_tensor(x, name) for name, x in named.items())
    check_elements(named)  # before autocast copies them
    return dict(zip(named, autocast_operands(q, k, v), strict=True))


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    fused: bool = True,
    head_first: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Dense attention, returned in the query's layout and dtype.

    Args:
        query: `[batch, tokens, heads, head_size]`, or `[batch, heads, tokens, head_size]` if `head_first`.
        key: Laid out as `query`. Its head count divides the query's.
        value: Shaped as `key`.
        attn_mask: Broadcasts to `[batch, heads, queries, keys]`. Non-zero attends if it is boolean or integer; it is
            added to the scores if floating-point. A query that sees nothing gives zeros. A key that is masked out, or
            has the bias `-inf`, has no effect even if it is NaN.
        scale: Defaults to `head_size ** -0.5`.
        fused: False computes in float32.
        head_first: Describes the tensors. The keyword `layout` does not.
        **kwargs: `is_causal` or `causal` lets query `i` see keys `0..i`. `opt_mode`, `op_type` and `layout` are
            checked, but change nothing. Others are ignored with a warning, or refused if they name a mask or the like.
    """
    operands = _operands(query=query, key=key, value=value)
    token_axis = 2 if as_flag(head_first, "head_first") else 1
    check_operands(operands, head_axis=3 - token_axis)
    warn_unknown("attention_forward", kwargs, ("opt_mode", "is_causal", "causal", *_KERNEL_HINTS))
    if as_choice(kwargs.get("opt_mode", "runtime"), "opt_mode", ("runtime", "static", "manual")) == "manual":
        for name, choices in _KERNEL_HINTS.items():
            as_choice(kwargs.get(name, choices[0]), name, choices)
    causal = as_truth(kwargs.get("is_causal"), "is_causal") | as_truth(kwargs.get("causal"), "causal")
    dtype = operands["query"].dtype
    q, k, v = (x.transpose(token_axis, 2) for x in operands.values())
    if not as_flag(fused, "fused"):
        check_scores([*q.shape[:3], k.shape[2]])
        q, k, v = q.float(), k.float(), v.float()
    out = dense_attention(q, k, v, scale=softmax_scale(scale, q), mask=attn_mask, causal_offset=0 if causal else None)
    return out.transpose(token_axis, 2).to(dtype)


def attention_forward_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Sequence[int] | Tensor,
    cu_seqlens_k: Sequence[int] | Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool | None = None,
    return_attn_probs: bool | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    """Attention within each segment of packed `[tokens, heads, head_size]` tensors, with flash-attn's arguments.

    `cu_seqlens_*` are cumulative offsets from 0; a device tensor is copied to the host. `causal` aligns the last query
    with the last key. `max_seqlen_*` and `deterministic` are not needed. The other options must be off.
    """
    options_in_use = {
        "dropout_p": abs(as_float(dropout_p, "dropout_p")) > 1e-6,
        "window_size": window_size is not None and as_ints(window_size, "window_size", minimum=-1) != [-1, -1],
        "softcap": softcap,
        "alibi_slopes": alibi_slopes is not None,
        "return_attn_probs": as_truth(return_attn_probs, "return_attn_probs"),
        "block_table": block_table is not None,
    }
    for name, in_use in options_in_use.items():
        if in_use:
            raise ParametersInvalid(f"{name} is not supported and must be left at its default")
    operands = _operands(q=q, k=k, v=v)
    for name, x in operands.items():
        if x.dim() != 3:
            raise ParametersInvalid(f"{name} must be [tokens, heads, head_size], got shape {list(x.shape)}")
    check_operands({name: x[None] for name, x in operands.items()}, head_axis=2)
    q, k, v = operands.values()
    scale = _arguments.softmax_scale(softmax_scale, q, "softmax_scale")
    return packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=as_truth(causal, "causal"), scale=scale)


def rain_fusion_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_sparse_mask: Tensor,
    scale: float | None = None,
    head_num: int | None = None,
    num_key_value_heads: int | None = None,
    input_layout: str = "BNSD",
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    block_size_q: int = 128,
    block_size_kv: int | None = None,
    inner_precise: int = 4,
    q_dequant_scale: Tensor | None = None,
    k_dequant_scale: Tensor | None = None,
    v_dequant_scale: Tensor | None = None,
    *,
    sparse_size: int | None = None,
) -> Tensor:
    """Attention over the blocks that are non-zero in `block_sparse_mask`, `[batch, heads, q_blocks, kv_blocks]`.

    Tensors are BNSD or BSND, and so is the result. Head counts come from the tensors, and are only checked.
    `sparse_size` is an older name for `block_size_q`.

    With the three scales, the operands are what `fa_block_quant_preprocess` gives: FP8, and BNSD whatever
    `input_layout` says. The result is then bfloat16 and BNSD, and `block_size_kv` defaults to 256.
    """
    token_axis = as_choice(input_layout, "input_layout", ("BNSD", "BSND")).index("S")
    operands = {"query": query, "key": key, "value": value}
    if as_tensor(query, "query").dtype == FP8:
        token_axis, block_size_kv = 2, 256 if block_size_kv is None else block_size_kv
        operands = {name: as_tensor(x, name) for name, x in operands.items()}
    else:
        operands = _operands(**operands)
    check_operands(operands, head_axis=3 - token_axis, may_be_fp8=True)
    q, k, v = (x.transpose(token_axis, 2) for x in operands.values())
    check_scores([*q.shape[:3], k.shape[2]])
    if isinstance(block_sparse_mask, Tensor):
        check_elements({"block_sparse_mask": block_sparse_mask})
    if head_num is not None and head_num != q.shape[1]:
        raise ParametersInvalid(f"head_num must be query's head count, {q.shape[1]}, got {head_num}")
    block_q = as_int(block_size_q if sparse_size is None else sparse_size, "block_size_q", minimum=1)
    out, _ = block_sparse_attention(
        q,
        k,
        v,
        block_sparse_mask,
        block_shape=(block_q, block_q if block_size_kv is None else as_int(block_size_kv, "block_size_kv", minimum=1)),
        num_key_value_heads=1 if num_key_value_heads is None else num_key_value_heads,
        scale_value=softmax_scale(scale, q),
        inner_precise=inner_precise,
        actual_seq_lengths=actual_seq_lengths,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
        q_dequant_scale=q_dequant_scale,
        k_dequant_scale=k_dequant_scale,
        v_dequant_scale=v_dequant_scale,
    )
    return out.transpose(token_axis, 2)

"""`sparse_attention`, which turns MindIE-SD's keywords into a call of one of the sparse methods."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._arguments import (
    as_choice,
    as_flag,
    as_int,
    as_share,
    as_tensor,
    as_truth,
    autocast_operands,
    check_operands,
    softmax_scale,
    warn_once,
    warn_unknown,
)
from .._attention.attend_8bit import PRECISIONS
from .._attention.dense import check_elements, dense_attention
from ..sparse import AdaBSA, Clustered, Method, Problem, RainFusion, attend_sparsely
from ..utils import ParametersInvalid
from .quant.attention import dense_in_8_bits
from .spans import describe_sequences

_SPARSE_TYPES = ("clustered", "rf_v2", "rf_v3", "ada_bsa")
# SGLang always sends these. They tune MXFP4, which is refused.
_INERT_KEYWORDS = ("mxfp4_dst_type_max", "mxfp4_scale_alg")


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    head_num: int = 1,
    input_layout: str = "BNSD",
    inner_precise: int = 0,
    sparse_type: str | None = None,
    txt_len: int = 0,
    block_size: int = 128,
    latent_shape_q: Sequence[int] | None = None,
    latent_shape_k: Sequence[int] | None = None,
    video_spans: Sequence[Mapping[str, Any]] | None = None,
    keep_sink: bool = True,
    keep_recent: bool = True,
    cdf_threshold: float = 1.0,
    sparsity: float = 0.0,
    precision: str = "bf16",
    *,
    protect_first_frame: bool = True,
    compensate: bool = False,
    _ranks: tuple[Any, int] = (None, 1),  # from ulysses_attention: the Problem's group and key_copies
    **kwargs: Any,
) -> Tensor:
    """Attention that computes only some pairs of query blocks and key blocks exactly.

    `"clustered"` is the method to use. It groups each head's tokens by content, computes the blocks that matter most,
    and lets the others take part through their means. It needs no grid. `"rf_v2"` is MindIE-SD's RainFusion 2.0, which
    groups tokens by position and drops the other blocks. `"ada_bsa"` is MindIE-SD's too, and keeps the tokens'
    order. With all of them, text attends and is attended to exactly.

    Args:
        q: `[batch, heads, tokens, head_size]`, or `[batch, tokens, heads, head_size]` for BSND.
        k: Laid out as `q`. Its head count divides the query's.
        v: Shaped as `k`.
        attn_mask: Dense attention only. Boolean or integer (non-zero attends), or floating-point (added).
        scale: Multiplies the scores. Defaults to `head_size ** -0.5`.
        is_causal: Dense attention only.
        head_num: The query's head count. Only checked; 1 skips the check.
        input_layout: `"BNSD"` or `"BSND"`.
        inner_precise: A hint, which changes nothing: the softmax is float32 wherever the device allows it.
        sparse_type: `"clustered"`, `"ada_bsa"`, or `"rf_v2"` or `"rf_v3"`, which are the same here.
            **None means dense.**
        txt_len: The number of text tokens, which come before the video's.
        block_size: Tokens per block.
        latent_shape_q: The video's `(frames, height, width)`. Clustered attention only checks it, if given.
        latent_shape_k: The keys' grid, if it differs from the queries'.
        video_spans: Instead of `txt_len` and the latent shapes: clips as `{"start": token, "latent_shape": grid}`,
            in order. Tokens outside them are treated as text.
        keep_sink: `ada_bsa` only. The first key block is always kept; with this, its weight counts for nothing else.
        keep_recent: No effect, because only causal `ada_bsa` would read it.
        cdf_threshold: `ada_bsa` only. Each row keeps its heaviest blocks up to this share of its weight, from 0 to 1.
        sparsity: The share of the pairs of blocks to drop, from 0 to 1. RainFusion drops it from each row, and
            clustered attention from all the heads of a sample together. Every row keeps at least one block. For
            `ada_bsa` it is a cap on what `cdf_threshold` keeps.
        precision: `"bf16"` means no rounding, whatever the dtype. `"fp8"` and the more accurate `"mix"` round the
            operands to 8 bits. The Ascend 950 has a kernel for `"fp8"`, and CUDA for `"mix"`, which the NPU refuses.
        protect_first_frame: RainFusion only. Keep each clip's first frame dense. Turn it off for a single image.
        compensate: RainFusion only. Let the dropped blocks take part as the means of 32 keys and values at a time, as
            clustered attention always does. It costs about as much as keeping 3% more blocks.
        **kwargs: Ignored with a warning, because some servers pass options of later MindIE-SD releases.

    Returns:
        A tensor with the shape, layout and token order of `q`.

    Raises:
        ParametersInvalid: An argument is wrong or asks for something unsupported.
    """
    warn_unknown("sparse_attention", kwargs, _INERT_KEYWORDS)
    as_choice(precision, "precision", ("bf16", *PRECISIONS))
    token_axis = as_choice(input_layout, "input_layout", ("BNSD", "BSND")).index("S")
    check_elements({"q": as_tensor(q, "q"), "k": as_tensor(k, "k"), "v": as_tensor(v, "v")})  # before autocast copies
    q, k, v = autocast_operands(q, k, v)
    check_operands({"q": q, "k": k, "v": v}, head_axis=3 - token_axis)
    heads = q.shape[3 - token_axis]
    if as_int(head_num, "head_num") not in (1, heads):
        raise ParametersInvalid(f"head_num must be q's head count, {heads}, or the default 1, got {head_num}")
    scale = softmax_scale(scale, q)
    if sparse_type != "ada_bsa" and (cdf_threshold, keep_sink, keep_recent) != (1, True, True):
        warn_once("sparse_attention ignores cdf_threshold, keep_sink and keep_recent, which are for 'ada_bsa'")
    q, k, v = (x.transpose(token_axis, 2) for x in (q, k, v))
    is_causal, compensate = as_truth(is_causal, "is_causal"), as_flag(compensate, "compensate")
    if sparse_type is None:
        if sparsity or compensate:
            warn_once("sparse_attention is dense without a sparse_type, so sparsity and compensate have no effect")
        if precision == "bf16":
            out = dense_attention(q, k, v, scale=scale, mask=attn_mask, causal_offset=0 if is_causal else None)
        elif attn_mask is None and not is_causal:
            out = dense_in_8_bits(q, k, v, scale, precision, rotate=precision == "fp8")
        else:
            raise ParametersInvalid(f"attn_mask and is_causal need precision='bf16', got {precision!r}")
        return out.transpose(token_axis, 2)

    if not isinstance(sparse_type, str) or sparse_type not in _SPARSE_TYPES:
        names = ", ".join(map(repr, _SPARSE_TYPES))
        raise ParametersInvalid(f"sparse_type {sparse_type!r} is not supported: use {names} or None")
    if attn_mask is not None or is_causal:
        raise ParametersInvalid(f"attn_mask and is_causal need sparse_type=None, got {sparse_type!r}")
    protect_first_frame = as_truth(protect_first_frame, "protect_first_frame")
    method: Method = Clustered() if sparse_type == "clustered" else RainFusion(protect_first_frame, compensate)
    if sparse_type == "ada_bsa":
        method = AdaBSA(as_share(cdf_threshold, "cdf_threshold"), as_truth(keep_sink, "keep_sink"))
        if compensate:
            raise ParametersInvalid("compensate does not work with sparse_type 'ada_bsa'")
        latent_shape_q = latent_shape_k = None
    queries, keys = describe_sequences(
        q.shape[2],
        k.shape[2],
        block_size=block_size,
        txt_len=txt_len,
        latent_shape_q=latent_shape_q,
        latent_shape_k=latent_shape_k,
        video_spans=video_spans,
        needs_grid=method.needs_grid,
    )
    as_int(inner_precise, "inner_precise")
    problem = Problem(queries, keys, as_share(sparsity, "sparsity"), scale, precision, *_ranks)
    if q.numel() == 0 or queries.video_tokens == 0 or keys.video_tokens == 0:
        return dense_attention(q, k, v, scale=scale).transpose(token_axis, 2).contiguous()
    return attend_sparsely(q, k, v, method, problem, tokens_first=token_axis == 1).out.transpose(token_axis, 2)

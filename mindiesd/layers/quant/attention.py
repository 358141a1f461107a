"""`quant_attention`: dense attention in 8 bits."""

from torch import Tensor

from ..._arguments import as_choice, as_int, as_tensor, autocast_operands, check_operands, softmax_scale
from ..._attention.attend_8bit import PRECISIONS, attend_8bit
from ..._attention.dense import check_elements, check_scores, dense_attention
from ..._attention.tables import BlockTables
from ...utils import ParametersInvalid

_NO_WINDOW = 2**31 - 1


def dense_in_8_bits(q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, rotate: bool) -> Tensor:
    """Of checked BNSD tensors."""
    check_elements({"q": q, "k": k})
    check_scores([*q.shape[:3], k.shape[2]])
    if q.numel() == 0 or k.shape[2] == 0:
        return dense_attention(q, k, v, scale=scale)
    return attend_8bit(q, k, v, BlockTables(), block=128, scale=scale, precision=precision, rotate=rotate)


def _rotated(x: Tensor, rotation: Tensor | None, name: str) -> Tensor:
    if rotation is None:
        return x
    size = x.shape[3]
    if as_tensor(rotation, name).shape != (size, size) or not rotation.is_floating_point():
        raise ParametersInvalid(
            f"{name} must be floating-point of shape {[size, size]}, got {rotation.dtype} {list(rotation.shape)}"
        )
    return x @ rotation.to(x.device, x.dtype)


def quant_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    precision: str = "fp8",
    *,
    layout: str = "BNSD",
    scale: float | None = None,
    q_rot: Tensor | None = None,
    k_rot: Tensor | None = None,
    pre_tokens: int = _NO_WINDOW,
    next_tokens: int = _NO_WINDOW,
    fp8_fa_mode: str | None = None,
) -> Tensor:
    """Dense attention whose operands are rounded to 8 bits. CUDA and the Ascend 950 have kernels for it.

    Args:
        query: `[batch, heads, tokens, head_size]`, or `[batch, tokens, heads, head_size]` for BSND.
        key: Laid out as `query`. Its head count divides the query's.
        value: Shaped as `key`.
        precision: `"fp8"`, which the 950's kernel takes, or the more accurate `"mix"`, which CUDA's takes and the
            NPU refuses.
        layout: `"BNSD"` or `"BSND"`.
        scale: Multiplies the scores. Defaults to `head_size ** -0.5`.
        q_rot: `[head_size, head_size]`. The queries are multiplied by it before they are rounded.
        k_rot: The same for the keys. One orthogonal matrix for both changes no score, and spreads outliers.
        pre_tokens: Only values that hide no key, since windows are not supported.
        next_tokens: Likewise.
        fp8_fa_mode: Only None or `"HIGH_PRECISION"`, which are the same.

    Returns:
        A contiguous tensor with the shape, layout and dtype of `query`.

    Raises:
        ParametersInvalid: An argument is wrong or asks for something unsupported.
    """
    as_choice(precision, "precision", PRECISIONS)
    if fp8_fa_mode is not None:
        as_choice(fp8_fa_mode, "fp8_fa_mode", ("HIGH_PRECISION",))
    token_axis = as_choice(layout, "layout", ("BNSD", "BSND")).index("S")
    operands = {"query": as_tensor(query, "query"), "key": as_tensor(key, "key"), "value": as_tensor(value, "value")}
    check_elements(operands)  # before they are copied
    q, k, v = autocast_operands(query, key, value)
    check_operands({"query": q, "key": k, "value": v}, head_axis=3 - token_axis)
    for name, window in (("pre_tokens", pre_tokens), ("next_tokens", next_tokens)):
        if as_int(window, name) != _NO_WINDOW and window < max(q.shape[token_axis], k.shape[token_axis]):
            raise ParametersInvalid(f"{name} must hide no key, since windows and causality are refused, got {window}")
    q, k, v = (x.transpose(token_axis, 2) for x in (_rotated(q, q_rot, "q_rot"), _rotated(k, k_rot, "k_rot"), v))
    out = dense_in_8_bits(q, k, v, softmax_scale(scale, q), precision, rotate=False)
    return out.transpose(token_axis, 2).contiguous()

"""`fa_block_quant_preprocess`, which makes the FP8 inputs of block-sparse attention."""

from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ..._arguments import as_choice, as_int, as_tensor, call_checked, warn_unknown
from ..._attention.block_scaling import FP8
from ..._attention.dense import check_elements
from ..._attention.geometry import MAX_TOKENS
from ...utils import ParametersInvalid

__all__ = ["fa_block_quant_preprocess"]

_FP8_IN_TORCH_NPU = 292


def fa_block_quant_preprocess(
    input_tensor: Tensor, block_size: int = 128, dst_type: Any = FP8, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Rounds each head to FP8, in tiles of `block_size` tokens by 128 channels whose largest magnitude becomes 448.

    Args:
        input_tensor: `[batch, heads, tokens, head_size]`, or `[batch, tokens, heads, head_size]` with `layout="BSND"`.
        block_size: Tokens per tile. The NPU takes 128, 256 and 512.
        dst_type: Only `float8_e4m3fn`, as torch's constant or as torch_npu's.
        **kwargs: `layout`. Others are ignored with a warning.

    Returns:
        The FP8 tensor, **which is BNSD whatever the layout**, and the float32 scales to multiply it by,
        `[batch, heads, ceil(tokens / block_size), ceil(head_size / 128)]`.

    Raises:
        ParametersInvalid: An argument is wrong or asks for something unsupported.
    """
    warn_unknown("fa_block_quant_preprocess", kwargs, ("layout",))
    token_axis = as_choice(kwargs.get("layout", "BNSD"), "layout", ("BNSD", "BSND")).index("S")
    x = as_tensor(input_tensor, "input_tensor")
    if x.dim() != 4 or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ParametersInvalid(
            f"input_tensor must have 4 dimensions and be float32, float16 or bfloat16, got {x.dtype} {list(x.shape)}"
        )
    check_elements({"input_tensor": x})
    if dst_type is not FP8 and not (isinstance(dst_type, SupportsIndex) and int(dst_type) == _FP8_IN_TORCH_NPU):
        raise ParametersInvalid(f"dst_type must be float8_e4m3fn, got {dst_type!r}")
    block = as_int(block_size, "block_size", minimum=1)
    op = torch.ops.mindiesd_internal.quantize_blocks.default
    return call_checked(op, x.transpose(token_axis, 2), MAX_TOKENS if block > MAX_TOKENS else block)

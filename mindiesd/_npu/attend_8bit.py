"""8-bit attention on the NPU: CANN's FP8 kernel on the 950, and the simulation on chips that have no FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._attention.attend_8bit import Call, attend_with, fp8_key_block, round_only_operands, with_means
from .._attention.tables import Blocking, count_blocks
from ..utils import ParametersInvalid
from .flash import is_950
from .steps import serve_on_npu


def _in_fp8(call: Call) -> Tensor:
    query, key, value, tables, means, block, scale, _ = call
    blocks = block, fp8_key_block(block)
    mask = None if tables.blocks is None else tables.mask(Blocking(query, key, (block, block)))
    if mask is not None and blocks[1] != block:  # a pair of key blocks is exact if either was chosen
        mask = pad(mask, (0, mask.shape[3] % 2)).unflatten(3, (-1, 2)).any(4)
    (q, q_scale), (k, k_scale), (v, v_scale) = map(
        torch.ops.mindiesd_internal.quantize_blocks, (query, key, value), (*blocks, blocks[1])
    )
    scales = {"q_dequant_scale": q_scale, "k_dequant_scale": k_scale, "v_dequant_scale": v_scale}
    out, lse = torch.ops.mindiesd.block_sparse_attention(
        q, k, v, mask, blocks, scale_value=scale, softmax_lse_flag=int(means is not None), **scales
    )
    if means is None or mask is None:
        return out
    mask = mask.repeat_interleave(blocks[1] // block, 3)[..., : count_blocks(key.shape[2], block)]
    return with_means(call, out, lse.squeeze(3), mask)


def _kernel(call: Call) -> Tensor:
    if call.precision != "fp8":
        raise ParametersInvalid(f"invalid argument: precision {call.precision!r} has no kernel on the NPU: use 'fp8'")
    if call.query.dtype == torch.float32:
        q, k, v = (x.bfloat16() for x in call[:3])
        means = call.means and call.means._replace(keys=call.means.keys.bfloat16(), values=call.means.values.bfloat16())
        call = call._replace(query=q, key=k, value=v, means=means)
    return _in_fp8(call) if is_950() else round_only_operands(call)


def attend_8bit(*arguments: Any) -> Tensor:
    return attend_with(_kernel, None, *arguments)


serve_on_npu(attend_8bit)

"""8-bit attention on the NPU: CANN's FP8 kernel on the 950, and the simulation on chips that have no FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._torch import without_autocast
from ..ops.attend_8bit import Call, Result, attend_with, fp8_key_block, simulate
from ..ops.tables import Blocking, BlockTables
from ..utils import ParametersInvalid
from .flash import chip_name

_library = torch.library.Library("mindiesd_internal", "IMPL")


def _in_fp8(call: Call) -> Result:
    query, key, value, tables, block, scale, _, wants_lse = call
    blocks = block, fp8_key_block(block)
    mask = None if tables.blocks is None else tables.mask(Blocking(query, key, (block, block)))
    if mask is not None and blocks[1] != block:  # a pair of key blocks is exact if either was chosen
        columns = mask.shape[3]
        mask = pad(mask, (0, columns % 2)).unflatten(3, (-1, 2)).any(4)
        tables = BlockTables(mask.repeat_interleave(2, 3)[..., :columns]) if wants_lse else tables
    (q, q_scale), (k, k_scale), (v, v_scale) = map(
        torch.ops.mindiesd_internal.quantize_blocks, (query, key, value), (*blocks, blocks[1])
    )
    scales = {"q_dequant_scale": q_scale, "k_dequant_scale": k_scale, "v_dequant_scale": v_scale}
    out, lse = torch.ops.mindiesd.block_sparse_attention(
        q, k, v, mask, blocks, scale_value=scale, softmax_lse_flag=int(wants_lse), **scales
    )
    return Result(out, lse.squeeze(3), tables)


def _kernel(call: Call) -> Result:
    if call.precision != "fp8":
        raise ParametersInvalid(f"precision {call.precision!r} has no kernel in stock CANN: use 'fp8' on the NPU")
    if chip_name().startswith("Ascend950"):
        return _in_fp8(call)
    if call.query.dtype == torch.float32:
        call = call._replace(query=call.query.bfloat16(), key=call.key.bfloat16(), value=call.value.bfloat16())
    return simulate(call)


def attend_8bit(*arguments: Any) -> Tensor:
    with without_autocast():
        return attend_with(_kernel, *arguments)


_library.impl("attend_8bit", attend_8bit, "PrivateUse1")

"""8-bit attention on CUDA: the Triton kernel for `"mix"`, and rounded operands in the usual kernel for the rest."""

from typing import Any

import torch
from torch import Tensor

from .._attention.attend import empty_result
from .._attention.attend_8bit import Call, attend_with, fits_mix_kernel, round_only_operands, with_means
from .._attention.tables import Blocking
from .._torch import without_autocast
from . import support
from .run import Run


def _kernel(call: Call) -> Tensor:
    query, key, value, tables, _, block, scale, _ = call
    if not fits_mix_kernel(call) or support.why_not_triton(query.device):
        return round_only_operands(call)
    from .kernels.attention import attend_run
    from .kernels.rounding import round_to_int8, round_values

    has_fp8 = (support.capability(query.device) or 0) >= 89
    q, q_scales = round_to_int8(query if scale >= 0 else -query, by_token=True)
    k, k_scales = round_to_int8(key, by_token=False)
    v, v_scales = round_values(value, torch.float8_e4m3fn if has_fp8 else torch.float16)
    lists = tables.lists(Blocking(query, key, (block, block)))
    indices, counts = (table.unflatten(0, (len(query), -1)).transpose(1, 2) for table in lists)
    out, lse = empty_result(query)
    run = Run(
        q[:, :, : query.shape[2]], k[:, :, : key.shape[2]], v, indices, counts, out, lse, block, block, abs(scale)
    )
    attend_run(run, (q_scales, k_scales, v_scales))
    return with_means(call, out, lse)


def attend_8bit(*arguments: Any) -> Tensor:
    with without_autocast():
        return attend_with(_kernel, *arguments)


_library = torch.library.Library("mindiesd_internal", "IMPL")
_library.impl("attend_8bit", attend_8bit, "CUDA")

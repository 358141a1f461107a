"""8-bit attention on CUDA: the Triton kernel for `"mix"`, and rounded operands in the usual kernel for the rest."""

from typing import Any

import torch
from torch import Tensor

from .._attention.attend import empty_result
from .._attention.attend_8bit import attend_with, round_only_operands
from .._attention.mix import Codes, blocking_of
from .._attention.tables import BlockTables
from .._torch import without_autocast
from . import support
from .run import Run


def attend_codes(query: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    from .kernels.attention import attend_run

    *tensors, blocks, counts, length, block, scale = arguments
    codes, (out, lse) = Codes(*(x.contiguous() for x in tensors)), empty_result(query)
    lists = BlockTables(blocks, counts).lists(blocking_of(query, codes.keys, length, block))
    indices, counts = (table.unflatten(0, (len(query), -1)).transpose(1, 2) for table in lists)
    run = Run(query, codes.keys[:, :, :length], codes.values.mT, indices, counts, out, lse, block, block, scale)
    attend_run(run, (codes.key_scales, codes.value_scales, codes.centre))
    return out, lse


def _round_operands(key: Tensor, value: Tensor) -> Codes:
    from .kernels.reorder import round_operands

    return round_operands(key, value)


def attend_8bit(query: Tensor, *arguments: Any) -> Tensor:
    rounding = None if support.why_not_triton(query.device) else _round_operands
    with without_autocast():
        return attend_with(round_only_operands, rounding, query, *arguments)


_library = torch.library.Library("mindiesd_internal", "IMPL")
_library.impl("attend_8bit", attend_8bit, "CUDA")
_library.impl("attend_codes", attend_codes, "CUDA")

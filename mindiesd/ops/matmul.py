"""MindIE-SD's matrix products: `x1 @ x2 + bias`, each factor transposed first if its flag is set."""

import torch
from torch import Tensor

from .._arguments import call_checked

_ops = torch.ops.mindiesd


def matmulv2(
    input_x1: Tensor,
    input_x2: Tensor,
    bias: Tensor | None = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
) -> Tensor:
    """Of two matrices."""
    return call_checked(_ops.matmulv2.default, input_x1, input_x2, bias, None, transpose_x1, transpose_x2)


def batchmatmulv2(
    input_x1: Tensor, input_x2: Tensor, bias: Tensor | None = None, *, adj_x1: bool = False, adj_x2: bool = False
) -> Tensor:
    """Of a batch of matrices and either a batch or one matrix."""
    return call_checked(_ops.batchmatmulv2.default, input_x1, input_x2, bias, None, adj_x1, adj_x2)


def batchmatmulv3(
    x1: Tensor, x2: Tensor, bias: Tensor | None = None, *, adj_x1: bool = False, adj_x2: bool = False
) -> Tensor:
    """The same as `batchmatmulv2`."""
    return call_checked(_ops.batchmatmulv3.default, x1, x2, bias, None, adj_x1, adj_x2)


def batchmatmulv3duo(x1: Tensor, x2: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of two batches of matrices."""
    return call_checked(_ops.batchmatmulv3duo.default, x1, x2, bias)

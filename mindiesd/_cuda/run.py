"""What an attention kernel is asked to compute."""

from typing import NamedTuple

from torch import Tensor


class Run(NamedTuple):
    """Samples of equal lengths, as `[samples, heads, tokens or blocks, ...]` views. The scale is positive."""

    query: Tensor
    key: Tensor
    value: Tensor
    indices: Tensor
    counts: Tensor
    out: Tensor
    lse: Tensor
    block_q: int
    block_kv: int
    scale: float
    may_have_bad_rows: bool = True  # false for the tables that we made ourselves


class BackwardRun(NamedTuple):
    """The same views for the backward pass, which fills `grad_query`, `grad_key` and `grad_value`."""

    query: Tensor
    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor
    grad_query: Tensor
    key: Tensor
    value: Tensor
    grad_key: Tensor
    grad_value: Tensor
    indices: Tensor
    counts: Tensor
    block_q: int
    block_kv: int
    scale: float  # of any sign
    has_means: bool


def copy_engine_can_read(x: Tensor) -> bool:
    strides = [stride * x.element_size() for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1]
    return x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(0 < step < 2**40 and step % 16 == 0 for step in strides)

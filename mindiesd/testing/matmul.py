"""The records of the matrix products."""

from functools import partial

import torch
from torch import Tensor

from .. import ops
from .record import (
    COMPOSED,
    Arguments,
    Draw,
    Invalid,
    Record,
    Workload,
    both_names,
    sample,
    widened,
    with_arguments,
    with_edit,
)


def _product(
    name: str, factors: tuple[str, str], flags: tuple[str, ...], ranks: tuple[int, ...], summary: str
) -> Record:
    """`ranks` are those of the second factor; the first has the greatest."""

    def reference(a: Arguments) -> tuple[Tensor, ...]:
        left, right = (a[factor].mT if flags and a.get(flags[i]) else a[factor] for i, factor in enumerate(factors))
        return (left @ right + a.get("bias", 0),)

    def make(rank: int, transposed: bool, draw: Draw) -> Arguments:
        left, right = draw(*(3, 5, 16)[-max(ranks) :]), draw(*(3, 16, 7)[-rank:])
        if transposed:
            return {factors[0]: left.mT.contiguous(), factors[1]: right.mT.contiguous(), **dict.fromkeys(flags, True)}
        return {factors[0]: left, factors[1]: right, "bias": draw(7)}

    return Record(
        name,
        both_names(name),
        widened(reference),
        tuple(
            sample(f"rank_{rank}_{'transposed' if transposed else 'bias'}", partial(make, rank, transposed))
            for rank in ranks
            for transposed in (False, True)[: 2 if flags else 1]
        ),
        (
            with_edit("rank", f"{factors[0]} must have {max(ranks)} dimensions", lambda x: x[None], factors[0]),
            with_edit("inner", f"{factors[1]} must have 16 rows", lambda x: x[..., 1:, :], factors[1]),
            with_edit("dtype", f"{factors[1]} must have {factors[0]}'s dtype", lambda x: x.float(), factors[1]),
            with_edit("bias", r"bias must have shape \[7\]", lambda x: x[:1], "bias"),
            Invalid("offset_w", lambda a: a | {"offset_w": a["bias"]}, "offset_w must be None"),
            *([with_arguments("offset_x", "offset_x must be 0", offset_x=1)] if flags else []),
        ),
        getattr(ops, name),
        summary,
        "ATen",
        COMPOSED,
        Workload(
            lambda d, n: {
                factors[0]: d(*(2, n.tokens // 16, n.width)[-max(ranks) :]),
                factors[1]: d(*(2, n.width, n.width)[-max(ranks) :]),
            },
            torch.matmul,
            lambda a: 2 * a[factors[0]].numel() * a[factors[1]].shape[-1],
        ),
    )


_ADJOINT = ("adj_x1", "adj_x2")
RECORDS = (
    _product("matmulv2", ("input_x1", "input_x2"), ("transpose_x1", "transpose_x2"), (2,), "Matrix product plus bias"),
    _product("batchmatmulv2", ("input_x1", "input_x2"), _ADJOINT, (3, 2), "The same for a batch"),
    _product("batchmatmulv3", ("x1", "x2"), _ADJOINT, (3, 2), "The same; `enable_hf32` has no effect"),
    _product("batchmatmulv3duo", ("x1", "x2"), (), (3,), "The same without transposition"),
)

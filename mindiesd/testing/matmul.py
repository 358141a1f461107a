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
        """From the definition, because the operators are PyTorch's own products."""
        left, right = (a[factor] for factor in factors)
        left_transposed, right_transposed = (a.get(flag) for flag in flags) if flags else (False, False)
        rows = left.unbind(-1 if left_transposed else -2)
        columns = right if right_transposed else right.movedim(-1, -2)
        product = torch.stack([(row[..., None, :] * columns).sum(-1) for row in rows], -2)
        return (product if a.get("bias") is None else product + a["bias"],)

    def make(rank: int, transposed: tuple[int, ...], draw: Draw) -> Arguments:
        arguments: Arguments = {factors[0]: draw(*(3, 5, 16)[-max(ranks) :]), factors[1]: draw(*(3, 16, 7)[-rank:])}
        for i in transposed:
            arguments |= {factors[i]: arguments[factors[i]].mT.contiguous(), flags[i]: True}
        return arguments if transposed else arguments | {"bias": draw(7)}

    transpositions = {"bias": (), **({"transposed": (0, 1), "second_transposed": (1,)} if flags else {})}
    return Record(
        name,
        both_names(name),
        widened(reference),
        tuple(
            sample(f"rank_{rank}_{label}", partial(make, rank, transposed))
            for rank in ranks
            for label, transposed in transpositions.items()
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

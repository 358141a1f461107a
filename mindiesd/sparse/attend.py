"""The path that all methods share: order, select, attend. Tensors are BNSD views."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._attention.attend import attend
from .._attention.attend_8bit import attend_8bit
from .._attention.means import GROUP
from .._attention.tables import Blocking, BlockTables
from ..utils import ParametersInvalid
from .method import Method, Order, Problem, Selection, takes_shortcuts

# Ten times the tokens of Wan at 720p, with its 40 heads, make about 2^30 pairs of blocks.
MAX_BLOCKS, MAX_PAIRS, MAX_ELEMENTS = 2**20, 2**32, 2**34 - 1
MAX_HEAD_SIZE = 256
_ops = torch.ops.mindiesd_internal


class SparseResult(NamedTuple):
    out: Tensor
    tables: BlockTables
    order: Order


def _check_limits(q: Tensor, k: Tensor, method: Method, problem: Problem) -> None:
    rows, columns = problem.queries.blocks, problem.keys.blocks
    for what, found, most in (
        ("the head size", q.shape[3], MAX_HEAD_SIZE),
        ("the number of queries", q.shape[2], method.max_tokens),
        ("the number of keys", k.shape[2], method.max_tokens),
        ("the number of elements in q", q.numel(), MAX_ELEMENTS),
        ("the number of elements in k", k.numel(), MAX_ELEMENTS),
        ("the number of key blocks", columns, MAX_BLOCKS),
        (
            "the number of pairs of blocks, over all samples and heads,",
            q.shape[0] * q.shape[1] * rows * columns,
            MAX_PAIRS,
        ),
    ):
        if isinstance(found, int) and found > most:  # a guard would make torch.export refuse an unbounded axis
            raise ParametersInvalid(f"{what} may be at most {most} for this method of sparse attention, got {found}")


def find_order(q: Tensor, k: Tensor, method: Method, problem: Problem) -> Order:
    _check_limits(q, k, method, problem)
    return method.order(q, k, problem)


def select_blocks(
    q: Tensor, k: Tensor, v: Tensor, method: Method, problem: Problem, order: Order | None = None
) -> tuple[Order, Selection]:
    """Does everything before the attention kernel. It finds an order unless it is given one."""
    _check_limits(q, k, method, problem)
    order = method.order(q, k, problem) if order is None else order
    return order, method.select(q, k, v, order, problem)


def attend_sparsely(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    method: Method,
    problem: Problem,
    order: Order | None = None,
    *,
    tokens_first: bool = False,
) -> SparseResult:
    """With `tokens_first`, the result is a view of a contiguous BSND tensor."""
    order, (q, k, v, tables, means, codes) = select_blocks(q, k, v, method, problem, order)
    block, scale, precision = problem.queries.block, problem.scale, problem.precision
    # The means may come in a step of their own, whose store undoes the order.
    merges_last = means is not None and (codes is not None or (precision == "bf16" and takes_shortcuts(q, k, v)))
    mask = tables.mask(Blocking(q, k, (block, block))) if merges_last else None
    if codes is not None:
        k = v = q  # frees the unrounded copies
        out, lse = _ops.attend_codes(q, *codes, *tables, problem.keys.tokens, block, scale)
    elif precision == "bf16":
        own = None if merges_last else means
        out, lse = attend(q, k, v, tables, means=own, block=block, scale=scale, wants_lse=merges_last)
    else:
        rotate = precision == "fp8"
        out = attend_8bit(q, k, v, tables, means=means, block=block, scale=scale, precision=precision, rotate=rotate)
    del k, v, codes  # before the result is copied
    if means is not None and merges_last:
        out = _ops.merge_and_undo(out, lse, order.queries.source, tokens_first, q, mask, *means, block, GROUP, scale)
    elif tokens_first or method.moves_tokens:
        del q, means
        out = order.queries.undo(out, tokens_first)
    return SparseResult(out, tables, order)

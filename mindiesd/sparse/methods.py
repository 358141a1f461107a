"""The table of methods, and the path that they share: plan, select, attend. Tensors are BNSD views."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..ops.attend import attend
from ..ops.attend_8bit import attend_8bit
from ..ops.geometry import MAX_TOKENS
from ..ops.tables import BlockTables
from ..utils import ParametersInvalid
from . import ada_bsa, clustered, rainfusion
from .request import Plan, Request, Selection

# Ten times the tokens of Wan at 720p, with its 40 heads, make about 2^30 pairs of blocks.
MAX_BLOCKS, MAX_PAIRS, MAX_ELEMENTS = 2**20, 2**32, 2**34 - 1
MAX_HEAD_SIZE = 256


class Method(NamedTuple):
    plan: Callable[[Tensor, Tensor, Request], Plan]  # from the query and the key
    select: Callable[[Tensor, Tensor, Tensor, Plan, Request], Selection]
    needs_grid: bool
    orders_tokens: bool = True  # which is also what lets it keep text exact


METHODS = {
    "clustered": Method(clustered.plan, clustered.select, needs_grid=False),
    "rainfusion": Method(rainfusion.plan, rainfusion.select, needs_grid=True),
    "ada_bsa": Method(ada_bsa.plan, ada_bsa.select, needs_grid=False, orders_tokens=False),
}


def _check_limits(q: Tensor, k: Tensor, request: Request) -> None:
    rows, columns = request.queries.blocks, request.keys.blocks
    for what, found, most in (
        ("the head size", q.shape[3], MAX_HEAD_SIZE),
        ("the number of queries", q.shape[2], MAX_TOKENS),
        ("the number of keys", k.shape[2], MAX_TOKENS),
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
            raise ParametersInvalid(f"{what} may be at most {most} for sparse attention, got {found}")


def select_blocks(q: Tensor, k: Tensor, v: Tensor, request: Request) -> tuple[Plan, Selection]:
    """Everything before the attention kernel."""
    _check_limits(q, k, request)
    method = METHODS[request.method]
    plan = method.plan(q, k, request)
    return plan, method.select(q, k, v, plan, request)


def attend_sparsely(
    q: Tensor, k: Tensor, v: Tensor, request: Request, tokens_first: bool = False
) -> tuple[Tensor, BlockTables]:
    """The result, which with `tokens_first` is a view of a contiguous BSND tensor, and the blocks that were kept."""
    plan, (q, k, v, tables, means) = select_blocks(q, k, v, request)
    block, scale, precision = request.queries.block, request.scale, request.precision
    if precision == "bf16":
        out, _ = attend(q, k, v, tables, means=means, block=block, scale=scale, inner_precise=request.inner_precise)
    else:
        rotate = precision == "fp8"
        out = attend_8bit(q, k, v, tables, means=means, block=block, scale=scale, precision=precision, rotate=rotate)
    del q, k, v, means  # before the result is copied
    needs_copy = tokens_first or METHODS[request.method].orders_tokens
    return plan.queries.undo(out, tokens_first) if needs_copy else out, tables

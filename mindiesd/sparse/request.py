"""What a method is given, and what it gives back."""

import math
from typing import NamedTuple

from torch import Tensor

from ..ops.geometry import Geometry
from ..ops.means import Means
from ..ops.reorder import TokenOrder
from ..ops.tables import BlockTables


class Request(NamedTuple):
    method: str  # a key of METHODS
    queries: Geometry
    keys: Geometry
    sparsity: float
    scale: float
    protect_first_frame: bool = True
    compensate: bool = False
    inner_precise: int = 0
    precision: str = "bf16"  # which means no rounding, or one of the 8-bit PRECISIONS
    cdf_threshold: float = 1.0
    keep_sink: bool = True


class Plan(NamedTuple):
    queries: TokenOrder
    keys: TokenOrder


class Selection(NamedTuple):
    """The operands in the plan's order, and what to attend to."""

    query: Tensor
    key: Tensor
    value: Tensor
    tables: BlockTables
    means: Means | None = None


def how_many_to_keep(count: int, sparsity: float) -> int:
    # The margin stops rounding from adding one: 10 * (1 - 0.7) is just over 3.
    return max(1, math.ceil(count * (1 - sparsity - 1e-12)))

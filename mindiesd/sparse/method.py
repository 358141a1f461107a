"""What a sparse method is, what it is given, and what it gives back."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from .._attention.geometry import MAX_TOKENS, Geometry
from .._attention.means import Means
from .._attention.reorder import TokenOrder
from .._attention.tables import BlockTables


class Problem(NamedTuple):
    """What every method is told about one call, beside its tensors."""

    queries: Geometry
    keys: Geometry
    sparsity: float
    scale: float
    precision: str = "bf16"  # which means no rounding, or one of the 8-bit PRECISIONS
    group: Any = None  # the process group over which Ulysses has spread this layer's heads
    key_copies: int = 1  # how often Ulysses has repeated each key head, to have one for each rank
    uneven_heads: int = 0  # the layer's head count, if the ranks do not divide it and so the last has fewer


class Order(NamedTuple):
    """A caller may keep an order and give it back for other tensors of the same shapes and geometries."""

    queries: TokenOrder
    keys: TokenOrder


class Selection(NamedTuple):
    """The operands in their new order, and what to attend to."""

    query: Tensor
    key: Tensor
    value: Tensor
    tables: BlockTables
    means: Means | None = None


@dataclass(frozen=True)
class Method(ABC):
    """A subclass's fields are its options. Tensors are BNSD views."""

    needs_grid: ClassVar[bool] = False
    moves_tokens: ClassVar[bool] = True
    max_tokens: ClassVar[int] = MAX_TOKENS
    order_lifetime: ClassVar[int] = 1  # the denoising steps for which a sparse layer keeps an order

    @abstractmethod
    def order(self, q: Tensor, k: Tensor, problem: Problem) -> Order:
        """Decides which tokens share a block."""

    @abstractmethod
    def select(self, q: Tensor, k: Tensor, v: Tensor, order: Order, problem: Problem) -> Selection:
        """Puts the operands in order, and chooses the pairs of blocks that are computed exactly."""


def how_many_to_keep(count: int, sparsity: float) -> int:
    # The margin stops rounding from adding one: 10 * (1 - 0.7) is just over 3.
    return max(1, math.ceil(count * (1 - sparsity - 1e-12)))

"""What a sparse method is, what it is given, and what it gives back."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._attention.attend_8bit import takes_codes
from .._attention.geometry import MAX_TOKENS, Geometry
from .._attention.means import Means
from .._attention.mix import Codes
from .._attention.reorder import TokenOrder
from .._attention.tables import BlockTables
from .._torch import is_exporting, transforms_are_active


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


def has_fused_steps(x: Tensor) -> bool:
    return x.is_cuda or x.is_meta  # `bench` counts launches on meta tensors


def takes_shortcuts(*operands: Tensor) -> bool:
    """Whether a call may use the fused steps that have no gradient. An exported program may be trained later."""
    if not has_fused_steps(operands[0]) or is_exporting() or transforms_are_active():
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in operands))


class Order(NamedTuple):
    """A caller may keep an order and give it back for other tensors of the same shapes and geometries."""

    queries: TokenOrder
    keys: TokenOrder

    def apply(
        self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, q_block: int, k_block: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Codes | None]:
        """Returns what `reorder_operands` does."""
        rounds = takes_codes(problem.precision, problem.keys.block) and takes_shortcuts(q, k, v)
        q, k, v, q_means, measured, *codes = torch.ops.mindiesd_internal.reorder_operands(
            q, k, v, self.queries.source, self.keys.source, q_block, k_block, bool(rounds)
        )
        return q, k, v, q_means.detach(), measured.detach(), Codes(*codes) if codes else None


class Selection(NamedTuple):
    """The operands in their new order, and what to attend to."""

    query: Tensor
    key: Tensor
    value: Tensor
    tables: BlockTables
    means: Means | None = None
    codes: Codes | None = None  # the keys and values in 8 bits, if they were rounded on the way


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

"""MindIE-SD's `ada_bsa`: tokens stay where they are, and each query block keeps the key blocks that weigh most."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._attention.geometry import Geometry
from ..._attention.reorder import TokenOrder
from ..._attention.tables import BlockTables
from ...utils import ParametersInvalid
from ..method import Method, Order, Problem, Selection
from .heaviest_blocks import RUN


def _as_given(geometry: Geometry, device: torch.device) -> TokenOrder:
    positions = torch.arange(geometry.tokens, dtype=torch.int32, device=device)
    blocks = geometry.context_of(positions) // geometry.block  # the NPU divides 32 bits on its vector cores
    has_text = positions.new_zeros(geometry.blocks).index_fill(0, blocks.long(), 1)
    return TokenOrder(positions, has_text.bool())


@dataclass(frozen=True)
class AdaBSA(Method):
    cdf_threshold: float = 1.0
    keep_sink: bool = True

    moves_tokens = False

    def order(self, q: Tensor, k: Tensor, problem: Problem) -> Order:
        if problem.keys.block % RUN:
            raise ParametersInvalid(f"block_size must be a multiple of {RUN} for 'ada_bsa', got {problem.keys.block}")
        return Order(_as_given(problem.queries, q.device), _as_given(problem.keys, q.device))

    def select(self, q: Tensor, k: Tensor, v: Tensor, order: Order, problem: Problem) -> Selection:
        if self.cdf_threshold == 1 and problem.sparsity == 0:
            return Selection(q, k, v, BlockTables())
        rule = self.cdf_threshold, problem.sparsity, self.keep_sink
        mask = torch.ops.mindiesd_internal.heaviest_blocks(
            q.detach(), k.detach(), problem.keys.block, problem.scale, *rule
        )
        if problem.queries.video_tokens < q.shape[2] or problem.keys.video_tokens < k.shape[2]:
            mask = mask | (order.queries.protected[:, None] | order.keys.protected)
        return Selection(q, k, v, BlockTables(mask))

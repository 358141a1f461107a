"""RainFusion 2.0: tokens in 8x8 windows, and for each query block the key blocks whose means score highest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._attention.attend_8bit import fp8_key_block
from ..._attention.geometry import Geometry, filler_after
from ..._attention.means import GROUP, Means, group_sizes
from ..._attention.reorder import TokenOrder
from ..._attention.tables import Blocking, BlockTables
from ...utils import ParametersInvalid
from ..method import Method, Order, Problem, Selection, how_many_to_keep
from .selection import best_blocks
from .windows import window_order

# The exponent of a block's spread in its rank. Of 0 to 3, this gave the least error on an image encoder.
_SPREAD_POWER = 2


def _order(geometry: Geometry, protect_first_frame: bool, device: torch.device) -> TokenOrder:
    context = geometry.tokens - geometry.video_tokens
    needed = sum([filler_after(clip, geometry.block) for clip in geometry.clips[:-1]])
    if context < needed:
        raise ParametersInvalid(
            f"video_spans must leave {needed} other tokens to pad each span to a block boundary, but leave {context}"
        )
    return window_order(geometry, protect_first_frame, device)


def _keys(problem: Problem) -> Geometry:
    """In FP8, MindIE-SD pools, protects and chooses keys in the wider blocks of CANN's kernel."""
    keys = problem.keys
    return Geometry(keys.tokens, fp8_key_block(keys.block), keys.clips) if problem.precision == "fp8" else keys


@dataclass(frozen=True)
class RainFusion(Method):
    protect_first_frame: bool = True
    compensate: bool = False  # the dropped blocks take part through their means

    needs_grid = True

    def order(self, q: Tensor, k: Tensor, problem: Problem) -> Order:
        queries, keys = _order(problem.queries, self.protect_first_frame, q.device), _keys(problem)
        return Order(queries, queries if keys == problem.queries else _order(keys, self.protect_first_frame, q.device))

    def select(self, q: Tensor, k: Tensor, v: Tensor, order: Order, problem: Problem) -> Selection:
        geometry, block, scale, means = _keys(problem), problem.queries.block, problem.scale, None
        q, k, v, q_means, k_means, codes = order.apply(q, k, v, problem, block, geometry.block)
        keep = how_many_to_keep(geometry.blocks, problem.sparsity)
        if self.compensate and keep < geometry.blocks:
            keys, values, spread = torch.ops.mindiesd_internal.pool_groups(k, v, geometry.block, GROUP)
            log_sizes = group_sizes(geometry.tokens, geometry.block, k.device).float().log()
            means = Means(keys, values, log_sizes.expand(keys.shape[:3]))
            # A block whose keys are close to their means loses little by being dropped: one more channel says so.
            q_means, scale = torch.nn.functional.pad(q_means * scale, (0, 1), value=_SPREAD_POWER), 1.0
            k_means = torch.cat([k_means, spread.detach().clamp(1e-30, 1e30).log()[..., None]], 3)
        tables = best_blocks(q_means, k_means, order.queries.protected, order.keys.protected, scale=scale, keep=keep)
        if geometry.block != block:
            mask = tables.mask(Blocking(q, k, (block, geometry.block)))
            tables = BlockTables(
                mask.index_select(3, torch.arange(problem.keys.blocks, dtype=torch.int32, device=q.device) // 2)
            )
        return Selection(q, k, v, tables, means, codes)

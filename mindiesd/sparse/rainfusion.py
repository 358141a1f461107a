"""RainFusion 2.0: tokens in 8x8 windows, and for each query block the key blocks whose means score highest."""

import torch
from torch import Tensor

from ..ops.attend_8bit import fp8_key_block
from ..ops.best_blocks import best_blocks
from ..ops.geometry import Geometry, filler_after
from ..ops.means import GROUP, Means, group_sizes
from ..ops.reorder import TokenOrder
from ..ops.tables import Blocking, BlockTables
from ..ops.windows import window_order
from ..utils import ParametersInvalid
from .request import Plan, Request, Selection, how_many_to_keep

# The exponent of a block's spread in its rank. Of 0 to 3, this gave the least error on an image encoder.
_SPREAD_POWER = 2


def _order(geometry: Geometry, request: Request, device: torch.device) -> TokenOrder:
    context = geometry.tokens - geometry.video_tokens
    needed = sum([filler_after(clip, geometry.block) for clip in geometry.clips[:-1]])
    if context < needed:
        raise ParametersInvalid(
            f"video_spans must leave {needed} other tokens to pad each span to a block boundary, but leave {context}"
        )
    return window_order(geometry, request.protect_first_frame, device)


def _keys(request: Request) -> Geometry:
    """In FP8, MindIE-SD pools, protects and chooses keys in the wider blocks of CANN's kernel."""
    return (
        request.keys._replace(block=fp8_key_block(request.keys.block)) if request.precision == "fp8" else request.keys
    )


def plan(q: Tensor, k: Tensor, request: Request) -> Plan:
    queries, keys = _order(request.queries, request, q.device), _keys(request)
    return Plan(queries, queries if keys == request.queries else _order(keys, request, q.device))


def select(q: Tensor, k: Tensor, v: Tensor, plan: Plan, request: Request) -> Selection:
    geometry, block, scale, means = _keys(request), request.queries.block, request.scale, None
    q, q_means = plan.queries.apply_and_pool(q, block)
    k, k_means = plan.keys.apply_and_pool(k, geometry.block)
    v = plan.keys.apply(v)
    keep = how_many_to_keep(geometry.blocks, request.sparsity)
    if request.compensate and keep < geometry.blocks:
        keys, values, spread = torch.ops.mindiesd_internal.pool_groups(k, v, geometry.block, GROUP)
        log_sizes = group_sizes(geometry.tokens, geometry.block, k.device).float().log()
        means = Means(keys, values, log_sizes.expand(keys.shape[:3]))
        # A block whose keys are close to their means loses little by being dropped. That goes in as one more channel.
        q_means, scale = torch.nn.functional.pad(q_means * scale, (0, 1), value=_SPREAD_POWER), 1.0
        k_means = torch.cat([k_means, spread.detach().clamp(1e-30, 1e30).log()[..., None]], 3)
    tables = best_blocks(q_means, k_means, plan.queries.protected, plan.keys.protected, scale=scale, keep=keep)
    if geometry.block != block:
        mask = tables.mask(Blocking(q, k, (block, geometry.block)))
        tables = BlockTables(
            mask.index_select(3, torch.arange(request.keys.blocks, dtype=torch.int32, device=q.device) // 2)
        )
    return Selection(q, k, v, tables, means)

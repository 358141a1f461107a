"""MindIE-SD's `ada_bsa`: tokens stay where they are, and each query block keeps the key blocks that weigh most."""

import torch
from torch import Tensor

from ..ops.geometry import Geometry
from ..ops.heaviest_blocks import RUN
from ..ops.reorder import TokenOrder
from ..ops.tables import BlockTables
from ..utils import ParametersInvalid
from .request import Plan, Request, Selection


def _as_given(geometry: Geometry, device: torch.device) -> TokenOrder:
    positions = torch.arange(geometry.tokens, device=device)
    return TokenOrder(positions, positions, positions.new_zeros(geometry.blocks, dtype=torch.bool))


def plan(q: Tensor, k: Tensor, request: Request) -> Plan:
    if request.keys.block % RUN:
        raise ParametersInvalid(f"block_size must be a multiple of {RUN} for 'ada_bsa', got {request.keys.block}")
    return Plan(_as_given(request.queries, q.device), _as_given(request.keys, q.device))


def select(q: Tensor, k: Tensor, v: Tensor, plan: Plan, request: Request) -> Selection:
    if request.cdf_threshold == 1 and request.sparsity == 0:
        return Selection(q, k, v, BlockTables())
    rule = request.cdf_threshold, request.sparsity, request.keep_sink
    mask = torch.ops.mindiesd_internal.heaviest_blocks(q.detach(), k.detach(), request.keys.block, request.scale, *rule)
    return Selection(q, k, v, BlockTables(mask))

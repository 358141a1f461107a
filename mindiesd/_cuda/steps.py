"""The CUDA forms of the steps, which import Triton at their first call."""

from typing import Any

import torch
from torch import Tensor

from ..sparse import compensation, steps
from ..sparse.geometry import Geometry
from ..sparse.order import token_order

_library = torch.library.Library("mindiesd_internal", "IMPL")


def permute_tokens(x: Tensor, token_axis: int, geometry: list[int], restore: bool) -> Tensor:
    from .kernels.rainfusion import gather_tokens

    order = token_order(Geometry.decode(geometry), x.device)
    return gather_tokens(x, token_axis, order.destination if restore else order.source, block=128)


def permute_and_pool(x: Tensor, token_axis: int, geometry: list[int]) -> tuple[Tensor, Tensor]:
    from .kernels.rainfusion import gather_tokens

    decoded, means = Geometry.decode(geometry), steps.empty_means(x, token_axis, geometry)
    return gather_tokens(x, token_axis, token_order(decoded, x.device).source, decoded.block, means), means


def select_blocks(
    q_means: Tensor, k_means: Tensor, q_geometry: list[int], k_geometry: list[int], scale: float, keep: int
) -> tuple[Tensor, Tensor]:
    from .kernels.rainfusion import MAX_KEY_BLOCKS, select_best

    if k_means.shape[2] > MAX_KEY_BLOCKS:
        return steps.select_blocks(q_means, k_means, q_geometry, k_geometry, scale, keep)
    rows, columns = (token_order(Geometry.decode(g), q_means.device).protected for g in (q_geometry, k_geometry))
    return select_best(steps.block_scores(q_means, k_means, scale), rows, columns, keep)


def pool_groups(key: Tensor, value: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    from .kernels import compensation as kernels

    pools = compensation.empty_pools(key, value, block)
    kernels.pool_groups(key, value, block, compensation.GROUP, pools)
    return pools


def attend_to_means(*arguments: Any) -> Tensor:
    from .kernels import compensation as kernels

    return kernels.attend_to_means(*arguments)


for _step in (permute_tokens, permute_and_pool, select_blocks, pool_groups, attend_to_means):
    _library.impl(_step.__name__, _step, "CUDA")

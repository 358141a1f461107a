"""The gradient of block-sparse attention at Wan's sizes, alone and in a whole training step."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from .. import ops, sparse_attention
from ..sparse import RainFusion
from .attention import (
    HEAD_SIZE,
    Attend,
    Video,
    around_the_kernel,
    blocking_of,
    count_kept_work,
    dense_peers,
    flex_peers,
    has_slow_peers,
    problem_for,
    videos,
)
from .memory import peak_growth
from .race import Case, Race, Run, Setting

_PRODUCTS = 5  # the scores again, and the gradients of the weights, Q, K and V
_FLEX_ON_CUDA: tuple[dict[str, int], ...] = (
    {},
    {"bwd_BLOCK_M1": 64, "bwd_BLOCK_N1": 128, "bwd_BLOCK_M2": 128, "bwd_BLOCK_N2": 64, "bwd_num_warps": 8},
    {"bwd_BLOCK_M1": 64, "bwd_BLOCK_N1": 64, "bwd_BLOCK_M2": 64, "bwd_BLOCK_N2": 64, "bwd_num_warps": 4},
)
_STEPS = {"rf_v2": 0.8, "clustered": 0.9}


def _record(attend: Attend, qkv: Tensor) -> tuple[Tensor, list[Tensor]]:
    leaves = [x.detach().requires_grad_() for x in qkv]
    with torch.enable_grad():
        return attend(*leaves), leaves


def _backward_alone(qkv: Tensor, upstream: Tensor, attend: Attend) -> Run:
    """The first call runs the forward pass, so a peer that has no gradient here gets a note like any other."""
    recorded = cache(partial(_record, attend, qkv))
    return lambda: torch.autograd.grad(*recorded(), upstream, retain_graph=True)


def _whole_step(qkv: Tensor, upstream: Tensor, attend: Attend) -> Run:
    return lambda: torch.autograd.grad(*_record(attend, qkv), upstream)


def _each(run_of: Callable[[Attend], Run], peers: dict[str, Attend]) -> dict[str, Run]:
    return {name: run_of(peer) for name, peer in peers.items()}


def _backward_race(video: Video, sparsity: float, setting: Setting) -> Race:
    qkv = video.draw(setting)
    tables = around_the_kernel(qkv, RainFusion(), problem_for(video, sparsity))
    mask, run_of = tables.mask(blocking_of(qkv)), partial(_backward_alone, qkv, torch.randn_like(qkv[0]))
    race = Race(run_of(lambda q, k, v: ops.block_sparse_attention(q, k, v, mask, scale_value=HEAD_SIZE**-0.5)[0]))
    if not has_slow_peers(video, setting):
        race.peers = _each(run_of, flex_peers(qkv, tables, _FLEX_ON_CUDA)) if setting.can_compile else {}
        race.alternatives = _each(run_of, dense_peers(qkv))
    race.ours()  # or the forward pass's memory would count
    count_kept_work(race, qkv, tables, _PRODUCTS)
    return race


def _step_race(video: Video, method: str, sparsity: float, setting: Setting) -> Race:
    qkv = video.draw(setting)
    attend = partial(sparse_attention, sparse_type=method, sparsity=sparsity, latent_shape_q=video.grid)
    run_of = partial(_whole_step, qkv, torch.randn_like(qkv[0]))
    race = Race(run_of(attend), variants={"the forward pass alone": partial(attend, *qkv)})
    if not has_slow_peers(video, setting):
        race.alternatives = _each(run_of, dense_peers(qkv))
    if (growth := peak_growth(race.ours, qkv.device)) is not None:
        race.facts["peak memory / Q"] = growth / qkv[0].nbytes
    return race


def cases(setting: Setting) -> Iterator[Case]:
    """The backward pass alone gets the blocks that RainFusion would select."""
    for name, video, by_default in videos(setting):
        for sparsity in (0, 0.5, 0.8, 0.9):
            race = partial(_backward_race, video, sparsity, setting)
            yield Case(f"{name}-{sparsity}", race, by_default and sparsity == 0.8)
        for method, sparsity in _STEPS.items():
            race = partial(_step_race, video, method, sparsity, setting)
            yield Case(f"{name}-step-{method}-{sparsity}", race, by_default)

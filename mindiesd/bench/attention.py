"""Block-sparse attention at Wan's sizes, beside compiled FlexAttention and dense SDPA."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import attention_forward, ops, sparse_attention
from .._attention.attend import attend
from .._attention.geometry import Clip, Geometry
from .._attention.tables import Blocking, BlockTables, count_blocks
from .._cuda.attention import HOPPER, SWITCH
from ..sparse import Clustered, Method, Order, Problem, RainFusion, attend_sparsely, select_blocks
from ..sparse.method import how_many_to_keep
from ..sparse.rainfusion.selection import best_blocks
from ..testing.attention import RAINFUSION
from ..testing.record import Record
from .memory import peak_growth
from .race import DENSE, Case, DeviceDraw, Race, Run, Setting

Attend = Callable[..., Any]  # of Q, K and V

BLOCK = HEAD_SIZE = 128
_FLEX_ON_CUDA: tuple[dict[str, int], ...] = (
    {},
    {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8, "num_stages": 3},
    {"BLOCK_M": 128, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3, "USE_TMA": True},
)


class Video(NamedTuple):
    grid: tuple[int, int, int]
    heads: int

    def draw(self, setting: Setting) -> Tensor:
        """Q, K and V."""
        return DeviceDraw(setting)(3, 1, self.heads, math.prod(self.grid), HEAD_SIZE)


WAN = {"480p": Video((21, 30, 52), 12), "720p": Video((21, 45, 80), 40)}


def videos(setting: Setting) -> Iterator[tuple[str, Video, bool]]:
    """With their names, and whether they run by default."""
    on_cpu = setting.device.type == "cpu"
    if setting.quick:
        yield "quick", Video((10, 8, 8), 1), True
        return
    if on_cpu:
        yield "short", Video((21, 15, 26), 4), True
        yield "long", Video((21, 75, 52), 4), False
    yield from ((name, video, not on_cpu) for name, video in WAN.items())


def problem_for(video: Video, sparsity: float) -> Problem:
    geometry = Geometry(math.prod(video.grid), BLOCK, (Clip(0, *video.grid),))
    return Problem(geometry, geometry, sparsity, HEAD_SIZE**-0.5)


def around_the_kernel(qkv: Tensor, method: Method, problem: Problem, order: Order | None = None) -> BlockTables:
    """All the other steps of sparse_attention."""
    order, selection = select_blocks(qkv[0], qkv[1], qkv[2], method, problem, order)
    order.queries.undo(selection.value, tokens_first=False)
    return selection.tables


def blocking_of(qkv: Tensor) -> Blocking:
    return Blocking(qkv[0], qkv[1], (BLOCK, BLOCK))


def count_kept_work(race: Race, qkv: Tensor, tables: BlockTables, products: int = 2) -> None:
    (heads, tokens), mask = qkv.shape[2:4], tables.mask(blocking_of(qkv)).cpu()
    sizes = (tokens - BLOCK * torch.arange(mask.shape[3])).clamp(max=BLOCK).double()
    pairs = (mask * sizes[:, None] * sizes).sum().item()
    race.flops, race.facts["share kept"] = 2 * products * HEAD_SIZE * pairs, pairs / (heads * tokens**2)
    if (growth := peak_growth(race.ours, qkv.device)) is not None:
        race.facts["peak memory / Q"] = growth / qkv[0].nbytes


def flex_peers(
    qkv: Tensor, tables: BlockTables, settings_on_cuda: Sequence[dict[str, int]] = _FLEX_ON_CUDA
) -> dict[str, Attend]:
    """With every block declared full, which skips its mask function."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    indices, counts = tables.lists(blocking_of(qkv))
    indices, counts = (
        table.transpose(0, 1)[None].clamp(0, indices.shape[2]).int().contiguous() for table in (indices, counts)
    )
    nothing = torch.zeros_like(counts), torch.zeros_like(indices)
    blocks = BlockMask.from_kv_blocks(*nothing, counts, indices, BLOCK, seq_lengths=(qkv.shape[3], qkv.shape[3]))
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return {
        f"FlexAttention#{index}": partial(compiled, block_mask=blocks, kernel_options=options or None)
        for index, options in enumerate(settings_on_cuda if qkv.is_cuda else ({},))
    }


def _with_backend(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(query, key, value)


def dense_peers(qkv: Tensor) -> dict[str, Attend]:
    if qkv.is_cuda:
        backends = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
        return {f"{DENSE}#{backend.name}": partial(_with_backend, backend) for backend in backends}
    return {DENSE: scaled_dot_product_attention}


def _forward(peers: dict[str, Attend], qkv: Tensor) -> dict[str, Run]:
    return {name: partial(peer, *qkv) for name, peer in peers.items()}


def _on_triton(run: Run) -> Any:
    with mock.patch.dict(os.environ, {SWITCH: "triton"}):
        return run()


def has_slow_peers(video: Video, setting: Setting) -> bool:
    return setting.device.type == "cpu" and math.prod(video.grid) > 10000


def _operator_race(record: Record, video: Video, sparsity: float, setting: Setting) -> Race:
    qkv = video.draw(setting)
    tables = around_the_kernel(qkv, RainFusion(), problem_for(video, sparsity))
    indices, counts = tables.lists(blocking_of(qkv))
    if record is RAINFUSION:
        race = Race(partial(ops.rain_fusion_attention, *qkv, None, None, "BNSD", indices, counts))
    else:
        mask = tables.mask(blocking_of(qkv))
        race = Race(partial(ops.block_sparse_attention, qkv[0], qkv[1], qkv[2], mask, scale_value=HEAD_SIZE**-0.5))
    if not has_slow_peers(video, setting):
        race.peers = _forward(flex_peers(qkv, tables), qkv) if setting.can_compile else {}
        race.alternatives = _forward(dense_peers(qkv), qkv)
    if qkv.is_cuda and not HOPPER.unavailable(qkv.device):
        race.variants["Triton kernel"] = partial(_on_triton, race.ours)
    count_kept_work(race, qkv, tables)
    return race


def operator_cases(record: Record, setting: Setting) -> Iterator[Case]:
    """The operator gets the blocks that sparse_attention would select."""
    for name, video, by_default in videos(setting):
        for sparsity in (0, 0.5, 0.8, 0.9):
            is_usual = sparsity == 0.8 or (setting.device.type != "cpu" and record is RAINFUSION and not setting.quick)
            race = partial(_operator_race, record, video, sparsity, setting)
            yield Case(f"{name}-{sparsity}", race, by_default and is_usual)


def _whole(qkv: Tensor, video: Video, sparsity: float, compensate: bool = False) -> Run:
    return lambda: sparse_attention(
        qkv[0], qkv[1], qkv[2], sparse_type="rf_v2", sparsity=sparsity, latent_shape_q=video.grid, compensate=compensate
    )


def _whole_call_race(video: Video, setting: Setting) -> Race:
    qkv = video.draw(setting)
    steps = partial(around_the_kernel, qkv, RainFusion(), problem_for(video, 0.8))
    tables = steps()
    race = Race(
        _whole(qkv, video, 0.8), alternatives={} if has_slow_peers(video, setting) else _forward(dense_peers(qkv), qkv)
    )
    race.variants["the operator alone"] = partial(
        attend, qkv[0], qkv[1], qkv[2], tables, block=BLOCK, scale=HEAD_SIZE**-0.5
    )
    race.variants["the other steps alone"] = steps
    count_kept_work(race, qkv, tables)
    return race


def whole_call_cases(setting: Setting) -> Iterator[Case]:
    for name, video, by_default in videos(setting):
        yield Case(f"{name}-0.8", partial(_whole_call_race, video, setting), by_default)


def _compensation_race(video: Video, setting: Setting) -> Race:
    qkv = video.draw(setting)
    return Race(
        _whole(qkv, video, 0.9, compensate=True),
        alternatives={"plain at 0.8": _whole(qkv, video, 0.8)},
        variants={"plain at 0.9": _whole(qkv, video, 0.9)},
    )


def compensation_cases(setting: Setting) -> Iterator[Case]:
    for name, video, by_default in videos(setting):
        yield Case(f"{name}-0.9", partial(_compensation_race, video, setting), by_default)


def _clustered_race(video: Video, setting: Setting) -> Race:
    """The inputs are random, so this tells the time and nothing of the error."""
    qkv, method, problem = video.draw(setting), Clustered(), problem_for(video, 0.9)
    order = method.order(qkv[0], qkv[1], problem)
    race = Race(
        partial(sparse_attention, qkv[0], qkv[1], qkv[2], sparse_type="clustered", sparsity=0.9),
        alternatives={"RainFusion at 0.8": _whole(qkv, video, 0.8)},
        variants={
            "with a kept order": partial(attend_sparsely, qkv[0], qkv[1], qkv[2], method, problem, order),
            "the other steps alone": partial(around_the_kernel, qkv, method, problem),
            "those with a kept order": partial(around_the_kernel, qkv, method, problem, order),
        },
    )
    if has_slow_peers(video, setting):
        race.variants[f"dense, 1 head of {video.heads}"] = partial(
            attention_forward, qkv[0, :, :1], qkv[1, :, :1], qkv[2, :, :1], head_first=True
        )
    else:
        race.alternatives |= _forward(dense_peers(qkv), qkv)
    if (growth := peak_growth(race.ours, qkv.device)) is not None:
        race.facts["peak memory / Q"] = growth / qkv[0].nbytes
    return race


def clustered_cases(setting: Setting) -> Iterator[Case]:
    for name, video, by_default in videos(setting):
        yield Case(f"{name}-0.9", partial(_clustered_race, video, setting), by_default)
    for tokens in (1024, 2048, 4096):  # where it starts to pay, which sets the default of sparsify's min_tokens
        yield Case(f"{tokens}-tokens", partial(_clustered_race, Video((tokens // 64, 8, 8), 8), setting), False)


def _selection_race(tokens: int, heads: int, setting: Setting) -> Race:
    """RainFusion's, from the blocks' means to the lists that a kernel reads."""
    blocks = count_blocks(tokens, BLOCK)
    q, k = DeviceDraw(setting)(2, 1, heads, blocks, HEAD_SIZE, dtype=torch.float32)
    none, keep = torch.zeros(blocks, dtype=torch.bool, device=setting.device), how_many_to_keep(blocks, 0.8)
    race = Race(lambda: best_blocks(q, k, none, none, scale=1.0, keep=keep).lists(Blocking(q, k, (1, 1))))
    race.ours()  # the first call also starts threads and loads libraries
    if (growth := peak_growth(race.ours, setting.device)) is not None:
        race.facts["bytes per pair of blocks"] = growth / (heads * blocks**2)
    return race


def selection_cases(setting: Setting) -> Iterator[Case]:
    sizes = (
        {"quick": (2000, 2)}
        if setting.quick
        else {"480p": (32760, 12), "720p": (75600, 40), "480p-times-10": (327600, 12)}
    )
    for name, (tokens, heads) in sizes.items():
        yield Case(name, partial(_selection_race, tokens, heads, setting))

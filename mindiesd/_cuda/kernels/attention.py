"""Launches the attention kernel."""

import triton
from torch import Tensor

from ..run import Run
from .attention_kernel import attend
from .launch import coded_strides, fitting, fitting_block, launch, tensor_maps
from .schedule import long_rows_first
from .tilings import FORWARD, FORWARD_8BIT, choose_tiling


def attend_run(run: Run, scales: tuple[Tensor | None, ...] = (None,) * 3) -> None:
    """For `Codes`, `scales` are those of the keys and the values, and the centre. The scale may have any sign."""
    query, key, value, indices, counts, out, lse, block_q, block_kv, scale, _ = run
    _, heads, q_len, size = out.shape
    kv_len, channels = key.shape[2], fitting(key.shape[3], 256)
    block_q, block_kv = min(block_q, q_len), fitting_block(block_kv, kv_len)
    tiling = choose_tiling(FORWARD if scales[0] is None else FORWARD_8BIT, key, block_q, block_kv)
    if block_kv % tiling.keys:  # every tile then needs a mask, which takes registers
        tiling = choose_tiling(FORWARD, query, min(block_q, 64), block_kv)
    tiles_per_block = triton.cdiv(block_q, tiling.queries)
    tensors = (query, key, value, indices, counts, out, lse)
    launch(
        attend,
        counts.numel() * tiles_per_block,
        *tensors,
        long_rows_first(counts),
        *(x.stride() for x in (query, key, value, out)),
        *map(coded_strides, (indices, counts, lse)),
        *tensor_maps((key, value), tiling.keys, channels),
        heads,
        heads // key.shape[1],
        q_len,
        kv_len,
        indices.shape[3],
        block_q,
        tiles_per_block,
        counts.shape[2],
        scale,
        *scales,
        BLOCK_KV=block_kv,
        DIM=size,
        TILE_D=channels,
        **tiling.options(),
    )

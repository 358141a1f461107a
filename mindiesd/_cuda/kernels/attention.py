"""Chooses tile sizes for the attention kernel, and launches it."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..run import Run, copy_engine_can_read
from .attention_kernel import attend
from .schedule import long_rows_first


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


@functools.cache
def architecture(device: torch.device) -> int:
    """The major compute capability. CPU tensors come only under the interpreter, which imitates Hopper."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9


def choose_tiling(major: int, item_bytes: int, channels: int) -> Tiling:
    """Only 16-bit heads of 128 were timed, on an H200. Other GPUs' tiles fit the 99 KiB of shared memory all have."""
    if item_bytes == 4:
        return Tiling(64, 32, 4, 2) if channels <= 64 else Tiling(32, 32 if channels == 128 else 16, 4, 2)
    if channels > 128:
        return Tiling(64, 32, 4, 2)
    return Tiling(128, 64, 4, 3) if major == 9 else Tiling(128, 32, 4, 3)


def _fitting(size: int, limit: int) -> int:
    return max(16, min(limit, triton.next_power_of_2(size)))


def _tensor_map(x: Tensor, keys: int, channels: int) -> TensorDescriptor:
    # An axis of size 1 may come with any stride.
    strides = [stride if size > 1 else 16 for size, stride in zip(x.shape[:3], x.stride(), strict=False)]
    return TensorDescriptor(x, list(x.shape), [*strides, 1], [1, 1, keys, channels])


def attend_run(run: Run) -> None:
    query, key, value, indices, counts, out, lse, block_q, block_kv, scale = run
    _, heads, q_len, size = query.shape
    kv_len, channels, major = key.shape[2], _fitting(size, 256), architecture(query.device)
    # A block longer than the sample is the whole sample. Powers of two keep the compiled variants few.
    block_q, block_kv = min(block_q, q_len), min(block_kv, max(128, triton.next_power_of_2(kv_len)))
    tiling = choose_tiling(major, query.element_size(), channels)
    tile_q, tile_k = _fitting(block_q, tiling.queries), _fitting(block_kv, tiling.keys)
    if block_kv % tile_k:  # every tile then needs a mask, which takes registers
        tile_q = min(tile_q, 64)
    tiles_per_block = triton.cdiv(block_q, tile_q)
    mapped = major >= 9 and query.element_size() == 2 and copy_engine_can_read(key) and copy_engine_can_read(value)
    tensors = (query, key, value, indices, counts, out, lse)
    attend[(counts.numel() * tiles_per_block,)](
        *tensors,
        long_rows_first(counts),
        *(x.stride() for x in tensors),
        *(_tensor_map(x, tile_k, channels) if mapped else None for x in (key, value)),
        heads,
        heads // key.shape[1],
        q_len,
        kv_len,
        indices.shape[3],
        block_q,
        tiles_per_block,
        counts.shape[2],
        scale,
        BLOCK_KV=block_kv,
        DIM=size,
        TILE_Q=tile_q,
        TILE_K=tile_k,
        TILE_D=channels,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )

"""Launches the two kernels of the backward pass."""

import torch
import triton
from torch import Tensor

from ..columns import transpose
from ..run import BackwardRun
from .key_gradient import sum_key_gradient
from .launch import coded_strides, fitting, fitting_block, launch, tensor_maps
from .query_gradient import NOTES, sum_query_gradient
from .schedule import long_rows_first
from .tilings import KEY_GRADIENT, QUERY_GRADIENT, choose_tiling


def differentiate_run(run: BackwardRun) -> None:
    (samples, heads, q_len, size), (_, kv_heads, kv_len, _) = run.query.shape, run.key.shape
    block_q, block_kv = fitting_block(run.block_q, q_len), fitting_block(run.block_kv, kv_len)
    channels, group, width = fitting(size, 256), heads // kv_heads, run.indices.shape[3]
    # Both kernels count their steps in 32 bits.
    if width * max(triton.cdiv(block_kv, 16), group * run.counts.shape[2] * triton.cdiv(block_q, 16)) >= 2**31:
        raise RuntimeError(f"invalid argument: the tables are too large for gradients on CUDA, got {run.indices.shape}")
    by_row, by_column = (choose_tiling(table, run.query, block_q, block_kv) for table in (QUERY_GRADIENT, KEY_GRADIENT))
    by_column = by_column._replace(queries=min(by_column.queries, by_row.queries))  # to read only written notes
    row_tiles = triton.cdiv(block_q, by_row.queries)
    span, operands = row_tiles * by_row.queries, (run.query, run.key, run.value, run.grad_out)
    sizes = {"BLOCK_Q": block_q, "BLOCK_KV": block_kv, "SPAN": span, "DIM": size, "TILE_D": channels}
    notes = run.lse.new_empty(*run.counts.shape, NOTES.value, span)
    needs_care = run.lse.new_empty(*run.counts.shape, row_tiles, dtype=torch.bool)

    # The copy engine would read into the next block.
    maps = (None, None) if block_kv % by_row.keys else tensor_maps((run.key, run.value), by_row.keys, channels)
    tensors: tuple[Tensor, ...] = (*operands, run.out, run.grad_query, run.lse, run.grad_lse, run.indices, run.counts)
    strides = (*(x.stride() for x in tensors[:6]), *map(coded_strides, tensors[6:]))
    launch(
        sum_query_gradient,
        needs_care.numel(),
        *(*tensors, strides, long_rows_first(run.counts), notes, needs_care, *maps),
        *(heads, group, q_len, kv_len, width, int(run.has_means), run.scale),
        **sizes,
        **by_row.options(),
    )

    columns = transpose(run.indices, run.counts, needs_care.any(3), kv_heads, triton.cdiv(kv_len, block_kv))
    order = long_rows_first(columns.starts[:, ::2].diff().view(samples, kv_heads, -1))
    maps = (
        (None, None)
        if block_q % by_column.queries
        else tensor_maps((run.query, run.grad_out), by_column.queries, channels)
    )
    tensors = (*operands, run.grad_key, run.grad_value)
    launch(
        sum_key_gradient,
        len(order) * triton.cdiv(block_kv, by_column.keys),
        *(*tensors, tuple(x.stride() for x in tensors), order, notes, *columns, *maps),
        *(kv_heads, q_len, kv_len, columns.entries.shape[1], run.scale),
        **sizes,
        GROUP=group,
        **by_column.options(),
    )

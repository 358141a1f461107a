"""The gradient of block-sparse attention on CUDA: hands each run of equal samples to the Triton kernels."""

from itertools import groupby

import torch
from torch import Tensor

from .._attention.tables import Blocking, BlockTables, count_blocks, sample_lengths
from .run import BackwardRun, copy_engine_can_read

_library = torch.library.Library("mindiesd_internal", "IMPL")


def _unpacked(x: Tensor, first: int, samples: int, length: int) -> Tensor:
    return x[first : first + samples * length].unflatten(0, (samples, length)).transpose(1, 2)


def _is_quick_to_read(x: Tensor) -> bool:
    return copy_engine_can_read(x if x.dim() == 4 else x[None])


def attend_backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    blocks: Tensor | None,
    counts: Tensor | None,
    block_shape: list[int],
    q_lens: list[int] | None,
    kv_lens: list[int] | None,
    scale: float,
    asked_for_lse: bool,
    has_means: bool = False,
) -> tuple[Tensor, ...]:
    from .kernels.backward import differentiate_run

    indices, counts = BlockTables(blocks, counts).lists(Blocking(query, key, block_shape, q_lens, kv_lens))
    lengths = list(zip(sample_lengths(query, q_lens), sample_lengths(key, kv_lens), strict=True))
    packed, has_work = query.dim() == 3, query.numel() > 0 and indices.numel() > 0
    all_written = has_work and all(all(pair) if packed else pair == (query.shape[2], key.shape[2]) for pair in lengths)
    grads = tuple(x.new_empty(x.shape) if all_written else x.new_zeros(x.shape) for x in (query, key, value))
    if not has_work:
        return grads
    # These are read many times, so a copy of an expanded or transposed one repays itself.
    query, grad_out, key, value = (x if _is_quick_to_read(x) else x.contiguous() for x in (query, grad_out, key, value))

    sample = first_query = first_key = row = 0
    for (q_len, kv_len), run in groupby(lengths):
        samples, q_blocks = len(list(run)), count_blocks(q_len, block_shape[0])
        if q_len and kv_len:
            views = [
                _unpacked(x, first, samples, length) if packed else x[sample : sample + samples, :, :length]
                for tensors, first, length in (
                    ((query, out, lse, grad_out, grad_lse, grads[0]), first_query, q_len),
                    ((key, value, *grads[1:]), first_key, kv_len),
                )
                for x in tensors
            ]
            views += (_unpacked(table, row, samples, q_blocks) for table in (indices, counts))
            differentiate_run(BackwardRun._make((*views, *block_shape, scale, has_means)))
        sample, row = sample + samples, row + samples * q_blocks
        first_query, first_key = first_query + samples * q_len, first_key + samples * kv_len
    return grads


_library.impl("attend_backward", attend_backward, "CUDA")

"""Block-sparse attention in plain PyTorch, one query block at a time."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .record import Arguments


def _attend(
    arguments: Arguments,
    dtype: torch.dtype,
    lengths: tuple[list[int] | None, list[int] | None],
    block_shape: list[int],
    scale: float,
    selected: Callable[[int, int, int, int], list[int]],
) -> tuple[Tensor, Tensor]:
    """`selected(sample, head, block, table_row)` lists key blocks.

    Below float64 this rounds as a careful implementation does: scores in float32, and weights in `dtype`.
    """
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = (arguments[name].to(wide) for name in ("query", "key", "value"))
    out = torch.zeros(query.shape, dtype=dtype)
    lse = torch.full(query.shape[:-1], -torch.inf, dtype=wide)

    def samples(tensor: Tensor, sizes: list[int] | None) -> list[Tensor]:
        if query.dim() == 3:
            bounds = pairwise(accumulate(sizes or [len(tensor)], initial=0))
            return [tensor[start:stop].transpose(0, 1) for start, stop in bounds]
        return [tensor[i, :, : sizes[i] if sizes else None] for i in range(len(tensor))]

    (q_lens, kv_lens), (block_q, block_kv), row = lengths, block_shape, 0
    parts = [samples(x, q_lens) for x in (query, out, lse)] + [samples(x, kv_lens) for x in (key, value)]
    for sample, (q, sample_out, sample_lse, k, v) in enumerate(zip(*parts, strict=True)):
        for block, start in enumerate(range(0, q.shape[1], block_q)):
            rows = slice(start, start + block_q)
            for head in range(len(q)):
                blocks = selected(sample, head, block, row)
                keys = [t for j in blocks for t in range(j * block_kv, min((j + 1) * block_kv, k.shape[1]))]
                if keys:
                    kv_head = head // (len(q) // len(k))
                    scores = q[head, rows] @ k[kv_head, keys].T * scale
                    sample_out[head, rows] = scores.softmax(-1).to(dtype).to(wide) @ v[kv_head, keys]
                    sample_lse[head, rows] = scores.logsumexp(-1)
            row += 1
    return out, lse


def rainfusion(arguments: Arguments, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    indices, counts = arguments["select_idx"].tolist(), arguments["select_num_idx"].tolist()
    return _attend(
        arguments,
        dtype,
        (arguments.get("actual_seq_qlen"), arguments.get("actual_seq_kvlen")),
        arguments["blockshape"],
        arguments.get("scale", 1.0),
        lambda sample, head, block, row: indices[row][head][: counts[row][head]],
    )


def block_sparse(arguments: Arguments, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    mask, block_shape = arguments.get("block_sparse_mask"), arguments.get("block_shape", [128, 128])
    keys = arguments["key"].shape[0 if arguments["key"].dim() == 3 else 2]
    every_block = list(range(-(-keys // block_shape[1])))
    out, lse = _attend(
        arguments,
        dtype,
        (arguments.get("actual_seq_lengths"), arguments.get("actual_seq_lengths_kv")),
        block_shape,
        arguments.get("scale_value", 1.0),
        lambda sample, head, block, row: (
            every_block if mask is None else mask[sample, head, block].nonzero().flatten().tolist()
        ),
    )
    return out, lse.unsqueeze(-1)

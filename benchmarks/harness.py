"""Timing, inputs and peers that the attention benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

BLOCK = 128


def median_seconds(
    candidates: Mapping[str, Callable[[], object]], device: str, rounds: int, burst_seconds: float = 0.0
) -> dict[str, float]:
    """Times the candidates in turn, so that a noisy neighbour or a hot chip slows them all alike."""

    def timed(run: Callable[[], object], calls: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, run in candidates.items():
        run()
        calls[name] = max(1, round(burst_seconds / timed(run, 1))) if burst_seconds else 1
    times = [{name: timed(run, calls[name]) for name, run in candidates.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in times) for name in candidates}


def random_mask(tokens: int, heads: int, share: float, device: str, sink: int = 0) -> Tensor:
    """`[heads, blocks, blocks]`: `share` of each row at random, plus `sink` dense leading rows and columns."""
    blocks = -(-tokens // BLOCK)
    chosen = torch.rand(heads, blocks, blocks, device=device).topk(max(1, round(blocks * share))).indices
    mask = torch.zeros(heads, blocks, blocks, dtype=torch.bool, device=device).scatter_(-1, chosen, True)
    mask[:, :sink] = mask[:, :, :sink] = True
    return mask


def kept_flops(mask: Tensor, tokens: int, head_size: int) -> float:
    sizes = (tokens - BLOCK * torch.arange(mask.shape[-1], device=mask.device)).clamp(max=BLOCK).double()
    return 4 * head_size * (mask * sizes[:, None] * sizes).sum().item()


def _tables(mask: Tensor) -> tuple[Tensor, Tensor]:
    return mask.byte().argsort(dim=-1, descending=True, stable=True), mask.sum(-1)


def ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Callable[[], Tensor]:
    import mindiesd

    indices, counts = (table.transpose(0, 1).contiguous() for table in _tables(mask))
    return lambda: mindiesd.rain_fusion_attention(
        q, k, v, input_layout="BNSD", select_idx=indices, select_num_idx=counts
    )


def flex(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **kernel_options: Any) -> Callable[[], Any]:
    """Compiled FlexAttention with every block declared full, which skips its mask function."""
    indices, counts = (table[None].int() for table in _tables(mask))
    block_mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts),
        torch.zeros_like(indices),
        counts,
        indices,
        BLOCK,
        seq_lengths=(q.shape[2], k.shape[2]),
    )
    torch._dynamo.config.recompile_limit = 64
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=block_mask, kernel_options=kernel_options or None)

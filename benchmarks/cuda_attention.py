"""Block-sparse attention on a GPU beside dense cuDNN SDPA and compiled FlexAttention, at Wan's sizes in bfloat16."""

import argparse
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import mindiesd
from mindiesd.ops._cuda_attention import SWITCH, hopper_unavailable
from mindiesd.rainfusion.attention import blocks_to_keep
from mindiesd.rainfusion.geometry import Clip, Geometry

SHAPES = {"480p": ((21, 30, 52), 12), "720p": ((21, 45, 80), 40)}  # latent grid, heads
HEAD_SIZE, SPARSITIES = 128, (0.0, 0.5, 0.8, 0.9)
# The fastest of these is reported.
FLEX_OPTIONS: tuple[dict[str, int], ...] = (
    {},
    {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8, "num_stages": 3},
    {"BLOCK_M": 128, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3, "USE_TMA": True},
)
Run = Callable[[], object]


def on_kernel(kernel: str, run: Run) -> object:
    os.environ[SWITCH] = kernel
    return run()


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def around_the_kernel(q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int, int], sparsity: float) -> Tensor:
    """All the other steps of sparse_attention. Returns the table of indices."""
    geometry = Geometry(q.shape[2], harness.BLOCK, True, (Clip(0, *grid),))
    steps, numbers = torch.ops.mindiesd_internal, geometry.encode()
    means = [steps.permute_and_pool(x, 2, numbers)[1] for x in (q, k)]
    steps.permute_tokens(steps.permute_tokens(v, 2, numbers, False), 2, numbers, True)
    return steps.select_blocks(*means, numbers, numbers, 1.0, blocks_to_keep(geometry.blocks, sparsity))[0]


def mask_of(indices: Tensor) -> Tensor:
    mask = indices.new_zeros((*indices.shape[:2], indices.shape[2] + 1), dtype=torch.bool)
    return mask.scatter_(-1, indices + 1, True)[..., 1:].transpose(0, 1).contiguous()


def extra_memory(run: Run, operand: Tensor) -> float:
    """Beyond the output, in copies of one operand."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / operand.nbytes - 1


def measure(shape: str, sparsity: float, rounds: int) -> dict[str, float]:
    grid, heads = SHAPES[shape]
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, heads, math.prod(grid), HEAD_SIZE, device="cuda", dtype=torch.bfloat16)
    steps = partial(around_the_kernel, q, k, v, grid, sparsity)
    mask = mask_of(steps())  # the operator alone gets what sparse_attention selects
    operator = harness.ours(q, k, v, mask)
    whole = partial(mindiesd.sparse_attention, q, k, v, sparse_type="rf_v2", sparsity=sparsity, latent_shape_q=grid)
    flexes = {f"flex {index}": harness.flex(q, k, v, mask, **options) for index, options in enumerate(FLEX_OPTIONS)}
    for name, flex in list(flexes.items())[1:]:
        try:
            flex()
        except RuntimeError as error:
            print(f"  {name} does not run here: {str(error).splitlines()[0][:100]}")
            del flexes[name]
    runs: dict[str, Run] = {"dense cuDNN": partial(cudnn, q, k, v), "steps": steps, **flexes}
    for kernel in ("Triton",) if hopper_unavailable(q.device) else ("Triton", "Hopper"):
        runs[kernel] = partial(on_kernel, kernel.lower(), operator)
        runs[f"{kernel}, whole call"] = partial(on_kernel, kernel.lower(), whole)
        torch.testing.assert_close(runs[kernel](), flexes["flex 0"](), atol=2e-3, rtol=0.02)

    seconds = harness.median_seconds(runs, "cuda", rounds, burst_seconds=0.1)
    around, fastest = seconds.pop("steps"), min(time for name, time in seconds.items() if "whole" in name)
    seconds["FlexAttention"] = min(seconds.pop(name) for name in flexes)
    kept, dense = (harness.kept_flops(blocks, q.shape[2], HEAD_SIZE) for blocks in (mask, torch.ones_like(mask)))
    print(
        f"{shape}, sparsity {sparsity}: {kept / dense:.1%} kept, {extra_memory(whole, q):.2f} operands of extra memory"
    )
    print(f"  around the kernel    {around * 1e3:8.2f} ms, {around / fastest:.1%} of the fastest whole call")
    for name, time in seconds.items():
        rate = (dense if name == "dense cuDNN" else kept) / time
        print(
            f"  {name:20} {time * 1e3:8.2f} ms {rate / 1e12:5.0f} TFLOP/s {rate * seconds['dense cuDNN'] / dense:6.3f}"
        )
    return seconds


def save_plot(results: dict[str, dict[float, dict[str, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    colours = {"dense cuDNN": "grey", "FlexAttention": "C1", "Triton": "C2", "Hopper": "C0"}
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (shape, rows) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        for name in next(iter(rows.values())):
            times = [row[name] * 1e3 for row in rows.values()]
            axes.plot(list(rows), times, "--" if "," in name else "o-", color=colours[name.split(",")[0]], label=name)
        axes.set(title=f"Wan {shape}, {torch.cuda.get_device_name()}", xlabel="sparsity", ylabel="ms", ylim=0)
        axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparsity", type=float, nargs="+", default=SPARSITIES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; the last column is the rate over dense cuDNN's")
    results = {shape: {s: measure(shape, s, options.rounds) for s in options.sparsity} for shape in SHAPES}
    if options.plot:
        save_plot(results, options.plot)


if __name__ == "__main__":
    main()

"""Block-sparse attention on the CPU beside a large matmul, dense SDPA and compiled FlexAttention."""

import argparse
import ctypes
from collections.abc import Callable
from pathlib import Path

import mindiesd._native.loader

# isort: split
import harness
import torch

HEADS, HEAD_SIZE, MATMUL = 4, 128, 2048


def peak_growth_mib(run: Callable[[], object]) -> float:
    def kib(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = kib("VmRSS:")
    run()
    return (kib("VmHWM:") - before) / 1024


def measure(tokens: int, dtype: torch.dtype, rounds: int, with_peers: bool) -> None:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, HEADS, tokens, HEAD_SIZE, dtype=dtype)
    a, b = torch.randn(2, MATMUL, MATMUL, dtype=dtype)
    product = torch.empty_like(a)
    mask = harness.random_mask(tokens, HEADS, 0.25, "cpu")
    kept = harness.kept_flops(mask, tokens, HEAD_SIZE)
    attention = harness.ours(q, k, v, mask)
    work: dict[str, tuple[Callable[[], object], float]] = {
        "mindiesd": (attention, kept),
        "matmul": (lambda: torch.mm(a, b, out=product), 2 * MATMUL**3),
    }
    memory = peak_growth_mib(attention)
    if with_peers:
        flex = harness.flex(q, k, v, mask)
        torch.testing.assert_close(attention(), flex(), atol=0.01, rtol=0.01)
        work["FlexAttention"] = (flex, kept)
        work["dense SDPA"] = (
            lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v),
            4 * HEADS * tokens**2 * HEAD_SIZE,
        )
    seconds = harness.median_seconds({name: run for name, (run, _) in work.items()}, "cpu", rounds)
    rates = {name: flops / seconds[name] / 1e12 for name, (_, flops) in work.items()}
    print(f"{tokens} tokens, {dtype}: peak memory {memory:.0f} MiB, of which the output is {q.nbytes / 2**20:.0f}")
    for name, rate in rates.items():
        print(f"  {name:14} {seconds[name] * 1e3:9.1f} ms {rate:7.3f} TFLOP/s  ours is {rates['mindiesd'] / rate:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8190)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--matmul-only", action="store_true", help="leave out the slow peers")
    options = parser.parse_args()
    print(f"{mindiesd._native.loader.native.facts.instruction_set()}, {torch.get_num_threads()} threads")
    for dtype in (torch.bfloat16, torch.float32):
        measure(options.tokens, dtype, options.rounds, not options.matmul_only)


if __name__ == "__main__":
    main()

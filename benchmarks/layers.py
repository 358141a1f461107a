"""The fused layers beside eager PyTorch, torch.compile and a plain copy of the same bytes."""

import argparse
import ctypes
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mindiesd
from mindiesd import ops

# isort: split
import harness
import torch
import torch.nn.functional as F
from torch import Tensor

# Tokens, heads of 128, and text tokens. The CPU takes a quarter of Wan 1.3B's 480p sequence.
SIZES = {
    "cpu": {"Wan": (8190, 12, 0), "FLUX": (4096, 24, 512)},
    "cuda": {"Wan": (75600, 40, 0), "FLUX": (4096, 24, 512)},
}


class Layer(NamedTuple):
    name: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: tuple[Tensor, ...]
    traffic: float  # bytes that must move, in activations


def plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-odd, even], -1).flatten(-2).float() * sin).to(x.dtype)


def plain_adaln(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (F.layer_norm(x.float(), x.shape[-1:], eps=1e-6) * (1 + scale) + shift).to(x.dtype)


def plain_joint(q: Tensor, k: Tensor, v: Tensor, text: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    joined = [torch.cat([F.rms_norm(part, (128,), w, 1e-6) for part in (text, x)], 1) for x in (q, k)]
    rotated = [plain_rope(x, cos[:, None], sin[:, None]) for x in joined]
    return [x.transpose(1, 2).contiguous() for x in (*rotated, torch.cat([text, v], 1))]


def our_joint(q: Tensor, k: Tensor, v: Tensor, text: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    weights = (w, None, w, None, w, None, w, None)
    return list(ops.norm_rope_concat(q, k, v, text, text, text, *weights, sin, cos, 4, 4, 1, 1, 1e-6)[:3])


def layers(tokens: int, heads: int, text_tokens: int, dtype: torch.dtype, device: str) -> Iterator[Layer]:
    """Tables, modulation and gates are float32, as the models send them."""
    width = heads * 128
    x, y, z = torch.randn(3, 1, tokens, width, dtype=dtype, device=device)
    weight, bias = torch.randn(2, width, dtype=dtype, device=device)
    scale, shift = torch.randn(2, 1, 1, width, device=device)
    cos, sin = torch.rand(2, tokens + text_tokens, 128, device=device)
    q, k, v = (t.unflatten(-1, (heads, 128)) for t in (x, y, z))
    tables = (cos[None, :tokens, None], sin[None, :tokens, None])
    yield Layer("rope", partial(ops.rope, mode=1), plain_rope, (q, *tables), 2)
    yield Layer("adaln", partial(ops.adaln, epsilon=1e-6), plain_adaln, (x, scale, shift), 2)
    yield Layer("rms_norm", ops.rms_norm, lambda x, w: F.rms_norm(x, (width,), w, 1e-6), (x, weight), 2)
    yield Layer(
        "layernorm",
        lambda x, w, b: ops.layernorm(x, (width,), w, b)[0],
        lambda x, w, b: F.layer_norm(x, (width,), w, b),
        (x, weight, bias),
        2,
    )
    yield Layer("mul_add", ops.mul_add, lambda a, b, c: torch.addcmul(a, b, c).to(a.dtype), (x, y, scale), 3)
    joint = (q, k, v, q[:, :text_tokens].clone(), weight[:128], cos, sin)
    yield Layer("norm_rope_concat", our_joint, plain_joint, joint, 6 * (1 + text_tokens / tokens))


def measure(layer: Layer, device: str, rounds: int) -> None:
    torch.compiler.reset()
    x, sources = layer.arguments[0], layer.arguments[: int(layer.traffic // 2)]
    targets = [torch.empty_like(source) for source in sources]
    runs: dict[str, Callable[[], object]] = {
        "ours": partial(layer.ours, *layer.arguments),
        "eager": partial(layer.plain, *layer.arguments),
        "compiled": partial(torch.compile(layer.plain, dynamic=False), *layer.arguments),
        "copy": lambda: [target.copy_(source) for source, target in zip(sources, targets, strict=True)],
    }
    torch.testing.assert_close(runs["ours"](), runs["compiled"](), atol=0.07, rtol=0.03)
    seconds = harness.median_seconds(runs, device, rounds, burst_seconds=0.03)
    rate = layer.traffic * x.nbytes / seconds["ours"]
    speed_ups = "".join(f"{seconds[peer] / seconds['ours']:9.2f}x" for peer in ("eager", "compiled"))
    share = rate * seconds["copy"] / (2 * len(sources) * x.nbytes)
    print(f"  {layer.name:17}{seconds['ours'] * 1e3:8.3f}{rate / 1e9:8.1f}{speed_ups}{share:9.2f}", flush=True)


def tiny_calls() -> None:
    x, table, row = torch.ones(1, 2, 2, 16), torch.ones(2, 16), torch.ones(1, 16)
    tokens, gate, norm = x[0, :1], row[None], torch.nn.LayerNorm(16)
    calls: dict[str, Callable[[], object]] = {
        "torch.add": lambda: torch.add(x, x),
        "rms_norm": lambda: ops.rms_norm(x),
        "mul_add": lambda: ops.mul_add(tokens, tokens, gate),
        "rotary_position_embedding": lambda: mindiesd.rotary_position_embedding(x, table, table),
        "layernorm_scale_shift": lambda: mindiesd.layernorm_scale_shift(norm, tokens, row, row),
        "fast_layernorm": lambda: mindiesd.fast_layernorm(norm, tokens),
        "norm_rope_concat": lambda: ops.norm_rope_concat(
            x, x, x, rope_sin=table, rope_cos=table, norm_type=3, rope_type=1
        ),
    }
    seconds = {name: min(timeit.repeat(call, number=500, repeat=15)) / 500 for name, call in calls.items()}
    for name, time in seconds.items():
        print(f"  tiny {name:26}{time * 1e6:6.1f} us {time / seconds['torch.add']:5.1f}x")


def reuse_freed_memory() -> None:
    """Otherwise glibc gives some candidates fresh pages and others not, and the page faults decide the race."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    reuse_freed_memory()
    for model, size in SIZES[options.device].items():
        for dtype in (torch.bfloat16, torch.float32) if options.device == "cpu" else (torch.bfloat16,):
            print(f"{f'{model}, {dtype}':25}ms    GB/s  vs eager  compiled  of copy")
            for layer in layers(*size, dtype, options.device):
                measure(layer, options.device, options.rounds)
    if options.device == "cpu":
        tiny_calls()


if __name__ == "__main__":
    main()

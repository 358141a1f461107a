"""References for 8-bit attention and `ada_bsa`, tile by tile and row by row, and their operators' records."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from .record import Draw
from .step import Step

# Every finite E4M3 number that is not negative, in the order of their codes.
_E4M3 = torch.tensor([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]).double()


def nearest_e4m3(x: Tensor) -> Tensor:
    """A tie goes to the even code."""
    above = torch.bucketize(x.abs().contiguous(), _E4M3).clamp(1, 126)
    lead = (x.abs() - _E4M3[above - 1]) - (_E4M3[above] - x.abs())
    return _E4M3[above - ((lead < 0) | (lead == 0) & (above % 2 == 1)).long()].copysign(x)


def quantise(x: Tensor, tokens: int, channels: int = 128, most: int = 448) -> tuple[Tensor, Tensor, Tensor]:
    """The codes as numbers, the scales, and their products. The division is in float32, which decides near ties."""
    codes, values = torch.empty(2, *x.shape, dtype=torch.float64)
    scales = torch.empty(*x.shape[:2], -(-x.shape[2] // tokens), -(-x.shape[3] // channels), dtype=torch.float64)
    for i, j in itertools.product(*map(range, scales.shape[2:])):
        tile = ..., slice(i * tokens, (i + 1) * tokens), slice(j * channels, (j + 1) * channels)
        scale = x[tile].float().abs().amax((2, 3), keepdim=True) / most
        quotient = (x[tile].float() / scale).nan_to_num(0).double()
        codes[tile] = nearest_e4m3(quotient) if most == 448 else quotient.round()
        scales[:, :, i, j], values[tile] = scale[:, :, 0, 0], codes[tile] * scale
    return codes, scales, values


def _attend_8bit(query: Tensor, key: Tensor, value: Tensor, scale: float, **_: Any) -> Tensor:
    q, k, v = (quantise(x, size)[2] for x, size in ((query, 128), (key - key.mean(2, True), 256), (value, 256)))
    return (q @ k.mT * scale).softmax(3) @ v


def _sample_8bit(draw: Draw) -> dict[str, Any]:
    """Keys in opposite pairs around 4, in eighths, so that centring them is exact in every dtype."""
    half = (8 * draw(2, 2, 150, 16)).round() / 8
    operands = {"query": draw(2, 2, 140, 16), "key": 4 + torch.cat([half, -half], 2), "value": draw(2, 2, 300, 16)}
    absent = dict.fromkeys(("blocks", "counts", "key_means", "value_means", "bias", "slope"))
    return operands | absent | {"block": 128, "scale": 0.2, "precision": "fp8", "rotate": False}


def block_weights(query: Tensor, key: Tensor, block: int, scale: float) -> Tensor:
    """From the whole matrix of scores."""
    scores = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT
    scores = torch.nn.functional.pad(scores[..., : key.shape[2] // 8 * 8], (0, 0, 0, -query.shape[2] % 8))
    of_runs = (torch.stack([scores[:, :, 7 - t :: 8, t::8] for t in range(8)]).mean(0) * scale).softmax(3)
    weights = torch.zeros(*query.shape[:2], -(-query.shape[2] // block), -(-key.shape[2] // block), dtype=query.dtype)
    for i, j in itertools.product(*map(range, weights.shape[2:])):
        rows, columns = (slice(n * block // 8, (n + 1) * block // 8) for n in (i, j))
        weights[:, :, i, j] = of_runs[:, :, rows, columns].sum((2, 3))
    return weights


def _heaviest_of_row(row: list[float], threshold: float, sparsity: float, keep_sink: bool) -> list[bool]:
    last = len(row) - 1
    row = [0 if j == last or (j == 0 and keep_sink) else weight for j, weight in enumerate(row)]
    ranked, reached, least = sorted(row, reverse=True), len(row), 0.0
    if threshold < 1:
        reached = next(n for n, total in enumerate(itertools.accumulate(ranked)) if total >= threshold * sum(ranked))
        least = ranked[reached]
    if len(row) >= 10 and reached > len(row) * (1 - sparsity):
        least = ranked[max(1, math.floor(len(row) * (1 - sparsity))) - 1]
    return [weight > least - 1e-5 or j in (0, last) for j, weight in enumerate(row)]


def heaviest_blocks(query: Tensor, key: Tensor, block: int, scale: float, **rule: Any) -> Tensor:
    weights = block_weights(query, key, block, scale)
    return torch.tensor([_heaviest_of_row(row, **rule) for row in weights.flatten(0, 2).tolist()]).view(weights.shape)


ROUNDING = (
    Step("attend_8bit", _sample_8bit, _attend_8bit, is_differentiable=True, coarsest=torch.bfloat16),
    Step(
        "quantize_blocks",
        lambda d: {"x": d(2, 150, 2, 136).transpose(1, 2), "block": 128},
        lambda x, block: (quantise(x, block)[0].to(torch.int16), quantise(x, block)[1]),
        read=lambda found, _: (found[0].cpu().to(torch.int16), found[1]),
        needs_fp8=True,
    ),
    Step(
        "dequantize_blocks",
        lambda d: {"codes": d(2, 2, 5, 130).to(torch.float8_e4m3fn), "scale": d(2, 2, 2, 2).float(), "block": 3},
        lambda codes, scale, block: codes * scale[:, :, torch.arange(5) // 3][..., torch.arange(130) // 128],
        coarsest=torch.bfloat16,
        needs_fp8=True,
    ),
    Step(
        "heaviest_blocks",
        lambda d: (
            {"query": d(2, 4, 45, 8), "key": d(2, 2, 195, 8), "block": 16, "scale": 2.0}
            | {"threshold": 0.8, "sparsity": 0.5, "keep_sink": True}
        ),
        heaviest_blocks,
    ),
)

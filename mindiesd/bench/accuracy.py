"""Error against time for every sparse method, on the activations of encoders. None of them is generated video."""

import functools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from .. import sparse_attention
from . import images, video
from .images import PHOTOGRAPHS, photograph, real_layers
from .packages import need
from .race import DENSE, Case, Race, Setting
from .timing import OURS

METHODS: dict[str, dict[str, Any]] = {
    "clustered": {"sparse_type": "clustered"},
    "plain": {"sparse_type": "rf_v2"},
    "compensated": {"sparse_type": "rf_v2", "compensate": True},
    "ada_bsa": {"sparse_type": "ada_bsa"},
}
SPARSITIES = (0.5, 0.7, 0.8, 0.9, 0.95)
HEADLINE = "clustered 0.9"
_IN_EVERY_LAYER = ("clustered 0.9", "clustered 0.8", "plain 0.8", "plain 0.5")


def relative_error(result: Tensor, dense: Tensor) -> float:
    return ((result.float() - dense.float()).norm() / dense.float().norm()).item()


def of_an_image(tokens: int) -> dict[str, Any]:
    """The class token counts as text, and an image is all first frame."""
    side = math.isqrt(tokens - 1)
    return {"txt_len": 1, "latent_shape_q": (1, side, side), "protect_first_frame": False}


def candidates(sequence: dict[str, Any]) -> dict[str, video.Attention]:
    """`ada_bsa` knows neither text nor a grid."""
    return {
        f"{name} {sparsity}": partial(
            sparse_attention, sparsity=sparsity, **method, **({} if name == "ada_bsa" else sequence)
        )
        for name, method in METHODS.items()
        for sparsity in SPARSITIES
    }


def _precisions() -> dict[str, video.Attention]:
    """Dense, and clustered at 0.9."""
    return {
        f"{precision} {sparsity}": partial(sparse_attention, precision=precision, sparsity=sparsity, sparse_type=method)
        for precision in ("bf16", "fp8", "mix")
        for sparsity, method in ((0.0, None), (0.9, "clustered"))
    }


def _curve(
    activations: Sequence[Sequence[Tensor]],
    methods: dict[str, video.Attention],
    setting: Setting,
    headline: str = HEADLINE,
) -> Race:
    """Each layer gets the dense model's inputs."""
    layers = [[x.to(setting.dtype).to(setting.device) for x in layer] for layer in activations]

    def on_every_layer(attention: video.Attention) -> list[Tensor]:
        return [attention(*layer) for layer in layers]

    curve = {name: partial(on_every_layer, attention) for name, attention in methods.items()}
    dense = partial(on_every_layer, scaled_dot_product_attention)
    exact = dense()
    errors = {name: statistics.mean(map(relative_error, run(), exact)) for name, run in curve.items()}
    return Race(curve[headline], {}, {DENSE: dense}, dict(curve), errors=errors | {OURS: errors[headline], DENSE: 0.0})


def _image_curve(name: str, setting: Setting) -> Race:
    layers = real_layers(photograph(name, 24 if setting.quick else images.GRID))
    return _curve(layers, candidates(of_an_image(layers[0][0].shape[2])), setting)


def _grid(setting: Setting) -> video.Grid:
    return (4, 12, 12) if setting.quick else video.GRID


def _video_curve(clip: str | Path, setting: Setting) -> Race:
    layers = video.activations(clip, _grid(setting), setting.device).layers
    return _curve(layers, candidates({"latent_shape_q": _grid(setting)}), setting)


def _precision_curve(clip: str | Path, setting: Setting) -> Race:
    return _curve(video.activations(clip, _grid(setting), setting.device).layers, _precisions(), setting, "fp8 0.9")


def _sol_attn(kitchen: Any, sparsity: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """ComfyUI's sparse attention, which takes heads of 128 channels. Only its GPU kernels can regroup the keys."""
    size, heads = q.shape[3], 1 if q.is_cpu else q.shape[1]  # on the CPU it stores every score
    parts = zip(*(pad(x.transpose(1, 2), (0, 128 - size)).split(heads, 2) for x in (q, k, v)), strict=True)
    options = {"scale": size**-0.5, "topk_ratio": 1 - sparsity, "key_order_from": 0 if q.is_cuda else None}
    return torch.cat([kitchen.sol_attn(*part, **options) for part in parts], 2)[..., :size].transpose(1, 2)


def _beside_sol_attn(clip: str | Path, setting: Setting) -> Race:
    methods = {HEADLINE: candidates({})[HEADLINE]}
    methods["Sol-Attn 0.9"] = partial(_sol_attn, need("comfy_kitchen", "comfy-kitchen"), 0.9)
    return _curve(video.activations(clip, _grid(setting), setting.device).layers, methods, setting)


def _whole_model(clip: str | Path, setting: Setting) -> Race:
    """Every layer is sparse, and the error is that of the encoder's output. A pass takes minutes, so each runs once."""
    grid = _grid(setting)
    exact, frames = video.activations(clip, grid, setting.device).output, video.read_clip(clip, grid)
    encoder, methods = video.load_encoder(grid).to(setting.device), candidates({"latent_shape_q": grid})

    @functools.cache
    def encode(name: str) -> tuple[float, float]:
        start = time.perf_counter()
        out = video.encode(encoder, frames, lambda *qkv: methods[name](*(x.to(setting.dtype) for x in qkv)).float())
        return relative_error(out.cpu(), exact), time.perf_counter() - start

    runs = {name: partial(encode, name) for name in _IN_EVERY_LAYER}
    errors = {name: run()[0] for name, run in runs.items()} | {OURS: encode(HEADLINE)[0]}
    return Race(runs[HEADLINE], variants=dict(runs), errors=errors, clock=lambda run: run()[1])


def cases(setting: Setting) -> Iterator[Case]:
    clips: dict[str, str | Path] = {str(path): path for path in setting.clips}
    for name, clip in (clips or {name: name for name in video.CLIPS}).items():
        by_default = bool(clips) or not setting.quick
        yield Case(name, partial(_video_curve, clip, setting), by_default)
        yield Case(f"{name}-output", partial(_whole_model, clip, setting), by_default)
        yield Case(f"{name}-precision", partial(_precision_curve, clip, setting), by_default)
        yield Case(f"{name}-sol-attn", partial(_beside_sol_attn, clip, setting), False)
    for name in PHOTOGRAPHS[:1] if setting.quick else PHOTOGRAPHS:
        yield Case(name, partial(_image_curve, name, setting), not clips)

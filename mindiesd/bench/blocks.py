"""One of diffusers' transformer blocks at full width: MindieSDBackend beside eager and plain torch.compile."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .packages import need
from .race import Case, DeviceDraw, Race, Run, Setting

Block = tuple[torch.nn.Module, tuple[Any, ...]]
_PRODUCTS = ("aten::addmm", "aten::mm", "aten::_scaled_dot_product_flash_attention_for_cpu")


def wan(setting: Setting) -> Block:
    """Wan 2.1 1.3B. Accelerators get its 480p sequence."""
    heads, tokens = (1, 32) if setting.quick else (12, 2048 if setting.device.type == "cpu" else 32760)
    module, width, draw = (
        need("diffusers.models.transformers.transformer_wan", "diffusers"),
        heads * 128,
        DeviceDraw(setting),
    )
    block = module.WanTransformerBlock(width, width * 35 // 6, heads, cross_attn_norm=True)
    angles = draw(1, tokens, 1, 64, dtype=torch.float32).repeat_interleave(2, -1)
    return block, (draw(1, tokens, width), draw(1, 512, width), draw(1, 6, width) / 4, (angles.cos(), angles.sin()))


def flux(setting: Setting) -> Block:
    """A double-stream block of FLUX.1. The CPU gets a 512x512 image, and accelerators 1024x1024."""
    heads, tokens = (1, 32) if setting.quick else (24, 1024 if setting.device.type == "cpu" else 4096)
    module, width, draw = (
        need("diffusers.models.transformers.transformer_flux", "diffusers"),
        heads * 128,
        DeviceDraw(setting),
    )
    block = module.FluxTransformerBlock(width, heads, 128)
    angles = draw(512 + tokens, 64, dtype=torch.float32).repeat_interleave(2, -1)
    return block, (draw(1, tokens, width), draw(1, 512, width), draw(1, width), (angles.cos(), angles.sin()))


def _seconds_between_products(run: Run) -> float:
    """On a CPU the matrix products, which are the same in every candidate, would hide the difference in their noise."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    with torch.profiler.profile() as profile, torch.profiler.record_function("block"):
        run()
    times = {event.key: event.cpu_time_total for event in profile.key_averages()}
    return (times["block"] - sum(times.get(name, 0) for name in _PRODUCTS)) / 1e6


def _race(make: Callable[[Setting], Block], setting: Setting, between_products: bool) -> Race:
    from ..compilation import MindieSDBackend

    block, arguments = make(setting)
    block.to(setting.dtype).to(setting.device).eval()

    def compiled(backend: Any) -> Run:
        return partial(torch.compile(block, backend=backend, dynamic=False, fullgraph=True), *arguments)

    race = Race(compiled(MindieSDBackend()), {"eager": partial(block, *arguments)})
    if setting.can_compile:
        race.peers["torch.compile"] = compiled("inductor")
        race.variants["force=True"] = compiled(MindieSDBackend(force=True))
    race.clock = _seconds_between_products if between_products else None
    return race


def cases(make: Callable[[Setting], Block], setting: Setting) -> Iterator[Case]:
    yield Case("whole", partial(_race, make, setting, False))
    if setting.device.type == "cpu":
        yield Case("between-products", partial(_race, make, setting, True))

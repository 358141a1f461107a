"""Error against time, with and without compensation. It is measured on an image encoder, not on generated video."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .activations import GRID, PHOTOGRAPHS, photograph, rainfusion, real_layers, relative_error
from .race import DENSE, Case, Race, Setting
from .timing import OURS

SPARSITIES = (0.5, 0.7, 0.8, 0.9, 0.95)
HEADLINE = "compensated 0.9"


def _race(name: str, setting: Setting) -> Race:
    image = photograph(name, 24 if setting.quick else GRID)
    layers = [[x.to(setting.dtype).to(setting.device) for x in layer] for layer in real_layers(image)]

    def on_every_layer(attention: Callable[..., Tensor]) -> list[Tensor]:
        return [attention(*layer) for layer in layers]

    curve = {
        f"{kind} {sparsity}": partial(
            on_every_layer, partial(rainfusion, sparsity=sparsity, compensate=kind != "plain")
        )
        for kind in ("plain", "compensated")
        for sparsity in SPARSITIES
    }
    dense = partial(on_every_layer, scaled_dot_product_attention)
    exact = dense()
    errors = {name: statistics.mean(map(relative_error, run(), exact)) for name, run in curve.items()}
    return Race(curve[HEADLINE], {}, {DENSE: dense}, dict(curve), errors=errors | {OURS: errors[HEADLINE], DENSE: 0.0})


def cases(setting: Setting) -> Iterator[Case]:
    for name in PHOTOGRAPHS[:1] if setting.quick else PHOTOGRAPHS:
        yield Case(name, partial(_race, name, setting))

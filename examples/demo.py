"""RainFusion beside dense attention, on DINOv2-small's own queries, keys and values for a real photograph."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mindiesd.bench.activations import (
    GRID,
    HEAD_SIZE,
    HEADS,
    MODEL,
    Layer,
    photograph,
    rainfusion,
    real_layers,
    relative_error,
)
from mindiesd.bench.race import Unavailable
from mindiesd.ops.geometry import Clip, Geometry
from mindiesd.sparse import Request, select_blocks

# isort: split
import torch
from torch import Tensor

BLOCK, SPARSITIES = 128, (0.5, 0.7, 0.8, 0.9)


def synthetic_layers() -> list[Layer]:
    """Smooth random fields, so that neighbouring tokens resemble each other as an image's do."""
    torch.manual_seed(0)
    fields = torch.nn.functional.interpolate(torch.randn(2 * HEADS, HEAD_SIZE, 6, 6), size=GRID, mode="bicubic")
    tokens = torch.nn.functional.pad(fields.flatten(2), (1, 0)).mT.contiguous()
    features, values = tokens.view(2, 1, HEADS, -1, HEAD_SIZE)
    return [(features, features, values)]


def timed(attention: Callable[..., Tensor], layer: Layer) -> tuple[Tensor, float]:
    out, times = attention(*layer), []
    for _ in range(3):
        start = time.perf_counter()
        attention(*layer)
        times.append(time.perf_counter() - start)
    return out, min(times)


def print_comparison(layers: list[Layer]) -> None:
    dense = [timed(torch.nn.functional.scaled_dot_product_attention, layer) for layer in layers]
    dense_seconds = statistics.mean(seconds for _, seconds in dense)
    print(f"{'sparsity':>10} {'ms/layer':>9} {'speed-up':>9} {'relative error':>15}")
    print(f"{'dense SDPA':>10} {dense_seconds * 1e3:9.1f}")
    for sparsity in (0, *SPARSITIES):
        sparse = [timed(partial(rainfusion, sparsity=sparsity), layer) for layer in layers]
        seconds = statistics.mean(seconds for _, seconds in sparse)
        errors = [relative_error(a, b) for (a, _), (b, _) in zip(sparse, dense, strict=True)]
        print(f"{sparsity:10.1f} {seconds * 1e3:9.1f} {dense_seconds / seconds:8.2f}x {statistics.mean(errors):15.3f}")


def selected_blocks(layer: Layer, sparsity: float) -> Tensor:
    """The first head's selection, from the internal steps that sparse_attention runs."""
    geometry = Geometry(1 + GRID * GRID, BLOCK, (Clip(1, 1, GRID, GRID),))
    request = Request("rainfusion", geometry, geometry, sparsity, HEAD_SIZE**-0.5, protect_first_frame=False)
    return select_blocks(layer[0], layer[1], layer[2], request)[1].tables.blocks[0, 0]  # type: ignore[index]


def save_picture(layer: Layer, image: Tensor | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(16, 3.5), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(SPARSITIES))
    first.imshow(layer[0][0, 0, 1:, 0].view(GRID, GRID) if image is None else image[0].permute(1, 2, 0))
    first.set(title="input", xticks=[], yticks=[])
    for axes, sparsity in zip(others, SPARSITIES, strict=True):
        axes.imshow(selected_blocks(layer, sparsity), cmap="Blues")
        axes.set(title=f"blocks kept at sparsity {sparsity}", xlabel="key block", ylabel="query block")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"Saved the selected blocks to {path}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--synthetic", action="store_true", help="use random fields, which needs no network")
    parser.add_argument("--picture", type=Path, default=Path("build/selected_blocks.png"))
    options = parser.parse_args()
    try:
        image = None if options.synthetic else photograph("astronaut")
        layers = synthetic_layers() if image is None else real_layers(image)
    except Unavailable as error:
        sys.exit(f"{error}\nTo run on synthetic input instead: make demo ARGS=--synthetic")
    source = "Synthetic input" if image is None else f"Every second layer of {MODEL}"
    print(f"{source}: {1 + GRID * GRID} tokens, {HEADS} heads of {HEAD_SIZE}, float32 on the CPU")
    print_comparison(layers)
    save_picture(layers[len(layers) // 2], image, options.picture)


if __name__ == "__main__":
    main()

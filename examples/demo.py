"""Clustered attention and RainFusion beside dense attention, on DINOv2-small's own activations for a photograph."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from mindiesd._attention.geometry import Clip, Geometry
from mindiesd._files import replacing
from mindiesd.bench.accuracy import candidates, of_an_image, relative_error
from mindiesd.bench.images import GRID, HEAD_SIZE, MODEL, Layer, photograph, real_layers
from mindiesd.bench.race import Unavailable
from mindiesd.sparse import Clustered, Problem, RainFusion, select_blocks

# isort: split
import torch
from torch import Tensor

BLOCK, TOKENS, SPARSITIES = 128, 1 + GRID * GRID, (0.5, 0.8, 0.9)
NAMES = {"plain": "RainFusion", "clustered": "clustered"}


def synthetic_layers() -> list[Layer]:
    """Smooth random fields, so that neighbouring tokens resemble each other as an image's do."""
    torch.manual_seed(0)
    fields = torch.nn.functional.interpolate(torch.randn(4, HEAD_SIZE, 6, 6), size=GRID, mode="bicubic")
    tokens = torch.nn.functional.pad(fields.flatten(2), (1, 0)).mT.contiguous()
    features, values = tokens.view(2, 1, 2, -1, HEAD_SIZE)
    return [(features, features, values)]


def timed(attention: Callable[..., Tensor], layers: list[Layer]) -> tuple[list[Tensor], float]:
    """The results, and the seconds per layer in the fastest of three rounds."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        results = [attention(*layer) for layer in layers]
        times.append(time.perf_counter() - start)
    return results, min(times) / len(layers)


def print_comparison(layers: list[Layer]) -> None:
    dense, dense_seconds = timed(torch.nn.functional.scaled_dot_product_attention, layers)
    methods = candidates(of_an_image(TOKENS))
    print(f"{'method':10} {'sparsity':>9} {'ms/layer':>9} {'speed-up':>9} {'relative error':>15}")
    print(f"{'dense SDPA':10} {'':9} {dense_seconds * 1e3:9.1f}")
    for method, name in NAMES.items():
        for sparsity in SPARSITIES:
            results, seconds = timed(methods[f"{method} {sparsity}"], layers)
            error = statistics.mean(map(relative_error, results, dense))
            print(f"{name:10} {sparsity:9.1f} {seconds * 1e3:9.1f} {dense_seconds / seconds:8.2f}x {error:15.3f}")


def blocks_of(layer: Layer, method: str) -> tuple[Tensor, Tensor]:
    """For the first head: the block that each patch lands in, and the pairs of blocks that are kept."""
    geometry = Geometry(TOKENS, BLOCK, (Clip(1, 1, GRID, GRID),))
    problem = Problem(geometry, geometry, SPARSITIES[1], HEAD_SIZE**-0.5)
    chosen = Clustered() if method == "clustered" else RainFusion(protect_first_frame=False)
    order, selection = select_blocks(layer[0], layer[1], layer[2], chosen, problem)
    assert selection.tables.blocks is not None
    return order.keys.source.argsort().view(-1, TOKENS)[0, 1:].view(GRID, GRID) // BLOCK, selection.tables.blocks[0, 0]


def save_picture(layer: Layer, image: Tensor | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 8), layout="constrained")
    picture = layer[0][0, 0, 1:, 0].view(GRID, GRID) if image is None else image[0].permute(1, 2, 0)
    for (plain, grouped, kept), name in zip(figure.subplots(2, 3), NAMES.values(), strict=True):
        blocks, mask = blocks_of(layer, name.lower())
        for axes, title in ((plain, "input"), (grouped, f"{name}: one colour per block")):
            axes.imshow(picture, cmap="gray", extent=(0, 1, 0, 1))
            axes.set(title=title, xticks=[], yticks=[])
        grouped.imshow(blocks, cmap="turbo", alpha=0.7, extent=(0, 1, 0, 1))
        kept.imshow(mask, cmap="Blues")
        kept.set(title=f"{name}: blocks kept at sparsity {SPARSITIES[1]}", xlabel="key block", ylabel="query block")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        figure.savefig(partial, format=partial.suffix[1:] or "png", dpi=90)
    print(f"Saved a picture of the blocks to {path}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--synthetic", action="store_true", help="use random fields, which needs no network")
    parser.add_argument("--picture", type=Path, default=Path("build/selected_blocks.png"))
    options = parser.parse_args()
    sys.modules["torchao"] = None  # type: ignore[assignment]  # or transformers imports it, with many warnings
    try:
        image = None if options.synthetic else photograph("astronaut")
        layers = synthetic_layers() if image is None else real_layers(image)
    except Unavailable as error:
        sys.exit(f"{error}\nTo run on synthetic input instead: make demo ARGS=--synthetic")
    source = "Synthetic input" if image is None else f"Every second layer of {MODEL}"
    print(f"{source}: {TOKENS} tokens, {layers[0][0].shape[1]} heads of {HEAD_SIZE}, float32 on the CPU")
    print_comparison(layers)
    save_picture(layers[len(layers) // 2], image, options.picture)


if __name__ == "__main__":
    main()

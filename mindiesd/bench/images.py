"""Real queries, keys and values: DINOv2-small's own, for a photograph."""

import functools
from typing import Any

import torch
from torch import Tensor

from .packages import need, pretrained

MODEL = "facebook/dinov2-small"
PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket")  # from scikit-image
GRID, PATCH, HEADS, HEAD_SIZE = 64, 14, 6, 64
Layer = tuple[Tensor, ...]  # Q, K and V, each [1, heads, 1 + grid * grid, head size]


def photograph(name: str, grid: int = GRID) -> Tensor:
    image = torch.from_numpy(getattr(need("skimage.data", "scikit-image"), name)()).permute(2, 0, 1)[None] / 255
    return torch.nn.functional.interpolate(image, size=(grid * PATCH, grid * PATCH), mode="bicubic").clamp(0, 1)


@torch.no_grad()
def real_layers(image: Tensor) -> list[Layer]:
    """Every second layer."""
    model = pretrained(MODEL)
    projections: dict[str, list[Tensor]] = {"q": [], "k": [], "v": []}

    def record(kind: str, module: Any, inputs: Any, output: Tensor) -> None:
        projections[kind].append(output.unflatten(-1, (HEADS, HEAD_SIZE)).transpose(1, 2))

    for name, module in model.named_modules():
        if name.endswith((".query", ".key", ".value", ".q_proj", ".k_proj", ".v_proj")):
            module.register_forward_hook(functools.partial(record, name.rsplit(".", 1)[1][0]))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    model((image - mean) / deviation)
    return list(zip(*(projections[kind][::2] for kind in "qkv"), strict=True))

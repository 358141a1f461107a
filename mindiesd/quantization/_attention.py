"""`fa_quant`, which a model's attention calls in place of its float attention if it finds one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._attention.rotation import hadamard
from ..layers import quant_attention

_SEED = 1234  # MindIE-SD's


class QuantizedAttention(nn.Module):
    """Dense attention in FP8, after a rotation of the queries and the keys."""

    q_rot: Tensor | None
    k_rot: Tensor | None

    def __init__(self, q_rot: Tensor | None, k_rot: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("q_rot", q_rot)
        self.register_buffer("k_rot", k_rot)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The rotations follow the model to any device, and keep their dtype."""
        return super()._apply(lambda x: y if (y := fn(x)).dtype == x.dtype else x.to(y.device), recurse)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, layout: str = "BNSD", **options: Any) -> Tensor:
        return quant_attention(query, key, value, "fp8", layout=layout, q_rot=self.q_rot, k_rot=self.k_rot, **options)


def seeded_rotation(size: int) -> Tensor:
    signs = 2 * torch.randint(0, 2, (size, 1), generator=torch.Generator().manual_seed(_SEED), device="cpu") - 1
    return signs * hadamard(size)


def _first_size(module: nn.Module, *names: str) -> int | None:
    sizes = (getattr(module, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def head_size(module: nn.Module) -> int | None:
    """From the attributes that attention modules commonly have."""
    heads = _first_size(module, "num_heads", "heads", "num_attention_heads")
    projections = (getattr(module, name, None) for name in ("q_proj", "to_q", "q"))
    widths = (_first_size(x, "out_features") for x in projections if isinstance(x, nn.Module))
    width = _first_size(module, "hidden_size", "inner_dim", "dim") or next(widths, None)
    return _first_size(module, "head_dim") or (width // heads if width and heads and width % heads == 0 else None)

"""Keeps diffusers' fused projections equal to the layers that they were joined from, and as quantised as those."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn

from ._layer import OwnMethod, set_weight
from ._weight import QuantizedWeight

FUSED_PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _base_layer(attention: nn.Module, name: str) -> Any:
    layer = getattr(attention, name, None)
    return getattr(layer, "base_layer", layer)


def _have_one_format(weights: list[Any]) -> bool:
    if not all(isinstance(x, QuantizedWeight) and type(x) is type(weights[0]) for x in weights):
        return False
    smoothings = [x.smoothing for x in weights if x.smoothing is not None]
    return len(smoothings) in (0, len(weights)) and all(x.equal(smoothings[0]) for x in smoothings)


@torch.no_grad()
def rejoin(attention: nn.Module, spared: Container[nn.Module] = ()) -> None:
    """Layers that differ in their algorithm or their smoothing are joined in floating point."""
    for name, part_names in FUSED_PARTS.items():
        fused, *parts = (_base_layer(attention, each) for each in (name, *part_names))
        if fused in spared or not all(isinstance(layer, nn.Linear) for layer in (fused, *parts)):
            continue
        weights, first = [x.weight for x in parts], parts[0].weight
        bias = None if fused.bias is None else torch.cat([x.bias for x in parts])
        if _have_one_format(weights):
            codes, scale = torch.cat([x.codes for x in weights]), torch.cat([x.scale for x in weights])
            smoothing = None if first.smoothing is None else first.smoothing.clone()
            set_weight(fused, first.of(codes, scale, smoothing, first.dtype), bias)
        else:
            fused.weight = nn.Parameter(torch.cat(weights), requires_grad=False)
            fused.bias = None if bias is None else nn.Parameter(bias.to(fused.weight.dtype), requires_grad=False)


def _fuse_projections(attention: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers' own result is in floating point."""
    earlier = set(attention.modules())
    type(attention).fuse_projections(attention, *args, **kwargs)
    rejoin(attention, earlier)


def fusing_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(type(module), "fuse_projections")]


def keep_quantized_when_fused(model: nn.Module) -> None:
    for attention in fusing_modules(model):
        vars(attention)["fuse_projections"] = OwnMethod(_fuse_projections, attention)

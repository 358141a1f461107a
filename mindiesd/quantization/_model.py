"""A model's modules by name, and which of them can be quantised."""

import itertools
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

from .._torch import plain_name
from ._layer import FIELDS
from ._weight import QuantizedWeight

_KEEP_IN_FLOAT32 = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")

Change = Callable[[], object]  # one that has been checked, and can no longer be refused


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def device_of(module: nn.Module) -> torch.device:
    return next((x.device for x in itertools.chain(module.parameters(), module.buffers())), torch.device("cpu"))


class Modules:
    """A module may have several names: where it is shared, and with or without its wrappers."""

    def __init__(self, models: dict[str, nn.Module]) -> None:
        full = dict(x for name, model in models.items() for x in model.named_modules(None, name, False))
        bare = {plain_name(*(p for p in name.split(".") if p != "base_layer")): x for name, x in full.items()}  # peft's
        self.by_name = full | bare
        self.names: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in self.by_name.items():
            self.names[module].append(name)
        self._parents: dict[nn.Module, list[nn.Module]] = defaultdict(list)
        for parent in dict.fromkeys(full.values()):
            for child in parent.children():
                self._parents[child].append(parent)

    def label(self, module: nn.Module) -> str:
        return min(self.names[module], key=len) or "the model"

    def is_adapter(self, module: nn.Module) -> bool:
        """One of the small layers that peft adds, which keeps them in a dict."""
        holders = [x for x in self._parents[module] if isinstance(x, nn.ModuleDict)]
        return any(hasattr(owner, "adapter_layer_names") for x in holders for owner in self._parents[x])

    def is_merged(self, layer: nn.Module) -> bool:
        return any(getattr(parent, "merged_adapters", None) for parent in self._parents[layer])

    def kept_in_float32(self) -> set[nn.Module]:
        """The layers that a model of diffusers or transformers loads in float32, whatever dtype is asked for."""
        found = set()
        for model in self.names:
            lists = (getattr(model, attribute, None) or () for attribute in _KEEP_IN_FLOAT32)
            if parts := [part for x in lists for part in ([x] if isinstance(x, str) else x)]:
                found |= {x for name, x in model.named_modules() for part in parts if f".{part}." in f".{name}.weight."}
        return found


def obstacle(layer: nn.Linear) -> str | None:
    """Why the layer's weight cannot be replaced."""
    own = dict(layer.named_parameters(recurse=False))
    is_plain = type(own.get("weight")) is nn.Parameter or isinstance(own.get("weight"), QuantizedWeight)
    if not is_plain or own.get("bias") is not layer.bias:
        return "its weight or bias is not a plain parameter"
    if taken := [name for name in FIELDS[1:] if hasattr(layer, name)]:
        return f"it has a {taken[0]} of its own"
    if not layer.weight.is_floating_point() or layer.weight.element_size() == 1:
        return f"its weight is {layer.weight.dtype} already"
    if layer.weight.shape != (layer.out_features, layer.in_features) or not layer.weight.numel():
        return "its weight is empty or sharded"
    return None

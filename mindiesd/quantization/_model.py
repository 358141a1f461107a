"""A model's modules by name, and which of them can be quantised."""

import itertools
from collections import defaultdict

import torch
from torch import nn

from .._torch import plain_name
from ._linear import QuantizedLinear

_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def device_of(module: nn.Module) -> torch.device:
    return next((x.device for x in itertools.chain(module.parameters(), module.buffers())), torch.device("cpu"))


class Modules:
    """A module may have several names: where it is shared, and with or without its wrappers."""

    def __init__(self, model: nn.Module) -> None:
        full = dict(model.named_modules(remove_duplicate=False))
        bare = {plain_name(*(p for p in name.split(".") if p != "base_layer")): x for name, x in full.items()}  # peft's
        self.by_name = full | bare
        self.names: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in self.by_name.items():
            self.names[module].append(name)
        self._parents: dict[nn.Module, list[nn.Module]] = defaultdict(list)
        for parent in model.modules():
            for child in parent.children():
                self._parents[child].append(parent)

    def label(self, module: nn.Module) -> str:
        return min(self.names[module], key=len) or "the model"

    def is_adapter(self, module: nn.Module) -> bool:
        """One of the small layers that peft adds, which keeps them in a dict."""
        holders = [x for x in self._parents[module] if isinstance(x, nn.ModuleDict)]
        return any(hasattr(owner, "adapter_layer_names") for x in holders for owner in self._parents[x])

    def obstacle(self, layer: nn.Linear) -> str | None:
        """Why the layer would compute something else, or fail, once it is quantised."""
        if "forward" in vars(layer):
            return "its forward is wrapped, as offloading does; quantise first"
        if isinstance(layer, QuantizedLinear):
            return None
        if (type(layer).forward, type(layer).__call__) != (nn.Linear.forward, nn.Linear.__call__):
            return f"its class, {type(layer).__name__}, has a forward of its own"
        if taken := [name for name in QuantizedLinear.__annotations__ if hasattr(layer, name)]:
            return f"it has a {taken[0]} of its own"
        own = dict(layer.named_parameters(recurse=False))
        if type(own.get("weight")) is not nn.Parameter or own.get("bias") is not layer.bias:
            return "its weight or bias is not a plain parameter"
        if not layer.weight.is_floating_point() or layer.weight.element_size() == 1:
            return f"its weight is {layer.weight.dtype} already"
        if layer.weight.shape != (layer.out_features, layer.in_features) or not layer.weight.numel():
            return "its weight is empty or sharded"
        for parent in self._parents[layer]:
            if isinstance(parent, _READ_WEIGHTS) or getattr(parent, "lora_variant", None):  # such as DoRA
                return f"its parent, a {type(parent).__name__}, reads its weight directly"
            if getattr(parent, "merged_adapters", None):  # peft would go on counting on the float weight
                return "an adapter is merged into its weight; unmerge or unload the adapter first"
        return None

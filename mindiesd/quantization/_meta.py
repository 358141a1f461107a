"""Computes the buffers that a model built on the meta device would never get, as no `state_dict` holds them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_MODEL_CLASSES = ("ModelMixin", "PreTrainedModel")  # of diffusers and transformers


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    return None if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


def _outermost_models(module: nn.Module) -> list[Any]:
    if any(base.__name__ in _MODEL_CLASSES for base in type(module).__mro__):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def unsaved_buffers(root: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Each with its owner and its name. They come from another model of the same configuration, without weights."""
    found = []
    for model in _outermost_models(root):
        names = {name for name, x in model.named_buffers(remove_duplicate=False) if x.is_meta}
        if names and (names := names - model.state_dict().keys()):
            build: Any = getattr(model, "from_config", type(model))
            with torch.device("cpu"), torch.random.fork_rng([]), register_module_parameter_registration_hook(_on_meta):
                twin = build(model.config)
            for name, x in twin.named_buffers(remove_duplicate=False):
                if name in names:
                    owner, _, field = name.rpartition(".")
                    found.append((model.get_submodule(owner), field, x.to(model.get_buffer(name).dtype)))
    return found

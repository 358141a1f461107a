"""Finds the denoisers of a pipeline, which is any object that holds some."""

import inspect
import re
from typing import Any

import torch
from torch.nn import Module

from ._torch import wraps_a_compiled_module
from .utils import ParametersInvalid

TIMESTEP_NAMES = ("timestep", "timesteps", "timestep_ratio", "t", "time")

_DENOISER = re.compile(r"\w*(transformer|unet|denois|noise_model)\w*|dit\d*")
_OTHER_PART = re.compile("text|encoder|vae")


def unwrapped(model: Any) -> Any:
    """Returns the model inside torch.compile, PeftModel and DistributedDataParallel."""
    if not isinstance(model, Module):
        return model
    if wraps_a_compiled_module(model):
        return unwrapped(next(model.children()))
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    get_base_model = getattr(type(model), "get_base_model", None)
    return unwrapped(get_base_model(model)) if get_base_model and hasattr(model, "peft_config") else model


def parameter_names(cls: type) -> tuple[str, ...]:
    """Returns those of `forward`, or of the one that it overrides if it only passes `*args` on."""
    for base in cls.__mro__:
        if inspect.isfunction(forward := vars(base).get("forward")):
            parameters = inspect.signature(forward).parameters.values()
            if names := [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:]:
                return tuple(names)
    return ()


def _is_denoiser(name: str, part: object) -> bool:
    if not isinstance(part, Module) or _OTHER_PART.search(name):
        return False
    members = part.children() if isinstance(part, (torch.nn.ModuleList, torch.nn.ModuleDict)) else [part]
    takes_timestep = any(not set(TIMESTEP_NAMES).isdisjoint(parameter_names(type(x))) for x in members)
    return takes_timestep or name in ("prior", "decoder", "model") or any(map(_DENOISER.fullmatch, name.split(".")))


def _denoisers_in(pipeline: Any) -> dict[str, Module]:
    attributes = dict(pipeline.named_children()) if isinstance(pipeline, Module) else getattr(pipeline, "__dict__", {})
    parts: dict[str, Any] = {}
    for name, value in attributes.items():
        held = dict(enumerate(value)) if isinstance(value, (list, tuple)) else value if isinstance(value, dict) else {}
        parts |= {name: value} | {f"{name}.{key}": x for key, x in held.items()}
    found: dict[Module, str] = {}
    for name, part in sorted(parts.items(), key=lambda item: "." in item[0]):  # an attribute's own name comes first
        if _is_denoiser(name, unwrapped(part)):
            found.setdefault(unwrapped(part), name)
    return {name: model for model, name in found.items()}


def is_held_denoiser(holder: Module, name: str) -> bool:
    """Tells whether `name` is a denoiser in a module that has no `forward`, and so only holds its parts."""
    return type(holder).forward is Module.forward and bool(_DENOISER.fullmatch(name)) and not _OTHER_PART.search(name)


def has_scheduler(target: object) -> bool:
    scheduler = getattr(target, "scheduler", None)
    return (hasattr(scheduler, "timesteps") or hasattr(scheduler, "set_timesteps")) and bool(_denoisers_in(target))


def models_in(target: object) -> dict[str, Module]:
    """Returns a pipeline's denoisers by their names, or a model on its own under the empty name."""
    if isinstance(target, Module) and not has_scheduler(target):
        return {"": unwrapped(target)}
    if found := _denoisers_in(target):
        return found
    raise ParametersInvalid(
        f"model must be a torch.nn.Module, or a pipeline with a transformer or a unet, got {type(target).__name__}"
    )

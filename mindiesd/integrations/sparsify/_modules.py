"""Finds a pipeline's denoisers, and the modules of a model that may call attention."""

import fnmatch
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from ..._torch import wraps_a_compiled_module
from ...utils import ParametersInvalid

_DENOISER = re.compile(r"(?!.*(text|encoder|vae))(.*(transformer|unet|denois).*|dit\d*|prior|decoder|model)")
# These name their attention modules as such. Any module of another origin might call a function that attends.
_LIBRARIES = ("torch", "diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "torchao", "mindiesd")
_ATTENTION_FUNCTIONS = {"scaled_dot_product_attention", "attention_forward", "dispatch_attention_fn"}
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Unless they run under a function mode, these go to a fused kernel and never call SDPA.
_FUSED = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer)


def unwrapped(model: Any) -> Any:
    """The model inside torch.compile, PeftModel and DistributedDataParallel."""
    if not isinstance(model, Module):
        return model
    if wraps_a_compiled_module(model):
        return unwrapped(next(model.children()))
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    get_base_model = getattr(type(model), "get_base_model", None)
    return unwrapped(get_base_model(model)) if get_base_model and hasattr(model, "peft_config") else model


def is_pipeline(target: object) -> bool:
    return not isinstance(target, Module) or has_scheduler(target)


def has_scheduler(target: object) -> bool:
    scheduler = getattr(target, "scheduler", None)
    return (hasattr(scheduler, "timesteps") or hasattr(scheduler, "set_timesteps")) and bool(_denoisers_in(target))


def _denoisers_in(pipeline: Any) -> dict[str, Module]:
    parts = dict(pipeline.named_children()) if isinstance(pipeline, Module) else getattr(pipeline, "__dict__", {})
    return {name: unwrapped(x) for name, x in parts.items() if isinstance(x, Module) and _DENOISER.fullmatch(name)}


def models_in(target: object) -> dict[str, Module]:
    """By the name that their layers' names begin with."""
    if not is_pipeline(target):
        return {"": unwrapped(target)}
    found = _denoisers_in(target)
    if not found:
        raise ParametersInvalid(
            f"model must be a torch.nn.Module, or a pipeline with a transformer or a unet, got {type(target).__name__}"
        )
    return {name: model for name, model in found.items() if name == next(n for n in found if found[n] is model)}


def joined(*names: str) -> str:
    return ".".join(part for name in names for part in name.split(".") if part and part not in _WRAPPER_NAMES)


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern names the module or one that holds it."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def parameter_names(cls: type) -> tuple[str, ...]:
    """Of `forward`, or of the one that it overrides if it only passes `*args` on."""
    for base in cls.__mro__:
        if inspect.isfunction(forward := vars(base).get("forward")):
            parameters = inspect.signature(forward).parameters.values()
            if names := [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:]:
                return tuple(names)
    return ()


@functools.lru_cache(maxsize=1024)
def _names_in_code(cls: Any) -> frozenset[str]:
    methods = (x for base in cls.__mro__ if base is not Module for name, x in vars(base).items() if name != "__init__")
    codes = (getattr(inspect.unwrap(x), "__code__", None) for x in methods if inspect.isfunction(x))
    return frozenset(name for code in codes if code for name in code.co_names)


def _names_used_by(module: Any) -> frozenset[str]:
    return _names_in_code(module.__class__)


def _has_processor(module: Module) -> bool:
    return hasattr(type(module), "set_processor") and hasattr(module, "processor")


def plainly_attends(module: Module) -> bool:
    return (
        _has_processor(module)
        or bool(re.search("attention|attn", type(module).__name__, re.IGNORECASE))
        or not _ATTENTION_FUNCTIONS.isdisjoint(_names_used_by(module))
    )


def _holds_attention(module: Module) -> bool:
    return not _has_processor(module) and any(plainly_attends(x) for x in module.modules() if x is not module)


def _may_attend(module: Module) -> bool:
    if wraps_a_compiled_module(module) or isinstance(module, torch.jit.ScriptModule):
        return False
    if plainly_attends(module) or isinstance(module, _FUSED):
        return True
    if type(module).__module__.partition(".")[0] in _LIBRARIES:
        return False
    # Watching a module slows every operation within it, so one that leaves attention to its children is spared.
    functions = _names_used_by(module) - dict(module.named_children()).keys()
    return not _holds_attention(module) or any(re.search("atten|attn|sdpa", name.lower()) for name in functions)


def likely_layers(modules: dict[str, Module]) -> list[str]:
    """A guess at which of the watched modules are self-attention, for what must be settled before the model runs."""
    found = [name for name, x in modules.items() if plainly_attends(x)]
    found = found or [name for name, x in modules.items() if next(x.children(), None) is not None] or list(modules)
    innermost = (
        name for name in found if not any(x != name and x.startswith(f"{name}." if name else "") for x in found)
    )
    return [name for name in innermost if not is_cross(name, modules[name])]


def is_cross(name: str, module: Module) -> bool:
    return getattr(module, "is_cross_attention", None) is True or "cross" in name.rpartition(".")[2].lower()


def modules_to_watch(model: Module) -> Iterator[tuple[str, Module]]:
    inside = None  # diffusers' processors call attention on their module's behalf
    for name, module in model.named_modules():
        if (inside is None or not name.startswith(inside)) and _may_attend(module):
            yield joined(name), module
            if _has_processor(module):
                inside = f"{name}." if name else ""

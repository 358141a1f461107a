"""Finds the modules of a model that may call attention, and tells what their names say of them."""

import fnmatch
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from ...._torch import plain_name, wraps_a_compiled_module

# These name their attention modules as such. Any module of another origin might call a function that attends.
_LIBRARIES = ("torch", "diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "torchao", "mindiesd")
_KERNEL = re.compile(
    "scaled_dot_product_attention|attention_forward|dispatch_attention_fn"
    "|flash_attn_.*func|sageattn.*|npu_fus.*attention.*"
)
# Unless they run under a function mode, these go to a fused kernel and never call SDPA.
_FUSED = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer)


def matches(name: str, pattern: str) -> bool:
    """Tells whether the pattern names the module or one that holds it."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


@functools.lru_cache(maxsize=1024)
def _names_in_code(cls: Any) -> frozenset[str]:
    methods = (x for base in cls.__mro__ if base is not Module for name, x in vars(base).items() if name != "__init__")
    codes = (getattr(inspect.unwrap(x), "__code__", None) for x in methods if inspect.isfunction(x))
    return frozenset(name for code in codes if code for name in code.co_names)


def _has_processor(module: Module) -> bool:
    return hasattr(type(module), "set_processor") and hasattr(module, "processor")


def plainly_attends(module: Any) -> bool:
    return (
        _has_processor(module)
        or bool(re.search("attention|attn", type(module).__name__, re.IGNORECASE))
        or any(map(_KERNEL.fullmatch, _names_in_code(module.__class__)))
    )


def _may_attend(module: Any) -> bool:
    if wraps_a_compiled_module(module) or isinstance(module, torch.jit.ScriptModule):
        return False
    if plainly_attends(module) or isinstance(module, _FUSED):
        return True
    if type(module).__module__.partition(".")[0] in _LIBRARIES:
        return False
    # Watching a module slows every operation within it, so one that leaves attention to its children is spared.
    functions = _names_in_code(module.__class__) - dict(module.named_children()).keys()
    holds_attention = any(map(plainly_attends, module.modules()))
    return not holds_attention or any(re.search("atten|attn|sdpa", name.lower()) for name in functions)


def innermost(names: list[str]) -> list[str]:
    return [name for name in names if not any(x != name and x.startswith(f"{name}." if name else "") for x in names)]


def likely_layers(modules: dict[str, Module]) -> list[str]:
    """Guesses which of the watched modules are self-attention, for what must be settled before the model runs."""
    found = [name for name, x in modules.items() if plainly_attends(x)]
    found = found or [name for name, x in modules.items() if next(x.children(), None) is not None] or list(modules)
    return [name for name in innermost(found) if kind_of(name.rpartition(".")[2], modules[name]) != "cross"]


def kind_of(name: str, module: Module) -> str | None:
    """Returns "self", "cross" or "text" if the module says so, or its name, or that of the module that holds it."""
    if getattr(module, "is_cross_attention", None) is True:
        return "cross"
    if re.search("(context|token|text)_(refiner|fusion)|txt_mode", name):
        return "text"
    *outer, own = name.lower().split(".")
    if re.search("self_?at|attn1", own) and "cross" not in own:
        return "self"
    return "cross" if "cross" in own else kind_of(outer[-1], Module()) if outer and "at" in outer[-1] else None


def modules_to_watch(model: Module) -> Iterator[tuple[str, Module]]:
    inside = None  # diffusers' processors call attention on their module's behalf
    for name, module in model.named_modules():
        if (inside is None or not name.startswith(inside)) and _may_attend(module):
            yield plain_name(name), module
            if _has_processor(module):
                inside = f"{name}." if name else ""

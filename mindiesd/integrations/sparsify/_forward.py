"""What runs in place of a watched module's `forward`. torch.compile traces it."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._torch import call_with_undone_effects, tree_leaves
from . import _compiled
from ._diffusers import NATIVE, chosen_backend, refuse_backward, ulysses_ranks
from ._intercept import Interceptor, divert_backend, is_exporting, outside_the_compiler
from ._layer import Layer
from ._modules import parameter_names
from ._wrapping import Wrapping, wrapping_of

if TYPE_CHECKING:
    from ._denoiser import Denoiser

# A module that attends to as many keys as one of these has tokens is cross-attention, even with as many queries.
_CONTEXTS = ("encoder_hidden_states", "key_value_states", "context", "ctx", "cond", "memory", "text", "kv", "y")
_TIMESTEPS = ("timestep", "timesteps", "timestep_ratio", "t", "time")


def _forward(watcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(watcher, Module):  # accelerate's mixed precision binds this function to the module
        if wrapping_of(watcher) is None or wrapping_of(watcher).foreign is not None:
            return type(watcher).forward(watcher, *args, **kwargs)
        watcher = wrapping_of(watcher)
    denoiser = watcher.denoiser
    if denoiser is None:
        return _as_layer(watcher, args, kwargs)
    if not torch.compiler.is_dynamo_compiling() and not is_exporting():
        outer = denoiser.local.call, denoiser.local.note
        try:
            outside_the_compiler(_begin)(watcher, denoiser, args, kwargs)
            output = _as_layer(watcher, args, kwargs)
            outside_the_compiler(denoiser.end)(output)
            return output
        finally:
            denoiser.local.call, denoiser.local.note = outer
    (sizes, tensors), *when = _gather(watcher, denoiser, args, kwargs)
    if not is_exporting():
        note = _compiled.begin_call(denoiser.ticket, sizes, tensors, *when)
    elif denoiser.family is not None:
        note = _compiled.describe_call(denoiser.family, sizes, tensors, denoiser.needs_grid)
    else:
        note = None
    denoiser.traced_note = note
    try:
        return _as_layer(watcher, args, kwargs)
    finally:
        denoiser.traced_note = None


class Watcher(Wrapping):
    """Its module is a layer, a denoiser or both. After removal it is neither."""

    around = _forward

    def __init__(self, module: Module, layer: Layer | None, denoiser: "Denoiser | None") -> None:
        super().__init__(module)
        self.layer, self.denoiser, self.names = layer, denoiser, parameter_names(type(module))

    def remove(self) -> None:
        super().remove()
        self.layer = self.denoiser = None

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.names, args, strict=False)), **kwargs}

    def first_of(self, arguments: dict[str, Any]) -> Any:
        return arguments.get(self.names[0]) if self.names else None


def _begin(watcher: Watcher, denoiser: "Denoiser", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    denoiser.enter(denoiser.begin(*_gather(watcher, denoiser, args, kwargs)))


def _gather(watcher: Watcher, denoiser: "Denoiser", args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `Denoiser.begin`."""
    arguments, timestep = watcher.arguments(args, kwargs), None
    sizes, tensors = ([], []) if denoiser.gather is None else denoiser.gather(arguments, denoiser.patch)
    for name in _TIMESTEPS if denoiser.clock.reads_timesteps else ():
        if timestep is None and isinstance(arguments.get(name), (Tensor, int, float)):
            timestep = torch.as_tensor(arguments[name]).detach()
    latents = watcher.first_of(arguments)
    # Caches and guidance change the batch within a generation.
    request = [*latents.shape[1:], latents.element_size()] if isinstance(latents, Tensor) else []
    return (sizes, [x.detach() for x in tensors]), timestep, request, denoiser.trains()


def _as_layer(watcher: Watcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if watcher.layer is None:
        return watcher.call(args, kwargs)
    ranks, backend = ulysses_ranks(watcher.module), chosen_backend(watcher.module)
    if backend != NATIVE:
        divert_backend(backend)
    arguments, context_tokens = watcher.arguments(args, kwargs), []
    for name in _CONTEXTS:
        context = arguments.get(name)
        if isinstance(context, Tensor) and context.dim() > 1 and context is not watcher.first_of(arguments):
            context_tokens += [context.shape[0], math.prod(context.shape[1:-1])]  # the batch may come second
    output = call_with_undone_effects(Interceptor(watcher.layer, ranks, context_tokens).run, watcher.call, args, kwargs)
    if ranks > 1 and torch.is_grad_enabled():
        if torch.compiler.is_dynamo_compiling():
            refuse_backward()
        for x in tree_leaves(output):
            if isinstance(x, Tensor) and x.requires_grad:
                x.register_hook(refuse_backward)
    return output

"""What runs in place of a watched module's `forward`, and for how long it stays there. torch.compile traces it."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...._pipelines import parameter_names
from ...._torch import (
    autograd_engine,
    call_with_undone_effects,
    current_autograd_node,
    forward_grad_enabled,
    is_exporting,
    outside_the_compiler,
    tree_leaves,
)
from ....utils import ModelExecError
from ..hosts.diffusers import context_parallelism, refuse_backward
from ..hosts.diverting import restore_all
from ..hosts.intercept import run_under, watch_kernels
from . import compiled
from .denoiser import Denoiser, ForwardCall, Role
from .handles import HasHandle
from .interception import UNSEEN, LayerInterceptor, is_tracing, sequences_in
from .text import tensors_in
from .thread import thread
from .wrapping import Wrapping, wrapping_of

_lock = threading.RLock()
_in_use: weakref.WeakSet[Denoiser] = weakref.WeakSet()
_holds: "weakref.WeakSet[_Hold]" = weakref.WeakSet()


def _forward(watcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(watcher, Module):  # accelerate's mixed precision binds this function to the module
        if wrapping_of(watcher) is None or wrapping_of(watcher).foreign is not None:
            return type(watcher).forward(watcher, *args, **kwargs)
        watcher = wrapping_of(watcher)
    if is_tracing():
        return _traced(watcher, args, kwargs)
    outer, hold = (thread.call, thread.encoded), None
    try:
        hold = outside_the_compiler(_enter)(watcher, args, kwargs)
        output = _as_layer(watcher, args, kwargs) if hold is not False else watcher.call(args, kwargs)
        if isinstance(hold, _Hold):
            outside_the_compiler(_leave)(watcher, hold, output)
        return output
    finally:
        thread.call, thread.encoded = outer
        if isinstance(hold, _Hold):
            outside_the_compiler(hold.release)()


class Watcher(Wrapping, HasHandle):
    """Its module is a layer, a denoiser's root or both."""

    around = _forward

    def __init__(self, module: Module, role: Role | None) -> None:
        Wrapping.__init__(self, module)
        HasHandle.__init__(self)
        self.names, self.projects = parameter_names(type(module)), next(module.parameters(), None) is not None
        self.denoiser: Any = None  # the one that new calls use, if any
        self.role, self.is_root = role, False

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns them by name, in the order of the parameters."""
        given = {**dict(zip([*self.names, *map(str, range(len(args)))], args, strict=False)), **kwargs}
        return {**{name: given[name] for name in self.names if name in given}, **given}

    def encoded_call(self) -> Any:
        traced = None if self.denoiser is None else self.denoiser.traced
        return thread.encoded if traced is None else traced


def installed_at(module: Module) -> Denoiser | None:
    return getattr(wrapping_of(module), "denoiser", None)


def sparsified_in(model: Module) -> list[Denoiser]:
    return [denoiser for module in model.modules() if (denoiser := installed_at(module)) and denoiser.model is module]


def _watchers(denoiser: Denoiser) -> list[Watcher]:
    """Wraps the modules that are not wrapped yet."""
    modules = dict.fromkeys([denoiser.model, *denoiser.layers])
    return [wrapping_of(module) or Watcher(module, denoiser.roles.get(module)) for module in modules]


def install(denoiser: Denoiser) -> None:
    with _lock:
        _in_use.add(denoiser)
        for watcher in _watchers(denoiser):
            watcher.denoiser, watcher.role = denoiser, denoiser.roles.get(watcher.module, watcher.role)
            watcher.is_root = watcher.module is denoiser.model
        watch_kernels()
        denoiser.requests.listen()


def uninstall(denoiser: Denoiser) -> None:
    with _lock:
        denoiser.requests.close()
        for module in (denoiser.model, *denoiser.layers):
            if installed_at(module) is denoiser:
                wrapping_of(module).denoiser = None
        _unwrap_idle(denoiser)


def _unwrap_idle(denoiser: Denoiser) -> None:
    held = {module for hold in list(_holds) for module in hold.call.denoiser.layers}
    for module in (denoiser.model, *denoiser.layers):
        if wrapping_of(module) is not None and installed_at(module) is None and module not in held:
            wrapping_of(module).remove()
    _in_use.discard(denoiser)
    if not _in_use and not held:
        restore_all()


class _Hold:
    """Keeps a call's layers wrapped while it runs, whatever is removed meanwhile."""

    def __init__(self, call: ForwardCall) -> None:
        self.call = call
        with _lock:
            _holds.add(self)
            if installed_at(call.denoiser.model) is call.denoiser:
                _in_use.add(call.denoiser)  # it may be a copy
            else:
                _watchers(call.denoiser)

    def release(self) -> None:
        with _lock:
            _holds.discard(self)
            if installed_at(self.call.denoiser.model) is not self.call.denoiser:
                _unwrap_idle(self.call.denoiser)


def _enter(watcher: Watcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Hold | bool:
    """Returns a hold if the module begins a forward call, and otherwise whether it is a part of one."""
    resumed: Any = thread.resumed and current_autograd_node() is not None and thread.resumed()
    call, denoiser, hold = thread.call or (resumed and resumed.call), watcher.denoiser, None
    is_part = call and watcher.module in call.denoiser.layers
    if not is_part or (watcher.module is call.denoiser.model and call is thread.call):
        if resumed and watcher.module is resumed.call.denoiser.model:
            denoiser = resumed.call.denoiser
        if denoiser is None:
            return False
        entered = None if watcher.module is denoiser.model else watcher.module
        inputs = denoiser.gather(watcher.arguments(args, kwargs), entered is not None)
        # This tells a reentrant checkpoint's first pass from inference.
        if not (torch.is_grad_enabled() or forward_grad_enabled() or torch.is_inference_mode_enabled()):
            _refuse_change(denoiser, tensors_in([*args, *kwargs.values()]))
            inputs = inputs._replace(continued=[], trains=denoiser.model.training)
        call = denoiser.begin(inputs, entered)
        hold = _Hold(call)
        watch_kernels()
    if call is not thread.call:
        thread.call, thread.encoded = call, compiled.encode(call)
    return hold or True


def _refuse_change(denoiser: Denoiser, inputs: list[Tensor]) -> None:
    """Within a reentrant checkpoint a call has no graph that could keep its settings, but its inputs have one."""

    def check(gradient: Tensor) -> None:
        hook.remove()
        if installed_at(denoiser.model) is not denoiser:
            raise ModelExecError("a reentrant checkpoint around a sparse model needs backward() before remove()")

    if (x := next((x for x in inputs if x.requires_grad), None)) is not None:
        hook = x.register_hook(check)


def _leave(watcher: Watcher, hold: _Hold, output: Any) -> None:
    call, requests = hold.call, hold.call.denoiser.requests
    if torch.is_grad_enabled():
        for x in tree_leaves([(leaf, getattr(leaf, "__dict__", None)) for leaf in tree_leaves(output)]):
            if isinstance(x, Tensor) and x.grad_fn is not None:
                x.register_hook(functools.partial(_resume, call.repeated()))
    if watcher.module is call.denoiser.model and call.context.counts:
        requests.current().call = None
        requests.warn_if_over(requests.current())


def _resume(call: ForwardCall, gradient: Tensor) -> None:
    """Only the backward pass owns the hold, so it ends with that pass even if that fails."""
    hold = _Hold(call)
    thread.resumed = weakref.ref(hold)
    watch_kernels()
    autograd_engine.queue_callback(hold.release)


def _traced(watcher: Watcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    denoiser = watcher.denoiser
    if not watcher.is_root and watcher.encoded_call() is not None:
        return _as_layer(watcher, args, kwargs)
    if denoiser is None:
        return watcher.call(args, kwargs)
    watch_kernels()
    inputs, family = denoiser.gather(watcher.arguments(args, kwargs), not watcher.is_root), denoiser.family
    if is_exporting():
        denoiser.traced = compiled.describe_call(family.reader, family.text, *inputs[:2], denoiser.needs_grid)
    else:
        denoiser.traced = compiled.begin_call(watcher.handle, *inputs)
    try:
        return _as_layer(watcher, args, kwargs)
    finally:
        denoiser.traced = None


def _as_layer(watcher: Watcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if watcher.role is None:
        return watcher.call(args, kwargs)
    seen: list[bool] = []
    is_parallel = context_parallelism(watcher.module) is not None
    interceptor = LayerInterceptor(watcher, sequences_in(watcher.arguments(args, kwargs), watcher.projects), seen)
    output = call_with_undone_effects(run_under, interceptor, watcher.call, args, kwargs)
    if watcher.role.must_attend and not seen:
        output = interceptor.count_dense(output, [[*interceptor.sequences.own, 0][0], 0], 0, UNSEEN)
    if is_parallel and torch.is_grad_enabled():
        if torch.compiler.is_dynamo_compiling():
            refuse_backward()
        for x in tree_leaves(output):
            if isinstance(x, Tensor) and x.requires_grad:
                x.register_hook(refuse_backward)
    return output

"""Catches the calls of every host within one layer, in this thread alone. torch.compile traces all of it."""

import functools
import sys
import types
from collections.abc import Callable
from inspect import isfunction, signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...._torch import (
    compiles_only_inline,
    function_modes,
    pop_function_mode,
    push_function_mode,
    runs_while_tracing,
    schema_of,
)
from . import diffusers, flash_attn, ours, sage, sdpa, torch_npu
from .diverting import divert
from .host import Arguments, Host

HOSTS = {host.path: host for file in (sdpa, ours, diffusers, flash_attn, sage, torch_npu) for host in file.HOSTS}
_operators: list[tuple[Any, Host]] = []  # what a function mode sees


class KernelCall(NamedTuple):
    host: Host
    arguments: Arguments
    original: Callable[[], Any]


def kernel_of(host: Host) -> Any:
    module, _, attribute = host.path.partition(":")
    names = attribute.split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), names, sys.modules.get(module))


@runs_while_tracing
def watch_kernels() -> None:
    """Finds the kernels of the libraries that have been imported by now."""
    for host in HOSTS.values():
        kernel = kernel_of(host)
        if isfunction(kernel):
            names = tuple(name for name, x in signature(kernel).parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD)
            divert(kernel, functools.partial(_on_call, host._replace(parameters=names)))
        elif (host.parameters or hasattr(kernel, "overloads")) and not any(kernel is known for known, _ in _operators):
            overload = getattr(kernel, "default", None)
            names = host.parameters or tuple(x.name for x in schema_of(overload).arguments)
            _operators.extend((x, host._replace(parameters=names)) for x in (kernel, overload) if x is not None)


def _on_call(host: Host, function: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    active = [mode for mode in function_modes() if isinstance(mode, Interceptor)]
    if not active or len(args) > len(host.parameters):
        return original(*args, **kwargs)
    arguments = {**dict(zip(host.parameters, args, strict=False)), **kwargs}
    if host.detour is not None and (detour := host.detour(original, arguments)) is not None:
        return detour()
    return run_under(None, active[0].attend, KernelCall(host, arguments, lambda: original(*args, **kwargs)))


def _seen_through(function: Any) -> Any:
    """Returns a copy that does not hand itself to a mode whole, so that the mode sees what it calls."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


_multi_head_attention = _seen_through(functional.multi_head_attention_forward)


class Interceptor(TorchFunctionMode):
    """A subclass says what becomes of the calls."""

    def attend(self, kernel: KernelCall) -> Any:
        raise NotImplementedError

    def given(self, query: Tensor, key: Tensor) -> "Interceptor":
        """Returns the interceptor for attention between these two inputs."""
        raise NotImplementedError

    @compiles_only_inline
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for operator, host in _operators:
            if func is operator:
                arguments = {**dict(zip(host.parameters, args, strict=False)), **kwargs}
                return self.attend(KernelCall(host, arguments, lambda: func(*args, **kwargs)))
        if func is functional.multi_head_attention_forward:
            return run_under(self.given(args[0], args[1]), _multi_head_attention, *args, **kwargs)
        if func is Tensor.unflatten:  # the method calls super(), which torch.compile cannot trace from a mode
            func = torch.unflatten
        return func(*args, **kwargs)


def run_under(interceptor: Interceptor | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The interceptor takes the place of an enclosing layer's, and lies beneath other modes so that they act first."""
    stack = function_modes()
    if interceptor is not None and not stack:
        with interceptor:
            return function(*args, **kwargs)
    _set_modes([*([interceptor] if interceptor else []), *(x for x in stack if not isinstance(x, Interceptor))])
    try:
        return function(*args, **kwargs)
    finally:
        _set_modes(stack)


def _set_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)

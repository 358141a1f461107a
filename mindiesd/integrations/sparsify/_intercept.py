"""Catches the attention that a layer calls, in this thread alone. torch.compile traces all of it."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._arguments import autocast_operands
from ..._torch import (
    compiler_is_loaded,
    compiles_only_inline,
    function_modes,
    pop_function_mode,
    push_function_mode,
    runs_while_tracing,
    sdpa,
)
from . import _compiled
from ._attention import CROSS, OURS, SDPA, Attention
from ._diffusers import NATIVE, backend_table
from ._layer import Layer

_SDPA = (sdpa, torch.ops.aten.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default)
_OURS = (torch.ops.mindiesd_internal.attend_densely, torch.ops.mindiesd_internal.attend_densely.default)


def _seen_through(function: Any) -> Any:
    """A copy that does not hand itself to a mode whole, so that the mode sees what it calls."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


_multi_head_attention = _seen_through(functional.multi_head_attention_forward)


@runs_while_tracing
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@compiles_only_inline
def outside_the_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile would take up each function that the uncompiled code calls."""
    return torch.compiler.disable(function) if compiler_is_loaded() else function


@runs_while_tracing
def _frozen(number: int) -> str:
    """The settings that an exported layer keeps, or nothing if it is dense."""
    layer = Layer.holder_of(number)  # torch 2.11 passes only constants to a function that runs while it traces
    sparsity = layer.sparsity_at(layer.denoiser.clock.stated())
    return "" if isinstance(sparsity, str) else _compiled.freeze(layer.denoiser.settings, sparsity)


class Interceptor(TorchFunctionMode):
    def __init__(self, layer: Layer, ranks: int, context_tokens: list[int], route: str = SDPA) -> None:
        super().__init__()
        self.layer, self.ranks, self.route = layer, ranks, route
        self.context_tokens = context_tokens  # the lengths of other sequences among the module's arguments

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An enclosing layer's interceptor stands aside meanwhile."""
        stack = function_modes()
        if not any(isinstance(mode, Interceptor) for mode in stack):
            with self:
                return function(*args, **kwargs)
        _set_modes([mode for mode in stack if not isinstance(mode, Interceptor)])
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            _set_modes(stack)

    @compiles_only_inline
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA[0] or func is _SDPA[1] or func is _SDPA[2]:
            return self._attend(Attention(*args, **kwargs), self.route)
        if func is _OURS[0] or func is _OURS[1]:
            q, k, v, mask, causal_offset, scale = args
            attention = Attention(q, k, v, mask, 0.0, causal_offset is not None, scale, True)
            if attention.is_causal:
                return self._count(func(*args), attention, "causal attention")
            return self._attend(attention, OURS)
        if func is functional.multi_head_attention_forward:
            context = [] if args[0] is args[1] else [args[1].shape[0]]
            return Interceptor(self.layer, self.ranks, context).run(_multi_head_attention, *args, **kwargs)
        if func is Tensor.unflatten:  # the method calls super(), which torch.compile cannot trace from a mode
            func = torch.unflatten
        return func(*args, **kwargs)

    def _attend(self, attention: Attention, route: str) -> Tensor:
        layer, cast = self.layer, attention
        if route != OURS:
            q, k, v = autocast_operands(*attention[:3])
            cast = Attention(q, k, v, *attention[3:])
        reason = cast.obstacle()
        if reason is None and any(attention.key.shape[-2] == count for count in self.context_tokens):
            reason = CROSS
        if reason is not None or layer.exclusion is not None:
            return self._count(attention.densely(route), attention, reason or layer.exclusion or "")
        if not torch.compiler.is_dynamo_compiling() and not is_exporting():
            return outside_the_compiler(layer.attend)(cast, route, layer.denoiser.current_call(), self.ranks)
        q, k, v, mask = cast[:4]
        ticket, frozen = layer.ticket, ""
        if is_exporting():
            is_short = isinstance(q.shape[-2], int) and q.shape[-2] < layer.denoiser.settings.min_tokens
            ticket, frozen = None, "" if is_short else _frozen(layer.number)  # type: ignore[assignment]
            if not frozen:
                return attention.densely(route)
        axis = 1 if q.dim() == 4 and q.stride(1) < q.stride(2) else -2
        note = layer.denoiser.current_note(exports=ticket is None)
        out = _compiled.attend(q, k, v, axis, mask, note, ticket, frozen, cast.scale, route, self.ranks)
        return out.transpose(axis, -2)

    def _count(self, out: Tensor, attention: Attention, reason: str) -> Tensor:
        if is_exporting():
            return out
        shape, keys = ([0, 0], 0) if out.is_nested else (list(attention.query.shape), attention.key.shape[-2])
        if torch.compiler.is_dynamo_compiling():
            return out * _compiled.count_dense(self.layer.ticket, shape, keys, reason)
        outside_the_compiler(self.layer.count_dense)(shape, keys, reason)
        return out


def _set_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


def _through_native(name: str, chosen: Callable[..., Any], native: Callable[..., Any], /, **kwargs: Any) -> Any:
    ours = [mode for mode in function_modes() if isinstance(mode, Interceptor)]
    if not ours or any(key not in Attention._fields and key != "_parallel_config" for key in kwargs):
        return chosen(**kwargs)
    return Interceptor(ours[0].layer, ours[0].ranks, ours[0].context_tokens, name).run(native, **kwargs)


@runs_while_tracing
def divert_backend(name: str) -> None:
    """Sends a diffusers back end's calls to SDPA while a layer is being intercepted. The dense ones come back to it."""
    table = backend_table()
    if getattr(table[name], "func", None) is not _through_native:
        table[name] = functools.partial(_through_native, name, table[name], table[NATIVE])

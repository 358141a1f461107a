"""Sends every call of another library's Python function to a handler, until it is restored.

Programs bind such functions under names of their own, as in `from sageattention import sageattn`, where no patch of the
library's module would reach them. So the function object stays, and its code is exchanged.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

from ...._torch import forget_parameters

# New code must close over as many variables as the function does.
_SOURCE = """
def outer({cells}):
    def diverted(*args, _handler, **kwargs):
        if False:
            [{cells}]
        return _handler(*args, **kwargs)
    return diverted.__code__
"""
_originals: dict[Any, Any] = {}
_lock = threading.Lock()


def divert(function: Any, handler: Callable[..., Any]) -> None:
    """The handler is given the function, a copy that is not diverted, and the arguments."""
    with _lock:
        if not inspect.isfunction(function) or function in _originals:
            return
        code, defaults, closure = function.__code__, function.__defaults__, function.__closure__
        original = types.FunctionType(code, function.__globals__, function.__name__, defaults, closure)
        original.__kwdefaults__, scope = function.__kwdefaults__, dict[str, Any]()
        exec(_SOURCE.format(cells=", ".join(code.co_freevars)), scope)
        # Pipelines choose what to pass to a scheduler by its signature.
        vars(function)["__signature__"] = inspect.signature(function)
        # In this order, another thread's call works at every moment.
        function.__kwdefaults__ = (original.__kwdefaults__ or {}) | {
            "_handler": functools.partial(handler, function, original)
        }
        function.__code__, _originals[function] = scope["outer"](*code.co_freevars), original
        forget_parameters(function)


def restore_all() -> None:
    with _lock:
        while _originals:
            function, original = _originals.popitem()
            function.__code__ = original.__code__
            function.__kwdefaults__ = original.__kwdefaults__
            del function.__signature__
            forget_parameters(function)

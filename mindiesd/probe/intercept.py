"""Steps in front of modules, operators and waits without changing what they compute."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch import (
    DispatchKey,
    OpOverload,
    TorchDispatchMode,
    dispatch_modes,
    excluded_keys,
    setting_key_excluded,
    without_dispatch_modes,
    without_torch_functions,
)

_RESTORED_KEYS = [
    getattr(DispatchKey, name)
    for name in ("Conjugate", "Negative", "AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")
]


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def run_operator(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A dispatch mode turns autocast and lazy conjugation off for whatever the kernel calls; this turns them back on.

    Otherwise linalg.pinv of a complex matrix is wrong, and einsum under inference_mode ignores autocast.
    """
    with torch.overrides.enable_reentrant_dispatch():
        callers_exclusions = excluded_keys()
    with contextlib.ExitStack() as stack:
        for key in _RESTORED_KEYS:
            done = key.name.startswith("Autocast") and op.has_kernel_for_dispatch_key(key)
            if not (done or callers_exclusions.has(key)):
                stack.enter_context(setting_key_excluded(key, False))
        return op(*args, **kwargs)


class OperatorInterceptor(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def watches_this_thread(self) -> bool:
        return self in dispatch_modes()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, OpOverload):  # flex_attention, cond and the like, which have no schema
            return op(*args, **(kwargs or {}))
        if any(map(has_own_dispatch, types)):
            return NotImplemented  # DTensor and its kin go first, and come back with plain tensors
        return self._handler(op, args, kwargs or {})


@contextlib.contextmanager
def _replaced(owner: type, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    original, method = vars(owner)[name], getattr(owner, name)
    setattr(owner, name, lambda self, /, *args, **kwargs: handler(method, self, args, kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)


def intercept_modules(handler: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Not with hooks: the global ones miss keyword arguments, and a module's own turn off torch's fused Transformer."""
    return _replaced(torch.nn.Module, "__call__", handler)


def intercept_waits(waited: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Some collectives, such as gloo's reduce_scatter, end inside wait() and never say that they have completed."""

    def wait(run: Callable[..., bool], work: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        result = run(work, *args, **kwargs)
        with unobserved():
            waited(work)
        return result

    return (
        _replaced(torch.distributed.Work, "wait", wait)
        if torch.distributed.is_available()
        else contextlib.nullcontext()
    )


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides the probe's own work from autograd, modes and tensor subclasses."""
    with without_dispatch_modes(), without_torch_functions(), torch.no_grad():
        yield

"""Gives an operator of csrc/schemas.cpp its fake, its gradient and its autocast rule, under each of its names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import cast_if_eligible
from .._torch import DispatchKey, DispatchKeySet, excluding_keys, has_kernel_for_key, schema_of, without_autocast
from .batching import register_batching
from .gradients import Backward, register_backward

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "npu": "AutocastPrivateUse1"}
_libraries = {
    namespace: torch.library.Library(namespace, "IMPL") for namespace in ("mindie", "mindiesd", "mindiesd_internal")
}
register_batching(_libraries)


def register(
    name: str,
    fake: Callable[..., Any],
    backward: Backward,
    autocast_like: str | None = None,
    float32: bool = False,
    saves_outputs: bool = False,
) -> None:
    """`fake` gives the output shapes.

    On the devices where the ATen operator `autocast_like` has an autocast rule, this one's floating-point inputs are
    cast too: to float32 if `float32`, else to the autocast dtype.
    """
    for namespace, own_name in (("mindiesd", name), ("mindie", f"{name}_mindie_sd"), ("mindiesd_internal", name)):
        if not hasattr(getattr(torch.ops, namespace), own_name):
            continue
        op = getattr(getattr(torch.ops, namespace), own_name).default
        torch.library.register_fake(op, _on_one_device(op, fake), lib=_libraries[namespace])
        register_backward(op, backward, saves_outputs)
        for device_type, key in _AUTOCAST_KEYS.items():
            if autocast_like and has_kernel_for_key(f"aten::{autocast_like}", key):
                _libraries[namespace].impl(own_name, functools.partial(_autocast, op, device_type, float32), key)


def register_step(
    name: str,
    plain: Callable[..., Any] | None,
    fake: Callable[..., Any],
    backward: Backward | None = None,
    saves_outputs: bool = False,
) -> None:
    """For an internal operator. `plain` is its form in PyTorch, for the devices that bring no kernel of their own."""
    op, library = getattr(torch.ops.mindiesd_internal, name).default, _libraries["mindiesd_internal"]

    def in_its_own_dtypes(*args: Any) -> Any:
        assert plain is not None
        with without_autocast():
            return plain(*args)

    if plain:
        library.impl(name, in_its_own_dtypes, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=library)
    if backward:
        register_backward(op, backward, saves_outputs)


def fake_like_first(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _on_one_device(op: Any, shapes: Callable[..., Any]) -> Callable[..., Any]:
    names = [argument.name for argument in schema_of(op).arguments]

    def fake(*args: Any) -> Any:
        # One meta tensor among real ones also leads here, and must not yield a real, uninitialised result.
        for name, value in zip(names, args, strict=False):
            if isinstance(value, Tensor) and value.device != args[0].device:
                raise RuntimeError(
                    f"invalid argument: {name} must be on {names[0]}'s device, {args[0].device}, got {value.device}"
                )
        return shapes(*args)

    return fake


def _autocast(op: Any, device_type: str, float32: bool, *args: Any) -> Any:
    dtype = torch.float32 if float32 else torch.get_autocast_dtype(device_type)
    key = DispatchKeySet(getattr(DispatchKey, _AUTOCAST_KEYS[device_type]))
    with excluding_keys(key):
        if args[0].dtype == torch.float8_e4m3fn:  # its scales must stay float32 too
            return op(*args)
        return op(*(cast_if_eligible(value, dtype) for value in args))

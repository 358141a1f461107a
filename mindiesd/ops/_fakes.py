"""Registers the functions that give an operator's output shapes, for torch.compile and meta tensors."""

from collections.abc import Callable
from typing import Any

import torch


def register_fake(qualified_name: str, shapes: Callable[..., Any]) -> None:
    namespace, name = qualified_name.split("::")
    names = [argument.name for argument in getattr(getattr(torch.ops, namespace), name).default._schema.arguments]

    def fake(*args: Any, **kwargs: Any) -> Any:
        # One meta tensor among real ones also leads here, and must not yield a real, uninitialised result.
        for argument, value in (*zip(names, args, strict=False), *kwargs.items()):
            if isinstance(value, torch.Tensor) and value.device != args[0].device:
                raise RuntimeError(
                    f"invalid argument: {argument} must be on {names[0]}'s device, {args[0].device}, got {value.device}"
                )
        return shapes(*args, **kwargs)

    torch.library.register_fake(qualified_name, fake)

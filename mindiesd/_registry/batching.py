"""`torch.vmap` for every operator."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._torch import all_operator_names, schema_of


def register_batching(libraries: dict[str, torch.library.Library]) -> None:
    """For all the operators of each library's namespace."""
    for namespace, _, name in (qualified.partition("::") for qualified in all_operator_names()):
        if namespace in libraries:
            op = getattr(getattr(torch.ops, namespace), name).default
            if not schema_of(op).is_mutable:  # those run only inside other operators
                torch.library.register_vmap(op, functools.partial(_one_by_one, op), lib=libraries[namespace])


def _one_by_one(op: Any, info: Any, axes: tuple[Any, ...], *args: Any, **kwargs: Any) -> tuple[Any, int]:
    """The operators' own batch axes have rules for tables, lengths and broadcasting that a merged axis would break."""

    def entry(value: Any, axis: Any, index: int) -> Any:
        if not isinstance(value, Tensor) or axis is None:
            return value
        # An empty batch makes one call with zeros, for the shapes.
        return value.select(axis, index) if info.batch_size else value.sum(axis, dtype=value.dtype)

    def stacked(parts: Any) -> Tensor:
        return torch.stack(parts)[: info.batch_size]

    results = [
        op(*(entry(value, axis, index) for value, axis in zip(args, axes, strict=True)), **kwargs)
        for index in range(max(1, info.batch_size))
    ]
    if isinstance(results[0], Tensor):
        return stacked(results), 0
    return type(results[0])(map(stacked, zip(*results, strict=True))), 0

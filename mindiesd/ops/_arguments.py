"""Argument checks that the wrappers share. Shapes and values are checked in C++, once for all devices."""

import operator
import warnings
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, SupportsIndex

import torch

from ..utils import ParametersInvalid

_ARGUMENT_ERROR = "invalid argument: "
_TYPE_ERROR = "() Expected a value of type"  # from matching the schema


def call_checked(op: Callable[..., Any], *args: Any, renamed: dict[str, str] | None = None, **kwargs: Any) -> Any:
    """Calls an operator, and raises ParametersInvalid if it blames an argument.

    `renamed` maps the schema's argument names to the wrapper's, for the message.
    """
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if not str(error).startswith(_ARGUMENT_ERROR) and _TYPE_ERROR not in str(error):
            raise
        message = str(error).removeprefix(_ARGUMENT_ERROR).splitlines()[0]
        for schema_name, name in (renamed or {}).items():
            message = message.replace(schema_name, name)
        raise ParametersInvalid(message) from None


def as_tensor(value: object, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise ParametersInvalid(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def as_int(value: object, name: str, minimum: int = 0) -> int:
    if isinstance(value, (int, torch.SymInt)):
        number: Any = value
    elif isinstance(value, SupportsIndex) and not isinstance(value, torch.Tensor):
        number = operator.index(value)
    elif isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1 and not value.is_floating_point():
        number = int(value)
    else:
        raise ParametersInvalid(f"{name} must be an integer on the host, got {value!r}")
    if isinstance(value, bool) or not minimum <= number < 2**63:
        raise ParametersInvalid(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return number


def as_ints(values: object, name: str, minimum: int = 0) -> list[int]:
    if isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise ParametersInvalid(f"{name} must be a sequence of integers, got {values!r}")
    return [as_int(value, f"each entry of {name}", minimum) for value in values]


def as_float(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise ParametersInvalid(f"{name} must be a number, got {value!r}")
    return torch.sym_float(value)


def as_choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ParametersInvalid(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def as_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise ParametersInvalid(f"{name} must be a bool, got {value!r}")
    return value


def warn_unknown(function: str, keywords: Iterable[str], known: tuple[str, ...]) -> None:
    for name in keywords:
        if name not in known:
            warnings.warn(f"{function} ignores the unknown argument {name!r}", stacklevel=3)


def softmax_scale(scale: object, query: torch.Tensor, name: str = "scale") -> float:
    if scale is None:
        # A query with no head size is refused later, by name.
        return query.shape[-1] ** -0.5 if query.dim() > 0 and query.shape[-1] > 0 else 1.0
    number = as_float(scale, name)
    if not abs(number) < 1e38:
        raise ParametersInvalid(f"{name} must be finite in float32, got {number}")
    return number

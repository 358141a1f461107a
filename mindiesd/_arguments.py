"""Argument checks that every layer shares. Shapes and values are checked in C++, once for all devices."""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._torch import runs_while_tracing
from .utils import ParametersInvalid

_ARGUMENT_ERROR = "invalid argument: "
_TYPE_ERROR = "() Expected a value of type"  # from matching the schema
_CHANGE_THE_RESULT = ("alibi", "bias", "causal", "dropout", "mask", "scale", "softcap", "window")
_warned: set[str] = set()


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


def as_tensor(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ParametersInvalid(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def as_int(value: object, name: str, minimum: int = 0) -> int:
    if isinstance(value, (int, torch.SymInt)):
        number: Any = value
    elif isinstance(value, SupportsIndex) and not isinstance(value, Tensor):
        number = operator.index(value)
    elif isinstance(value, Tensor) and value.is_cpu and value.numel() == 1 and not value.is_floating_point():
        number = int(value)
    else:
        raise ParametersInvalid(f"{name} must be an integer on the host, got {value!r}")
    if isinstance(value, bool) or not minimum <= number < 2**63:
        raise ParametersInvalid(f"{name} must be an integer of at least {minimum} and under 2**63, got {value!r}")
    return number


def as_ints(values: object, name: str, minimum: int = 0) -> list[int]:
    if isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise ParametersInvalid(f"{name} must be a sequence of integers, got {values!r}")
    return [as_int(value, f"each entry of {name}", minimum) for value in values]


def as_float(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise ParametersInvalid(f"{name} must be a number, got {value!r}")
    return torch.sym_float(value)


def as_share(value: object, name: str) -> float:
    share = as_float(value, name)
    if not 0 <= share <= 1:
        raise ParametersInvalid(f"{name} must be between 0 and 1, got {value}")
    return share


def as_choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ParametersInvalid(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def as_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise ParametersInvalid(f"{name} must be a bool, got {value!r}")
    return value


def as_truth(value: object, name: str) -> bool:
    """A flag that may also be None, an integer or an array's scalar. Text is refused, because "False" is true."""
    if not (value is None or isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0) or isinstance(
        value, str
    ):
        raise ParametersInvalid(f"{name} must be a bool, got {value!r}")
    return bool(value)


@runs_while_tracing
def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=3)


def warn_unknown(function: str, keywords: Mapping[str, object], known: tuple[str, ...]) -> None:
    """Servers pass options of later releases. But another library's name for a mask, say, must not be dropped."""
    for name, value in keywords.items():
        if name not in known:
            is_off = value is None or (isinstance(value, (int, float, tuple)) and value in (0, -1, (-1, -1)))
            if not is_off and [word for word in _CHANGE_THE_RESULT if word in name.split("_")]:
                raise ParametersInvalid(f"{function} has no argument {name!r}, and ignoring it would change the result")
            warnings.warn(f"{function} ignores the unknown argument {name!r}", stacklevel=3)


def softmax_scale(scale: object, query: Tensor, name: str = "scale") -> float:
    if scale is None:
        # A query with no head size is refused later, by name.
        return query.shape[-1] ** -0.5 if query.dim() > 0 and query.shape[-1] > 0 else 1.0
    number = as_float(scale, name)
    if not abs(number) < 1e38:
        raise ParametersInvalid(f"{name} must be finite in float32, got {number}")
    return number


def check_operands(operands: dict[str, Tensor], head_axis: int, may_be_fp8: bool = False) -> None:
    """The query, key and value under the caller's names. The head size is the last axis, and the batch the first."""
    (q_name, q), (k_name, k), (v_name, v) = operands.items()
    for name, x in operands.items():
        if x.dim() != 4:
            raise ParametersInvalid(f"{name} must have 4 dimensions, got shape {list(x.shape)}")
        if x.dtype != q.dtype or x.device != q.device:
            raise ParametersInvalid(
                f"{name} must be {q.dtype} on {q.device} as {q_name} is, got {x.dtype} on {x.device}"
            )
    if q.dtype not in (torch.float32, torch.float16, torch.bfloat16, *[torch.float8_e4m3fn] * may_be_fp8):
        raise ParametersInvalid(f"{q_name} must be float32, float16 or bfloat16, got {q.dtype}")
    if v.shape != k.shape:
        raise ParametersInvalid(f"{v_name} must have {k_name}'s shape, {list(k.shape)}, got {list(v.shape)}")
    kv_heads = k.shape[head_axis]
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3] or kv_heads == 0 or q.shape[head_axis] % kv_heads:
        raise ParametersInvalid(
            f"{k_name} must have {q_name}'s batch and head size, and a head count that divides {q_name}'s: "
            f"{q_name} is {list(q.shape)}, {k_name} is {list(k.shape)}"
        )


def cast_if_eligible(value: Any, dtype: torch.dtype) -> Any:
    eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return value.to(dtype) if eligible else value


def autocast_operands(*tensors: Tensor) -> list[Tensor]:
    """Casts as autocast does for attention, for wrappers that look at dtypes before they reach an operator."""
    device_type = tensors[0].device.type
    if device_type not in ("cpu", "cuda", "npu") or not torch.is_autocast_enabled(device_type):
        return list(tensors)
    return [cast_if_eligible(tensor, torch.get_autocast_dtype(device_type)) for tensor in tensors]

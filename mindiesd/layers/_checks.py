"""Checks of the modules' arguments."""

import math

from .._arguments import as_int
from ..utils import ParametersInvalid

_MAX_ELEMENTS = 2**34  # as in csrc/ops/limits.h


def check_weight_size(**sizes: object) -> None:
    if math.prod(as_int(size, name) for name, size in sizes.items()) >= _MAX_ELEMENTS:
        raise ParametersInvalid(f"a weight must have fewer than 2^34 elements, got {sizes}")


def as_switch(value: object, name: str) -> bool:
    """For a flag that also takes 0, 1 and None, as torch's modules do. Any text would be true, even "False"."""
    if isinstance(value, (str, bytes)):
        raise ParametersInvalid(f"{name} must be a bool, got {value!r}")
    return bool(value)

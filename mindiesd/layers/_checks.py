"""The size limit of the modules' weights."""

import math

from .._arguments import as_int
from ..utils import ParametersInvalid

_MAX_ELEMENTS = 2**34  # as in csrc/ops/limits.h


def check_weight_size(**sizes: object) -> None:
    if math.prod(as_int(size, name) for name, size in sizes.items()) >= _MAX_ELEMENTS:
        raise ParametersInvalid(f"a weight must have fewer than 2^34 elements, got {sizes}")

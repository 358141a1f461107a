"""Questions about sizes that may be symbolic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
DEVICES = ("cpu", "cuda", "npu")
Size = Any  # an int or a SymInt


class Value(NamedTuple):
    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(example: object) -> "Value | None":
        """None unless it is an ordinary tensor."""
        if not isinstance(example, torch.Tensor) or example.layout != torch.strided or example.is_nested:
            return None
        return Value(tuple(example.shape), example.dtype, example.device)


def example_size(size: Size) -> int | None:
    """The size in the call being compiled, or None if it depends on the data."""
    return size if isinstance(size, int) else size.node.hint


def equal(a: Size, b: Size) -> bool:
    """Where only the example says so, the compiled graph is guarded on it."""
    if statically_known_true(a == b):
        return True
    return example_size(a) is not None and example_size(a) == example_size(b) and bool(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    # The examples go first, so that shapes that differ add no guard.
    return list(map(example_size, a)) == list(map(example_size, b)) and all(map(equal, a, b))

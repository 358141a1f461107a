"""Questions about sizes that may be symbolic. None adds a guard, which would fix a size that should vary."""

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
        if example.is_conj() or example.is_neg():  # a lazy sign, which a copy would resolve
            return None
        return Value(tuple(example.shape), example.dtype, example.device)


def example_size(size: Size) -> int | None:
    """The size in the call being compiled, or None if it depends on the data."""
    return size if isinstance(size, int) else size.node.hint


def equal(a: Size, b: Size) -> bool:
    """For every call that the graph may serve."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def same_view(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """For two shapes of the same elements, where all sizes but one settle the last."""
    return len(a) == len(b) and sum(not equal(x, y) for x, y in zip(a, b, strict=True)) <= 1


def alike(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """For shapes that are broadcast together. There the example settles it, because a size of 1 is never symbolic."""
    return list(map(example_size, a)) == list(map(example_size, b)) and is_known(a)


def is_known(shape: Sequence[Size]) -> bool:
    return None not in map(example_size, shape)


def may_be_equal(a: Size, b: Size) -> bool:
    """Also if two formulas in the same symbols agree in the example, as `2 * (d // 2)` and `d` do."""
    if isinstance(a, int) or isinstance(b, int):
        return equal(a, b)
    return equal(a, b) or (alike([a], [b]) and a.node.expr.free_symbols == b.node.expr.free_symbols)

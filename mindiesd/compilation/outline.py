"""The graph that patterns see: a read-only outline of the traced one, in a small vocabulary of its own.

Its nodes are method calls that never run. Each knows its `Value` and, unless it was made up, its *origin*: the traced
node that holds it. The traced graph changes only where a fusion is applied.

    add, sub, mul (a, b)             add_scalar (x, number)                  neg, square, sqrt, rsqrt (x)
    mean, variance (x)               over the last axis, which is kept
    reshape (x)                      any chain of views that keeps the order of the elements
    part (x, interleaved, index)     the even or odd channels, or else the lower or upper half
    join (a, b, interleaved)         the inverse of part, if their widths are equal
    put (x, a, interleaved, index)   x with one part replaced
    stack (a, b, interleaved)        a join whose last two axes are not merged yet
    cat (a, b, axis)
    complex (x)                      adjacent channels as complex numbers
    pairs, unpack (z)                the inverse, before and after merging the last two axes
    rms_norm (x, weight, eps)        layer_norm (x, weight, bias, eps)
    view (x)                         any other view
    other (*inputs)                  everything else
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from .shapes import Size, Value, same_view


def value_of(node: Node) -> Value:
    return node.meta["value"]


def shape_of(node: Node) -> tuple[Size, ...]:
    return value_of(node).shape


def origin_of(node: Node) -> Node | None:
    return node.meta["origin"]


class Outline:
    def __init__(self) -> None:
        self.graph = Graph()
        self._reshapes: dict[Node, list[Node]] = {}
        self._parts: dict[tuple[Node, bool, int], Node] = {}

    def add(self, name: str, *args: Any, origin: Node | None = None, value: Value | None = None) -> Node:
        node = self.graph.call_method(name, args)
        node.meta.update(
            origin=origin, conditions=[], value=value if origin is None else Value.of(origin.meta.get("val"))
        )
        return node

    def reshape(self, x: Node, shape: tuple[Size, ...], like: Node) -> Node:
        """One node for each source and shape. The traced node `like` has all the sizes but the last."""
        source: Any = x.args[0] if x.target == "reshape" else x
        known = self._reshapes.setdefault(source, [source])
        for node in known:
            if same_view(shape_of(node), shape):
                return node
        known.append(self.add("reshape", source, value=value_of(source)._replace(shape=shape)))
        known[-1].meta["like"] = like
        return known[-1]

    def part(self, x: Node, interleaved: bool, index: int, origin: Node, conditions: list[Any]) -> Node:
        """The conditions are symbolic. They become guards if a fusion that relies on them is applied."""
        key = (x, interleaved, index)
        if key not in self._parts:
            self._parts[key] = self.add("part", *key, origin=origin)
        self._parts[key].meta["conditions"] += conditions
        return self._parts[key]

    def drop_unused(self) -> None:
        """Patterns count users, and only those that reach the output count."""
        for node in reversed(self.graph.nodes):
            if not node.users and node.op != "output":
                self.graph.erase_node(node)


def can_be_computed(node: Node) -> bool:
    return origin_of(node) is not None or node.target == "reshape"


def holds(node: Node, *dtypes: torch.dtype) -> bool:
    return node.meta["value"] is not None and value_of(node).dtype in dtypes

"""Adds nodes to a traced graph, and keeps its example values true."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._torch import FakeTensor, schema_of, to_copy, tree_leaves, unsafe_view
from .shapes import example_size, is_known

aten = torch.ops.aten
_VIEWS = (aten.view.default, unsafe_view)
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}  # by SymPy's names
_READS_STRIDES = ("strided", "sym_stride", "storage", "view_as_complex", "view.dtype", "_reshape_alias", "resize")


def example(node: Node) -> Any:
    return node.meta["val"]


def memory_order(x: Tensor) -> list[int]:
    """The axes from outermost to innermost. Those of size 1 stay where they are."""
    axes = [axis for axis in range(x.dim()) if example_size(x.shape[axis]) != 1]
    by_stride = iter(sorted(axes, key=lambda axis: -(example_size(x.stride(axis)) or 0)))
    return [next(by_stride) if axis in axes else axis for axis in range(x.dim())]


def _same_layout(a: Any, b: Any) -> bool:
    return all(
        statically_known_true(size == 1) or example_size(s) == example_size(t) is not None
        for x, y in zip(tree_leaves(a), tree_leaves(b), strict=True)
        if isinstance(x, Tensor)
        for size, s, t in zip(x.shape, x.stride(), y.stride(), strict=True)
    )


def _takes_any_layout(node: Any) -> bool:
    if node.target is operator.getitem:
        return True
    if getattr(node.target, "namespace", None) not in ("aten", "prims", "mindie", "mindiesd", "mindiesd_internal"):
        return False
    if schema_of(node.target).is_mutable or any(name in str(node.target) for name in _READS_STRIDES):
        return False
    nodes = (node, *node.all_input_nodes)
    if "unbacked_bindings" in node.meta or any("val" not in x.meta for x in nodes):
        return False
    return all(is_known(x.shape) for x in tree_leaves(list(map(example, nodes))) if isinstance(x, Tensor))


class Editor:
    """Call it under the graph's fake mode. Nodes go in before the one last given to `move_to`."""

    def __init__(self, graph: Graph, for_inductor: bool) -> None:
        self._graph, self._for_inductor = graph, for_inductor
        self._position: Node | None = None
        self._shared: dict[str, Node] = {}
        self._replaced: list[Node] = []
        inputs = graph.find_nodes(op="placeholder")
        self._symbols = {example(x).node.expr: x for x in inputs if isinstance(x.meta.get("val"), torch.SymInt)}

    def move_to(self, node: Node) -> None:
        """Only forwards, because shared nodes must precede their later users."""
        self._position = node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        assert self._position is not None
        with self._graph.inserting_before(self._position):
            node = self._graph.call_function(target, args, kwargs)
        node.meta["val"] = target(*map_arg(args, example), **kwargs)
        if "stack_trace" in self._position.meta:
            node.meta["stack_trace"] = self._position.meta["stack_trace"]
        return node

    def shared(self, target: Any, *args: Any) -> Node:
        """Computed once per graph: every layer has the same rotary tables."""
        key = repr((target, args))
        if key not in self._shared:
            self._shared[key] = self.call(target, *args)
        return self._shared[key]

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if example(x).dtype == dtype:
            return x
        if self._for_inductor:
            return self.call(torch.ops.prims.convert_element_type.default, x, dtype)
        return self.call(to_copy, x, dtype=dtype)

    def with_rank(self, x: Node, rank: int) -> Node:
        return x if example(x).dim() >= rank else self.with_rank(self.shared(aten.unsqueeze.default, x, 0), rank)

    def reshape(self, x: Node, like: Node, rank: int) -> Node:
        """To `like`'s leading sizes, and one last axis for the rest."""
        return self.shared(aten.reshape.default, x, [*(self._size(like, axis) for axis in range(rank - 1)), -1])

    def _size(self, x: Node, axis: int) -> Any:
        size = example(x).shape[axis]
        if isinstance(size, int):
            return size
        if self._follows_from_inputs(size.node.expr):
            return self._evaluate(size.node.expr)
        return self.shared(aten.sym_size.int, x, axis)

    def _follows_from_inputs(self, size: Any) -> bool:
        if size.is_Integer or size in self._symbols:
            return True
        return type(size).__name__ in _ARITHMETIC and all(map(self._follows_from_inputs, size.args))

    def _evaluate(self, size: Any) -> Any:
        if size.is_Integer or size in self._symbols:
            return int(size) if size.is_Integer else self._symbols[size]
        return reduce(partial(self.call, _ARITHMETIC[type(size).__name__]), map(self._evaluate, size.args))

    def take_sizes_from_inputs(self) -> None:
        """A tensor that a fusion makes needless would still be computed, only to be asked its size."""
        for node in self._graph.find_nodes(op="call_function", target=aten.sym_size.int):
            size = node.meta.get("val")
            formula: Any = size.node.expr if isinstance(size, torch.SymInt) else None
            if formula is not None and formula.free_symbols and self._follows_from_inputs(formula):
                self.move_to(node)
                node.replace_all_uses_with(self._evaluate(formula))
                self._graph.erase_node(node)

    def permute(self, x: Node, order: Sequence[int], back: bool = False) -> Node:
        order = sorted(range(len(order)), key=order.__getitem__) if back else list(order)
        return x if order == sorted(order) else self.call(aten.permute.default, x, order)

    def replace(self, old: Node, new: Node) -> Node:
        """Copies `new` into `old`'s layout only if something would notice the difference."""
        if not self._accept_layout(old, example(new)):
            order = memory_order(example(old))
            copied = self.call(aten.clone.default, self.permute(new, order), memory_format=torch.contiguous_format)
            new = self.permute(copied, order, back=True)
        old.replace_all_uses_with(new)
        self._replaced.append(old)
        return new

    def _accept_layout(self, start: Node, value: FakeTensor) -> bool:
        if _same_layout(value, example(start)):
            return True
        changed: dict[Node, Any] = {start: value}
        waiting, reshapes = set(start.users), []
        while waiting:
            node: Any = min(waiting)
            waiting.remove(node)
            if not _takes_any_layout(node):
                return False
            if node.target in _VIEWS:
                reshapes.append(node)
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: changed.get(x, example(x)))
            result = (aten.reshape.default if node.target in _VIEWS else node.target)(*args, **kwargs)
            if not _same_layout(result, example(node)):
                changed[node] = result
                waiting.update(node.users)
        for node in reshapes:
            node.target = aten.reshape.default
        for node, result in changed.items():
            node.meta["val"] = result
        return True

    def erase_replaced(self) -> None:
        """With whatever only they used."""
        candidates = set(self._replaced)
        for node in reversed(self._graph.nodes):
            is_dead_item = node.target is operator.getitem
            if (node in candidates or is_dead_item) and not node.users and not node.is_impure():
                candidates.update(node.all_input_nodes)
                self._graph.erase_node(node)

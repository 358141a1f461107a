"""Turns a traced ATen graph into an outline. This is the only place that knows how torch versions spell things."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .._torch import schema_of, writes
from .outline import Outline, holds, origin_of, shape_of, value_of
from .shapes import FLOATS, Value, alike, equal, may_be_equal, same_shape, same_view

Rule = Callable[..., Node | None]
_RULES: dict[str, Rule] = {}


class _Part(NamedTuple):
    interleaved: bool
    position: int
    conditions: list[Any]


def _spelled(*operators: str) -> Callable[[Rule], Rule]:
    """A rule gets the traced node and its arguments, in the schema's order. It returns None to leave the node alone."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _arguments(node: Any) -> list[Any]:
    rest = schema_of(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _example(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _is_tensor(argument: Any) -> bool:
    return Value.of(_example(argument)) is not None


def _is_number(node: Node) -> bool:
    return isinstance(_example(node), (int, float, torch.SymInt, torch.SymFloat))


def _shape(node: Node) -> tuple[Any, ...]:
    return tuple(_example(node).shape)


def _from_end(axis: int, node: Node) -> int:
    return axis if axis < 0 else axis - len(_shape(node))


def outline_of(graph: Graph) -> Outline:
    return _Normaliser().run(graph)


class _Normaliser:
    def __init__(self) -> None:
        self.outline = Outline()
        self.twins: dict[Node, Node] = {}
        self.views: dict[str, Node] = {}
        self.sole_holders: set[Node] = set()  # traced nodes through which alone their twin's value is reached

    def run(self, graph: Graph) -> Outline:
        has_mutated = False
        for node in graph.nodes:
            # A fused operator reads its inputs later than the steps it replaces, so nothing after a write is matched.
            has_mutated |= writes(node.target)
            twin = self.twins[node] = (not has_mutated and self._by_rule(node)) or self._other(node)
            if origin_of(twin) == node and twin.target not in ("reshape", "part", "view"):  # those are shared
                self.sole_holders.add(node)
        self.outline.graph.output([self.twins[node] for node in graph.nodes if not node.users])
        self.outline.drop_unused()
        return self.outline

    def _by_rule(self, node: Any) -> Node | None:
        if node.op != "call_function" or not _is_tensor(node):
            return None
        source, item = (node.args[0], node.args[1:]) if node.target is operator.getitem else (node, ())
        rule = _RULES.get(str(source.target) + ("[]" if item else ""))
        if rule is None or not all(_is_tensor(x) or _is_number(x) for x in source.all_input_nodes):
            return None
        return rule(self, node, *item, *_arguments(source))

    def _other(self, node: Node) -> Node:
        if not getattr(node.target, "is_view", False):
            return self._add("other", node, *node.all_input_nodes)
        key = repr((node.target, node.args, node.kwargs))  # a table that is sliced anew for each use is one table
        if key not in self.views:
            self.views[key] = self._add("view", node, *node.all_input_nodes)
        return self.views[key]

    def _add(self, name: str, node: Node, *args: Any) -> Node:
        return self.outline.add(name, *(self.twins[x] if isinstance(x, Node) else x for x in args), origin=node)

    # Casts and no-ops

    @_spelled(
        *("aten._to_copy.default", "prims.convert_element_type.default"),
        *("npu.npu_dtype_cast.default", "npu._npu_dtype_cast.default"),
        *("aten.clone.default", "aten.alias.default", "aten.detach.default", "aten.expand.default"),
    )
    def _same_elements(self, node: Node, x: Node, *_: Any) -> Node | None:
        is_same = _is_tensor(x) and _example(x).device == _example(node).device and alike(_shape(x), _shape(node))
        return self._pass_through(node, x) if is_same else None

    def _pass_through(self, node: Node, x: Node) -> Node | None:
        twin, dtype = self.twins[x], _example(node).dtype
        is_sole = x in self.sole_holders and len(x.users) == 1
        if dtype != value_of(twin).dtype and not (dtype == torch.float32 and holds(twin, *FLOATS)):
            if not (is_sole and dtype in FLOATS and holds(twin, *FLOATS)):
                return None
            # The rounding becomes part of the step before it, so a fusion that ends there ends in eager's dtype.
            twin.meta.update(origin=node, value=Value.of(_example(node)))
        if is_sole:
            self.sole_holders.add(node)
        return twin

    @_spelled("aten.copy.default")
    def _copy(self, node: Node, target: Node, x: Node, *_: Any) -> Node | None:
        return self._same_elements(node, x)

    # Views

    @_spelled(
        *("aten.view.default", "aten._unsafe_view.default", "aten.reshape.default"),
        *("aten.unsqueeze.default", "aten.squeeze.default", "aten.squeeze.dim", "aten.squeeze.dims"),
    )
    def _reshape(self, node: Node, x: Node, *_: Any) -> Node | None:
        twin: Any = self.twins[x]
        shape = _shape(node)
        if same_view(_shape(x), shape):
            return self._pass_through(node, x)
        if not shape:
            return None
        if twin.target in ("stack", "pairs") and same_shape(shape[:-1], shape_of(twin)[:-2]):
            return self.outline.add("join" if twin.target == "stack" else "unpack", *twin.args, origin=node)
        if twin.target == "add_scalar":  # so that (1 + x)[:, None] reads as 1 + x[:, None]
            inner = self.outline.reshape(twin.args[0], shape, node)
            return self.outline.add("add_scalar", inner, twin.args[1], origin=node)
        reshaped = self.outline.reshape(twin, shape, node)
        if reshaped.meta.get("like") is node and _example(node).dtype == value_of(reshaped).dtype:
            reshaped.meta["origin"] = node
        return reshaped

    def _merged(self, x: Node) -> Node:
        *leading, rows, columns = _shape(x)
        return self.outline.reshape(self.twins[x], (*leading, rows * columns), x)

    def _which_part(self, whole: Node, part: Node, axis: int, start: Any, step: Any) -> _Part | None:
        start, step, size = 0 if start is None else _example(start), _example(step), _shape(part)[-1]
        if _from_end(axis, whole) != -1 or not may_be_equal(2 * size, _shape(whole)[-1]):
            return None
        for interleaved, index, first in (True, 0, 0), (True, 1, 1), (False, 0, 0), (False, 1, size), (False, 1, -size):
            if equal(step, 2 if interleaved else 1) and may_be_equal(start, first):
                return _Part(interleaved, index, [2 * size == _shape(whole)[-1], start == first])
        return None

    @_spelled("aten.slice.Tensor")
    def _slice(self, node: Node, x: Node, axis: int, start: Any, end: Any, step: Any) -> Node | None:
        if start in (0, None) and step == 1 and (end is None or end == 2**63 - 1):
            return self._same_elements(node, x)
        which = self._which_part(x, node, axis, start, step)
        return which and self.outline.part(self.twins[x], which.interleaved, which.position, node, which.conditions)

    @_spelled("aten.split.Tensor[]", "aten.split_with_sizes.default[]")
    def _split(self, node: Any, index: int, x: Node, sizes: Any, axis: int) -> Node | None:
        halves = len(_example(node.args[0])) == 2 and self._which_part(x, node, axis, 0, 1)
        return self.outline.part(self.twins[x], False, index % 2, node, halves.conditions) if halves else None

    @_spelled("aten.select.int")
    def _select(self, node: Node, x: Node, axis: int, index: Any) -> Node | None:
        axis = _from_end(axis, x)
        if len(_shape(x)) < 2 or axis < -2 or not isinstance(index, int) or not equal(_shape(x)[axis], 2):
            return None
        return self.outline.part(self._merged(x), axis == -1, index % 2, node, [])

    @_spelled("aten.unbind.int[]")
    def _unbind(self, node: Node, index: int, x: Node, axis: int) -> Node | None:
        return self._select(node, x, axis, index)

    @_spelled("aten.slice_scatter.default")
    def _put(self, node: Node, x: Node, part: Node, axis: int, start: Any, end: Any, step: Any) -> Node | None:
        if not (which := self._which_part(x, part, axis, start, step)):
            return None
        (interleaved, index, _), before = which, self.twins[x]
        if before.target == "put" and before.args[2:] == (interleaved, 1 - index):
            parts = (before.args[1], self.twins[part])
            return self.outline.add("join", *(parts if index else parts[::-1]), interleaved, origin=node)
        return self._add("put", node, x, part, interleaved, index)

    @_spelled("aten.stack.default")
    def _stack(self, node: Node, parts: list[Node], axis: int) -> Node | None:
        axis = _from_end(axis, node)
        return self._add("stack", node, *parts, axis == -1) if len(parts) == 2 and axis >= -2 else None

    @_spelled("aten.cat.default")
    def _cat(self, node: Node, parts: list[Node], axis: int) -> Node | None:
        if len(parts) != 2 or any(len(_shape(part)) != len(_shape(node)) for part in parts):
            return None
        axis, first = _from_end(axis, node), list(_shape(parts[0]))
        if axis < -2:
            return self._add("cat", node, *parts, axis)
        sources: list[Any] = [self.twins[part].args[0] for part in parts if self.twins[part].target == "reshape"]
        are_slices = equal(first.pop(axis), 1) and equal(_shape(node)[axis], 2)
        if are_slices and [same_view(shape_of(x), first) for x in sources] == [True, True]:
            return self.outline.add("stack", *sources, axis == -1, origin=node)
        return self._add("join", node, *parts, False) if axis == -1 else None

    @_spelled("aten.view_as_complex.default")
    def _complex(self, node: Node, x: Node) -> Node | None:
        return self.outline.add("complex", self._merged(x), origin=node) if _shape(node) else None

    @_spelled("aten.view_as_real.default")
    def _pairs(self, node: Node, z: Node) -> Node | None:
        return self._add("pairs", node, z) if _shape(z) else None

    # Arithmetic

    def _binary(self, name: str, node: Node, a: Any, b: Any) -> Node | None:
        if _is_tensor(a) and _is_tensor(b):
            squares = name == "mul" and self.twins[a] is self.twins[b]
            return self._add("square", node, a) if squares else self._add(name, node, a, b)
        if name == "mul" and _is_tensor(a) and type(b) in (int, float) and b == 1:  # as 1 / x is traced
            return self._same_elements(node, a)
        adds_a_number = name == "add" and _is_tensor(a) and type(b) in (int, float)
        return self._add("add_scalar", node, a, b) if adds_a_number else None

    @_spelled("aten.add.Tensor", "aten.add.Scalar", "aten.sub.Tensor", "aten.mul.Tensor")
    def _arithmetic(self, node: Node, a: Any, b: Any, alpha: Any = 1) -> Node | None:
        return self._binary(str(node.target).split(".")[1], node, a, b) if alpha == 1 else None

    @_spelled("aten.addcmul.default")
    def _addcmul(self, node: Node, a: Node, b: Node, c: Node, factor: Any) -> Node | None:
        if factor != 1 or not any(alike(_shape(x), _shape(node)) for x in (b, c)):
            return None
        product = self.outline.add("mul", self.twins[b], self.twins[c], value=Value.of(_example(node)))
        return self.outline.add("add", self.twins[a], product, origin=node)

    @_spelled("aten.neg.default", "aten.sqrt.default", "aten.rsqrt.default")
    def _unary(self, node: Node, x: Node) -> Node | None:
        return self._add(str(node.target).split(".")[1], node, x)

    @_spelled("aten.pow.Tensor_Scalar")
    def _power(self, node: Node, x: Node, exponent: Any) -> Node | None:
        name = {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(exponent)
        return self._add(name, node, x) if name else None

    @_spelled("aten.div.Tensor")
    def _divide(self, node: Node, a: Any, b: Any) -> Node | None:
        if not (_is_tensor(a) and _is_tensor(b) and self.twins[b].target == "sqrt"):
            return None
        inverse = self.outline.add("rsqrt", *self.twins[b].args, value=value_of(self.twins[b]))
        return self.outline.add("mul", self.twins[a], inverse, origin=node)

    @_spelled("aten.reciprocal.default")
    def _reciprocal(self, node: Node, x: Node) -> Node | None:
        return self.outline.add("rsqrt", *self.twins[x].args, origin=node) if self.twins[x].target == "sqrt" else None

    def _statistic(self, name: str, node: Node, x: Node, axes: Any, keeps_axis: bool) -> Node | None:
        along_rows = keeps_axis and _shape(x) and [_from_end(axis, x) for axis in axes or ()] == [-1]
        return self._add(name, node, x) if along_rows and _example(node).dtype in FLOATS else None

    @_spelled("aten.mean.dim")
    def _mean(self, node: Node, x: Node, axes: Any, keeps_axis: bool, dtype: Any) -> Node | None:
        return self._statistic("mean", node, x, axes, keeps_axis)

    @_spelled("aten.var.correction")
    def _variance(self, node: Node, x: Node, axes: Any, correction: Any, keeps_axis: bool) -> Node | None:
        return self._statistic("variance", node, x, axes, keeps_axis) if correction == 0 else None

    @_spelled("aten.var_mean.correction[]")
    def _var_mean(self, node: Node, index: int, x: Node, axes: Any, correction: Any, keeps_axis: bool) -> Node | None:
        if index == 0:
            return self._variance(node, x, axes, correction, keeps_axis)
        return self._statistic("mean", node, x, axes, keeps_axis)

    # Norms that arrive whole

    def _norm(self, name: str, node: Any, index: int, x: Node, *parameters: Any) -> Node | None:
        statistics_are_used = any(user.users for user in node.args[0].users if user is not node)
        if index != 0 or statistics_are_used or type(parameters[-1]) not in (int, float):
            return None
        return self._add(name, node, x, *parameters)

    @_spelled("aten.native_layer_norm.default[]")
    def _layer_norm(self, node: Node, index: int, x: Node, shape: Any, *parameters: Any) -> Node | None:
        return self._norm("layer_norm", node, index, x, *parameters) if len(shape) == 1 else None

    @_spelled("aten._fused_rms_norm.default[]")
    def _rms_norm(self, node: Node, index: int, x: Node, shape: Any, *parameters: Any) -> Node | None:
        return self._norm("rms_norm", node, index, x, *parameters) if len(shape) == 1 else None

    @_spelled("npu.npu_rms_norm.default[]")
    def _npu_rms_norm(self, node: Node, index: int, x: Node, weight: Node, eps: Any) -> Node | None:
        return self._norm("rms_norm", node, index, x, weight, eps) if len(_shape(weight)) == 1 else None

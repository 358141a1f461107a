"""Puts operators into the traced graph where its outline matched."""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .._registry.fused_layers import HALF, INTERLEAVE
from .._torch import detect_fake_mode, without_autocast
from .editor import Editor, aten, example, memory_order
from .joint_attention import Joint, find_joints
from .normalise import outline_of
from .outline import origin_of, shape_of, value_of
from .patterns import Rope, collapse_matches, operator_can_run
from .policy import Policy

_ops = torch.ops.mindiesd
_SINGLE_OPERATORS = ("rms_norm", "adaln", "rope", "residual_gate_add")


def fuse(module: GraphModule, policy: Policy, for_inductor: bool) -> None:
    editor = Editor(module.graph, for_inductor)
    editor.take_sizes_from_inputs()
    edits = _plan(module.graph, policy, _Rewriter(editor))
    fake_mode: Any = detect_fake_mode([example(node) for node in edits]) or nullcontext()
    with fake_mode, torch.no_grad(), without_autocast():
        for position in sorted(edits):
            editor.move_to(position)
            edits[position]()
    editor.erase_replaced()
    module.graph.lint()
    module.recompile()


def _plan(graph: Graph, policy: Policy, rewriter: "_Rewriter") -> dict[Node, Callable[[], None]]:
    """Each edit, under the traced node before which it goes."""
    outline = outline_of(graph)
    collapse_matches(outline)
    edits: dict[Node, Callable[[], None]] = {}
    for joint in list(find_joints(outline)):
        if policy.accepts("norm_rope_concat", value_of(joint.query.result)):
            edits[max(map(_origin, joint.results))] = partial(rewriter.joint, joint, joint.value.args[:2])
            _guard(joint.query.conditions + joint.key.conditions)
            inputs = _inputs_of(joint)
            for result in joint.results:  # so that the steps it covers drop out
                result.target, result.args = "other", inputs
    outline.drop_unused()
    for node in outline.graph.nodes:
        if _is_operator(node) and policy.accepts(node.target, value_of(node)):
            _guard(node.meta["conditions"])
            edits[_origin(node)] = partial(rewriter.single, node)
    return edits


def _guard(conditions: list[Any]) -> None:
    """Asking makes the compiled graph check them on every call."""
    for condition in conditions:
        bool(condition)


def _origin(node: Node) -> Any:
    return origin_of(node)


def _inputs_of(joint: Joint) -> tuple[Any, ...]:
    operands = [x for stream in joint[:2] for norm in stream.norms for x in norm[:3]]
    return (*operands, *(table for rope in joint.query.ropes for table in rope[1:3]), *joint.value.all_input_nodes)


def _is_operator(node: Any) -> bool:
    if node.target == "rms_norm":  # it may have arrived whole, unchecked
        return operator_can_run(node, node.args[0], node.args[2], weight=node.args[1])
    return node.target in _SINGLE_OPERATORS


class _Rewriter:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor

    def _traced(self, node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        if origin_of(node) is None:
            return self.editor.reshape(self._traced(node.args[0]), node.meta["like"], len(shape_of(node)))
        return origin_of(node)

    def _replace(self, node: Node, new: Node) -> None:
        node.meta["origin"] = self.editor.replace(_origin(node), new)

    def _tables(self, rope: Rope, rank: int) -> list[Node]:
        """The cosines and the sines, at full width."""
        shared, tables = self.editor.shared, []
        for index, table in enumerate(map(self._traced, (rope.cos, rope.sin))):
            if example(table).is_complex():
                table = shared(aten.select.int, shared(aten.view_as_real.default, table), -1, index)
            if rope.half_width and rope.interleaved:
                pairs = shared(aten.cat.default, [shared(aten.unsqueeze.default, table, -1)] * 2, -1)
                table = self.editor.reshape(pairs, table, example(table).dim())
            elif rope.half_width:
                table = shared(aten.cat.default, [table] * 2, -1)
            tables.append(self.editor.with_rank(table, rank))
        return tables

    def single(self, node: Any) -> None:
        editor, result = self.editor, example(_origin(node))
        rest: list[Any]
        if node.target == "rope":
            rope = Rope(*node.args)
            x, rest = (
                self._traced(rope.x),
                [*self._tables(rope, result.dim()), INTERLEAVE if rope.interleaved else HALF],
            )
        else:
            x, *rest = map(self._traced, node.args)
        broadcast = 0 if node.target == "rms_norm" else 2  # operands after x
        # Operators round to x's dtype, which must not be narrower than eager's result.
        x = editor.cast(x, torch.promote_types(example(x).dtype, result.dtype))
        # They write contiguously, so their axes are put in the order that eager's result has in memory.
        order = memory_order(result)
        order = order if order[-1] == max(order) else sorted(order)
        operands = [editor.permute(editor.with_rank(y, result.dim()), order) for y in (x, *rest[:broadcast])]
        fused = editor.call(getattr(_ops, node.target).default, *operands, *rest[broadcast:])
        self._replace(node, editor.cast(editor.permute(fused, order, back=True), result.dtype))

    def joint(self, joint: Joint, values: tuple[Any, ...]) -> None:
        editor, (query, key, _) = self.editor, joint
        streams = [x for part in range(2) for x in (query.norms[part].x, key.norms[part].x, values[part])]
        parameters = [x for part in range(2) for stream in (query, key) for x in stream.norms[part][1:3]]
        pieces = [
            [editor.shared(aten.squeeze.dims, table, [0, 2]) for table in self._tables(rope, 4)] for rope in query.ropes
        ]
        cos, sin = (editor.shared(aten.cat.default, list(t), 0) if t[1:] else t[0] for t in zip(*pieces, strict=True))
        dtype = value_of(joint.value).dtype
        fused = editor.call(
            _ops.norm_rope_concat.default,
            *(editor.cast(self._traced(x), dtype) for x in streams),
            *map(self._traced, parameters),
            *(sin, cos, query.norms[0].type, query.norms[1].type, 1 if query.ropes[0].interleaved else 2),
            *(0, float(query.norms[0].eps)),
        )
        for index, result in enumerate(joint.results):
            self._replace(result, editor.permute(editor.call(operator.getitem, fused, index), (0, 2, 1, 3)))

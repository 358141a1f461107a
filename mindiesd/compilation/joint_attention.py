"""Finds the queries, keys and values that `norm_rope_concat` can prepare together. All are BSND."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from .outline import Outline, can_be_computed, holds, origin_of, shape_of, value_of
from .patterns import Rope, form, matches, operator_can_run
from .shapes import alike, equal, same_shape

_TOKENS = -3


class Norm(NamedTuple):
    x: Node
    weight: Node | None
    bias: Node | None
    eps: float
    type: int  # as the operator numbers them


class Stream(NamedTuple):
    """A query or a key."""

    result: Node
    norms: tuple[Norm, ...]  # of the two parts, in order
    ropes: tuple[Rope, ...]  # their tables, end to end, cover the leading tokens
    conditions: list[Any]


class Joint(NamedTuple):
    query: Stream
    key: Stream
    value: Node

    @property
    def results(self) -> tuple[Node, Node, Node]:
        return self.query.result, self.key.result, self.value


def _rotated(x: Any, name: str) -> list[Any]:
    return form("rope", x, *(f"{name}_{field}".upper() for field in Rope._fields[1:]))


_SPELLINGS = (
    _rotated(form("cat", "FIRST", "SECOND", _TOKENS), "a"),  # FLUX
    form("cat", _rotated("FIRST", "a"), _rotated("SECOND", "b"), _TOKENS),  # Qwen-Image
    form("cat", _rotated("FIRST", "a"), "SECOND", _TOKENS),  # HunyuanVideo
)


def _norm(node: Any) -> Norm | None:
    if node.target not in ("rms_norm", "layer_norm") or len(node.users) != 1:
        return None
    x, weight, *_, eps = node.args
    bias = node.args[2] if node.target == "layer_norm" else None
    if not operator_can_run(node, x, eps, weight=weight, bias=bias):
        return None
    if node.target == "rms_norm":
        return Norm(x, weight, None, eps, 3 if weight is None else 4)
    return Norm(x, weight, bias, eps, 1 if weight is None else 2) if (weight is None) == (bias is None) else None


def _has_a_row_per_token(rope: Rope) -> bool:
    return alike((1, 1, 1, *shape_of(rope.cos))[-4:-1], (1, shape_of(rope.x)[_TOKENS], 1))


def _stream(node: Node) -> Stream | None:
    for match in itertools.chain.from_iterable(matches(spellings, node) for spellings in _SPELLINGS):
        parts = match.kwargs["first"], match.kwargs["second"]
        rope_nodes: list[Any] = [node] if node.target == "rope" else [x for x in node.args[:2] if x not in parts]
        ropes = tuple(Rope(*rope.args) for rope in rope_nodes)
        norms = tuple(norm for norm in map(_norm, parts) if norm and holds(norm.x, value_of(node).dtype))
        fits = len(norms) == 2 and len(shape_of(node)) == 4 and all(map(_has_a_row_per_token, ropes))
        if fits and ropes[0].interleaved == ropes[-1].interleaved and norms[0].eps == norms[1].eps:
            return Stream(node, norms, ropes, [each for rope in rope_nodes for each in rope.meta["conditions"]])
    return None


def _settings(stream: Stream) -> tuple[Any, ...]:
    """What a query and its key must share."""
    return value_of(stream.result).dtype, [norm[3:] for norm in stream.norms], [rope[1:] for rope in stream.ropes]


def _goes_with(value: Any, query: Stream, key: Stream) -> bool:
    q_shape, k_shape, dtype = shape_of(query.result), shape_of(key.result), value_of(key.result).dtype
    return (
        value not in (query.result, key.result)
        and value_of(value).device == value_of(key.result).device
        and all(equal(q_shape[axis], k_shape[axis]) for axis in (0, 3))
        and all(holds(x, dtype) and can_be_computed(x) for x in (value, *value.args[:2]))
        and all(same_shape(shape_of(x), shape_of(norm.x)) for x, norm in zip(value.args[:2], key.norms, strict=True))
    )


def _is_unused_until_complete(joint: Joint) -> bool:
    origins: list[Any] = [origin_of(result) for result in joint.results]
    return all(user > max(origins) for origin in origins for user in origin.users)


def find_joints(outline: Outline) -> Iterator[Joint]:
    """Any concatenation of the right shapes would do as the value, since the operator only copies it."""
    streams = [stream for node in outline.graph.nodes if (stream := _stream(node))]
    taken = {x for stream in streams for x in (stream.result, *stream.result.all_input_nodes)}
    values = [x for x in outline.graph.nodes if x.target == "cat" and x.args[2] == _TOKENS and x not in taken]
    joined = None
    for pair in itertools.pairwise(streams):
        if pair[0] is joined or _settings(pair[0]) != _settings(pair[1]):
            continue
        joints = (Joint(query, key, value) for query, key in (pair, pair[::-1]) for value in values)
        joint = next((j for j in joints if _is_unused_until_complete(j) and _goes_with(j.value, *j[:2])), None)
        if joint:
            values.remove(joint.value)
            joined = pair[1]
            yield joint

"""The subgraphs that single operators compute. Each match collapses into one node of the outline."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._torch import MULTIPLE, CallMethod, KeywordArg, PatternExpr, is_match
from .outline import Outline, can_be_computed, holds, origin_of, shape_of, value_of
from .shapes import DEVICES, FLOATS, alike, example_size, is_known

Spellings = list[Any]  # equivalent patterns


def form(name: str, *args: Any, shared: bool = False) -> Spellings:
    """Every order of the operands of sums and products. Unless `shared`, nothing outside may use the result.

    A capitalised string captures an argument, under its name in lower case.
    """
    options = [a if isinstance(a, list) else [KeywordArg(a.lower()) if isinstance(a, str) else a] for a in args]
    orders = [options, options[::-1]] if name in ("add", "mul") else [options]
    users: Any = MULTIPLE if shared else 1
    return [CallMethod(name, *operands, _users=users) for order in orders for operands in itertools.product(*order)]


def matches(spellings: list[PatternExpr], node: Node) -> Iterator[Any]:
    if node.target in spellings[0].fns:
        yield from (match for pattern in spellings if is_match(match := pattern.match(node)))


class Rope(NamedTuple):
    """The arguments of a `rope` node."""

    x: Node
    cos: Node
    sin: Node
    interleaved: bool
    half_width: bool  # one entry per pair of channels. A complex table is both `cos` and `sin`.


def _fills(x: Node, result: Node) -> bool:
    """The operand is not broadcast."""
    return alike(shape_of(x), shape_of(result))


def _spans_rows(operand: Node, x: Node) -> bool:
    return alike(shape_of(operand)[-1:], shape_of(x)[-1:])


def _is_row(operand: Node, x: Node) -> bool:
    return alike(shape_of(operand), shape_of(x)[-1:])


def _rope(node: Node, x: Node, cos: Node, sin: Node, interleaved: bool, half_width: bool) -> Rope | None:
    if not shape_of(cos) or not alike(shape_of(cos), shape_of(sin)):
        return None
    fits = alike([shape_of(cos)[-1] * (2 if half_width else 1)], shape_of(x)[-1:])
    return Rope(x, cos, sin, interleaved, half_width) if fits else None


def _real_rope(half_width: bool) -> Callable[..., Rope | None]:
    def arguments(node: Node, x: Node, cos: Node, sin: Node, interleaved: bool) -> Rope | None:
        return (
            _rope(node, x, cos, sin, interleaved, half_width) if holds(cos, *FLOATS) and holds(sin, *FLOATS) else None
        )

    return arguments


def _complex_rope(node: Node, x: Node, table: Node) -> Rope | None:
    return _rope(node, x, table, table, True, True) if holds(table, torch.complex64) else None


def _adaln(node: Node, x: Node, weight: Any, bias: Any, eps: float, scale: Node, shift: Node) -> tuple[Any, ...] | None:
    fits = len(shape_of(x)) >= 2 and _spans_rows(scale, x) and _spans_rows(shift, x)
    return (x, scale, shift, weight, bias, eps) if fits else None


class _Rule(NamedTuple):
    name: str
    spellings: Spellings
    arguments: Callable[..., tuple[Any, ...] | None]  # of the new node, from the captures; None refuses the match


def _inverse_root(statistic: Spellings) -> Spellings:
    return form("rsqrt", form("add_scalar", statistic, "EPS"))


def _part(index: int) -> Spellings:
    return form("part", "X", "INTERLEAVED", index, shared=True)


_ROTATED = form("join", form("neg", _part(1)), _part(0), "INTERLEAVED")
_MODULATED = form("mul", form("layer_norm", "X", "WEIGHT", "BIAS", "EPS"), form("add_scalar", "SCALE", 1, shared=True))
_ADALN = _Rule("adaln", form("add", _MODULATED, "SHIFT"), _adaln)

# In order: a norm grows a step at a time, and `x + y * gate` also fits the ends of RoPE and AdaLN.
_RULES = (
    _Rule(
        "rms_norm",
        form("mul", "X", _inverse_root(form("mean", form("square", "X")))),
        lambda node, x, eps: (x, None, eps),
    ),
    _Rule(
        "rms_norm",
        form("mul", form("rms_norm", "X", None, "EPS"), "WEIGHT"),
        lambda node, x, eps, weight: (x, weight, eps) if _is_row(weight, x) else None,
    ),
    _Rule(
        "rms_norm",
        form("mul", form("mul", "X", "WEIGHT"), _inverse_root(form("mean", form("square", "X")))),
        lambda node, x, eps, weight: (x, weight, eps) if _is_row(weight, x) else None,
    ),
    _Rule(
        "layer_norm",
        form("mul", form("sub", "X", form("mean", "X")), _inverse_root(form("variance", "X"))),
        lambda node, x, eps: (x, None, None, eps),
    ),
    _ADALN,  # before one row of 1 + scale is taken for a weight
    _Rule(
        "layer_norm",
        form("mul", form("layer_norm", "X", None, None, "EPS"), "WEIGHT"),
        lambda node, x, eps, weight: (x, weight, None, eps) if _is_row(weight, x) else None,
    ),
    _Rule(
        "layer_norm",
        form("add", form("layer_norm", "X", "WEIGHT", None, "EPS"), "BIAS"),
        lambda node, x, weight, eps, bias: (x, weight, bias, eps) if _is_row(bias, x) else None,
    ),
    _ADALN,
    _Rule("rope", form("add", form("mul", "X", "COS"), form("mul", _ROTATED, "SIN")), _real_rope(half_width=False)),
    _Rule(
        "rope",
        form(
            "join",
            form("sub", form("mul", _part(0), "COS"), form("mul", _part(1), "SIN")),
            form("add", form("mul", _part(0), "SIN"), form("mul", _part(1), "COS")),
            "INTERLEAVED",
        ),
        _real_rope(half_width=True),
    ),
    _Rule("rope", form("unpack", form("mul", form("complex", "X"), "TABLE")), _complex_rope),
    _Rule(
        "residual_gate_add",
        form("add", "X", form("mul", "Y", "GATE")),
        lambda node, x, y, gate: (x, y, gate) if _fills(y, node) and _spans_rows(gate, x) else None,
    ),
)


def operator_can_run(node: Node, x: Node, eps: float = 0.0, **operands: Any) -> bool:
    """What every operator asks of its result, its first argument and the rest."""
    result = value_of(node)
    if origin_of(node) is None or result.dtype not in FLOATS or result.device.type not in DEVICES:
        return False
    if (
        not result.shape
        or not is_known(result.shape)
        or 0 in map(example_size, result.shape)
        or not 0 <= eps < math.inf
    ):
        return False
    tensors = {name: operand for name, operand in {"x": x, **operands}.items() if isinstance(operand, Node)}
    return _fills(x, node) and all(
        can_be_computed(operand)
        and holds(operand, *((torch.complex64,) if name == "table" else FLOATS))
        and value_of(operand).device == result.device
        for name, operand in tensors.items()
    )


def collapse_matches(outline: Outline) -> None:
    for rule in _RULES:
        for node in outline.graph.nodes:
            for match in matches(rule.spellings, node):
                if operator_can_run(node, **match.kwargs) and (arguments := rule.arguments(node, **match.kwargs)):
                    node.meta["conditions"] = [each for step in match.nodes for each in step.meta["conditions"]]
                    node.target, node.args = rule.name, tuple(arguments)
                    break
        outline.drop_unused()

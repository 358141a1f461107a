"""Edits to Dynamo's graph, which come before gradients are derived from it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from .._torch import CallFunction, KeywordArg, is_match
from .policy import Policy
from .shapes import DEVICES, FLOATS, Value, equal

_TANH_GELU = CallFunction(F.gelu, KeywordArg("x"), approximate="tanh")


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else None


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).rstrip("_")


def _keeps_rows(example: Any) -> bool:
    """It is shaped as a statistic of each row."""
    return isinstance(example, torch.Tensor) and example.dim() > 1 and equal(example.shape[-1], 1)


def fix_epsilons(module: GraphModule) -> None:
    """With dynamic shapes Dynamo passes a module's floats in as tensors, and our operators need a constant."""
    for node in module.graph.nodes:
        if _name(node) in ("add", "iadd") and any(_name(user) in ("rsqrt", "sqrt", "pow") for user in node.users):
            if not any(_keeps_rows(_example(x)) for x in node.all_input_nodes):
                continue
            for number in map(_example, node.all_input_nodes):
                if isinstance(number, torch.SymFloat) and number.node.has_hint():
                    float(number)  # guards on the value


def use_fast_gelu(module: GraphModule, policy: Policy) -> None:
    """It is another function, so it must bring its own gradient."""
    for node in module.graph.find_nodes(op="call_function", target=F.gelu):
        value = Value.of(_example(node))
        if value is None or value.dtype not in FLOATS or value.device.type not in DEVICES:
            continue
        if "approximate" in node.kwargs and is_match(_TANH_GELU.match(node)) and policy.accepts("fast_gelu", value):
            node.target, node.kwargs = torch.ops.mindiesd.fast_gelu.default, {}
    module.recompile()

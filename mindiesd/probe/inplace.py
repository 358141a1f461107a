"""Which arguments a call writes to."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from .._torch import OpOverload, OpOverloadPacket, all_operator_names, has_kernel, schema_of
from ..utils import ParametersInvalid

_CATEGORIES = {
    "tensor": torch.Tensor,
    "torch": torch,
    "functional": torch.nn.functional,
    "distributed": torch.distributed,
}
_PREFIXES = {"Tensor": "tensor", "torch.Tensor": "tensor", "torch.nn.functional": "functional", "F": "functional"}
_PREFIXES |= {"torch.distributed": "distributed", "dist": "distributed"} | {name: name for name in _CATEGORIES}
_RUNNING_STATISTICS = ("running_mean", "running_var")


@functools.cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    """What the schema declares, and what the collectives and the batch norms leave out of theirs."""
    name, arguments = schema_of(op).name, schema_of(op).arguments
    if declared := tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write):
        return declared
    if op.namespace == "c10d" and name.endswith("_") and "barrier" not in name:
        return (arguments[0].name,)
    if op.namespace == "aten" and not re.search("backward|functional|_no_", name):
        return tuple(each.name for each in arguments if each.name in _RUNNING_STATISTICS)
    return ()


def _operator_writes(op: OpOverload | OpOverloadPacket) -> bool:
    if isinstance(op, OpOverload):
        return bool(written_arguments(op))
    # Not TorchScript's own overloads, which sort lists and the like, nor the out= forms, which nearly everything has.
    overloads = [getattr(op, name) for name in op.overloads()]
    return any(
        set(written_arguments(each)) - {argument.name for argument in schema_of(each).arguments if argument.is_out}
        for each in overloads
        if has_kernel(each.name())
    )


def _find_operator(qualified: str) -> OpOverload | OpOverloadPacket | None:
    found: Any = torch.ops
    for part in qualified.removeprefix("torch.ops.").replace("::", ".").split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, OpOverload | OpOverloadPacket) else None


def _collective_writes(name: str) -> bool:
    """torch.distributed's functions are named after c10d's: all_gather_into_tensor after allgather_, and so on."""
    c10d = (each for each in all_operator_names() if each.startswith("c10d::"))
    stems = {each[len("c10d::") :].replace("_", "") for each in c10d if (op := _find_operator(each)) and is_inplace(op)}
    return inspect.isfunction(getattr(torch.distributed, name)) and any(stem in name.replace("_", "") for stem in stems)


def _function_writes(name: str, category: str) -> bool:
    if category == "distributed":
        return _collective_writes(name)
    if name.startswith("__"):  # Python's own rule: __iadd__ is the in-place __add__
        return name == "__setitem__" or (name.startswith("__i") and hasattr(torch.Tensor, "__" + name[3:]))
    op = _find_operator(f"aten::{name}")
    return _operator_writes(op) if op else name.endswith("_")  # a few, such as apply_, have no schema


def is_inplace(op_or_name: str | Callable[..., Any], category: str | None = None) -> bool:
    """Whether the call can write to a tensor that it is given.

    Takes an operator (`torch.ops.aten.add_.Tensor`), a function (`torch.Tensor.add_`) or the name of either.
    `category` is "tensor", "torch", "functional" or "distributed", and says where a bare name is looked up; the default
    tries them in that order.
    """
    if category not in (None, *_CATEGORIES):
        raise ParametersInvalid(f"category must be one of {', '.join(_CATEGORIES)} or None, got {category!r}")
    if isinstance(op_or_name, OpOverload | OpOverloadPacket):
        return _operator_writes(op_or_name)
    if isinstance(op_or_name, str):
        prefix, _, name = op_or_name.rpartition(".")
        if op := _find_operator(op_or_name):
            return _operator_writes(op)
        known = not prefix or prefix in _PREFIXES
        category = _PREFIXES.get(prefix, category)
    else:
        name, module = getattr(op_or_name, "__name__", ""), getattr(op_or_name, "__module__", None) or "torch"
        known = module.split(".")[0] == "torch"
        category = "distributed" if module.startswith("torch.distributed") else category
    homes = [home for home, namespace in _CATEGORIES.items() if known and callable(getattr(namespace, name, None))]
    if homes:
        return category in (None, *homes) and _function_writes(name, category or homes[0])
    if known and (op := _find_operator(f"aten::{name}")):
        return category != "distributed" and _operator_writes(op)
    raise ParametersInvalid(f"op_or_name must be a torch operator or function, or the name of one, got {op_or_name!r}")

"""Decides what a checkpoint's description asks of each module. Every entry must lead to one."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from ..utils import ParametersInvalid, rank0_logger
from ._model import Modules
from .config import QuantConfig
from .mode import FOR_ATTENTION, FOR_LINEAR, QuantAlgorithm

_FLOAT = "FLOAT"
_ALGORITHMS = {_FLOAT, *(algorithm.value for algorithm in QuantAlgorithm)}
# The entries that give a module its algorithm, and those of the tensors that go with them.
_DECIDING = ("", "weight", "quant_type", "fa_q.scale")
_ACCOMPANYING = ("weight_scale", "weight_offset", "bias", "mul_scale", "q_rot", "k_rot")


class Entry(NamedTuple):
    key: str
    name: str  # of the module
    field: str
    algorithm: str


def _is_about_the_file(key: str, value: object, modules: Modules) -> bool:
    """Such as `version` and `model_quant_type`. Each writer adds its own."""
    if "." in key or key in modules.by_name or key in ("weight", *_ACCOMPANYING):
        return False
    is_algorithm = isinstance(value, str) and value.upper() in _ALGORITHMS
    return not is_algorithm or key.endswith(("_type", "_algo", "_method"))


def locate(key: str, modules: Modules) -> tuple[str, str]:
    if key in modules.by_name:
        return key, ""
    owner, _, field = key.rpartition(".")
    outer, _, inner = owner.rpartition(".")
    if inner in ("fa_q", "fa_k", "fa_v") and outer in modules.by_name:
        return outer, f"{inner}.{field}"
    if owner in modules.by_name:
        return owner, field
    # The exporter wraps a smoothed layer.
    if inner in ("linear", "div") and isinstance(modules.by_name.get(outer), nn.Linear):
        return outer, field
    example = next((name for name, x in modules.by_name.items() if isinstance(x, nn.Linear)), None)
    raise ParametersInvalid(
        f"the checkpoint's entry {key!r} matches no module of the model, whose first linear layer is {example!r}"
    )


def _entries(description: Mapping[str, Any], modules: Modules) -> dict[nn.Module, list[Entry]]:
    entries = defaultdict(list)
    for key, value in description.items():
        if not _is_about_the_file(key, value, modules):
            name, field = locate(key, modules)
            entries[modules.by_name[name]].append(Entry(key, name, field, str(value).strip().upper()))
    return entries


def _algorithm(module: nn.Module, entries: list[Entry], override: object) -> str:
    deciding = [entry for entry in entries if entry.field in _DECIDING]
    floats = {entry.name for entry in deciding if entry.algorithm == _FLOAT}
    wanted = [entry for entry in entries if entry.algorithm != _FLOAT and entry.name not in floats]
    if not wanted:
        return _FLOAT
    choices = FOR_LINEAR if isinstance(module, nn.Linear) else FOR_ATTENTION
    if override in choices:
        wanted = [entry._replace(algorithm=str(override)) for entry in wanted]
    for entry in wanted:
        if entry.algorithm not in choices:
            raise ParametersInvalid(
                f"{entry.key} is {entry.algorithm}, which is not supported for a {type(module).__name__}. "
                f"Linear layers take {' or '.join(FOR_LINEAR)}, and attention takes {' or '.join(FOR_ATTENTION)}"
            )
        if entry.field not in _DECIDING + _ACCOMPANYING:
            raise ParametersInvalid(f"the description has {entry.key}, which {entry.algorithm} does not use")
        if not any(other.name == entry.name for other in deciding):
            raise ParametersInvalid(f"the description has {entry.key}, but no entry for the weight of {entry.name}")
        if entry.algorithm != wanted[0].algorithm:
            raise ParametersInvalid(f"{wanted[0].key} is {wanted[0].algorithm}, but {entry.key} is {entry.algorithm}")
    if floats:
        raise ParametersInvalid(f"{min(floats)} is FLOAT and {wanted[0].name} is not, but they are one module")
    return wanted[0].algorithm


def requests(description: Mapping[str, Any], modules: Modules, config: QuantConfig) -> dict[str, str]:
    """From module names to algorithms. A shared module appears under each name that the description gives it."""
    for field in ("exclude_layers", "quantized_layers"):
        for name in getattr(config, field) or ():
            if name not in modules.by_name:
                raise ParametersInvalid(f"{field} has {name!r}, which is not the exact name of a module")
    excluded = {modules.by_name[name] for name in config.exclude_layers or ()}
    found: dict[str, str] = {}
    chosen = description if config.quantized_layers is None else config.quantized_layers
    spared, kept = set(), modules.kept_in_float32() if config.quantized_layers is None else set()
    for module, entries in _entries(chosen, modules).items():
        if (module in excluded or module in kept) and any(entry.algorithm != _FLOAT for entry in entries):
            spared.add(module)
        elif (algorithm := _algorithm(module, entries, config.quant_algo)) != _FLOAT:
            found |= {entry.name: algorithm for entry in entries if entry.field in _DECIDING}
    if not found and not spared:
        raise ParametersInvalid("the description has no quantised layer")
    if idle := ", ".join(sorted(map(modules.label, excluded - spared))):
        rank0_logger.warning("these exclude_layers have no effect, not even on the layers inside them: %s", idle)
    return found

"""Quantises a model from its own weights."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from ..utils import ParametersInvalid, rank0_logger
from ._attention import QuantizedAttention, head_size, seeded_rotation
from ._layer import check_runs, set_weight
from ._model import Change, Modules, device_of, obstacle
from ._weight import WEIGHTS, QuantizedWeight
from .config import OnlineQuantConfig
from .mode import QuantAlgorithm

_MOST_CHARACTERS = 100_000  # of a glob whose braces are expanded; each projection of 60 blocks by name takes a fifth


def _compiled(glob: str, setting: str) -> re.Pattern[str]:
    pending, expanded, size = [glob], [], len(glob)
    while pending:
        if not (braces := re.search(r"\{([^{}]*)\}", text := pending.pop())):
            expanded.append(text)
            continue
        choices, start, end = braces[1].split(","), text[: braces.start()], text[braces.end() :]
        size += (len(choices) - 1) * (len(start) + len(end) + 1)
        if size > _MOST_CHARACTERS:
            raise ParametersInvalid(
                f"{setting} has {glob!r:.80}, whose braces expand to over {_MOST_CHARACTERS:,} characters"
            )
        pending += [start + choice.strip() + end for choice in choices]
    return re.compile("|".join(map(fnmatch.translate, expanded)))


def _algorithms(modules: Modules, config: OnlineQuantConfig) -> Iterator[tuple[nn.Linear, str]]:
    fallbacks, kept = config.fallback_layers or {}, modules.kept_in_float32()
    globs, unused = {key: _compiled(key, "fallback_layers") for key in fallbacks}, dict.fromkeys(fallbacks)
    for layer, names in modules.names.items():
        if not isinstance(layer, nn.Linear) or modules.is_adapter(layer):
            continue
        exact = [key for key in fallbacks if key in names]
        keys = exact + [key for key, glob in globs.items() if any(map(glob.match, names))]
        unused = {key: None for key in unused if key not in keys}
        algorithm = fallbacks[keys[0]] if keys else config.quant_type
        if algorithm != QuantAlgorithm.W16A16 and (exact or layer not in kept):
            yield layer, str(QuantAlgorithm.W8A8_DYNAMIC if algorithm == QuantAlgorithm.W8A8 else algorithm)
    if unused:
        rank0_logger.warning("these fallback_layers match no linear layer: %s", ", ".join(unused))


def _round(layer: nn.Linear, kind: type[QuantizedWeight], dtype: torch.dtype) -> None:
    set_weight(layer, kind.rounded(layer.weight, dtype=dtype), layer.bias)


def _layers(modules: Modules, config: OnlineQuantConfig, dtype: torch.dtype) -> Iterator[Change]:
    if not config.fa_layers and not any(isinstance(module, nn.Linear) for module in modules.names):
        raise ParametersInvalid("the model has no nn.Linear to quantise")
    algorithms, left = dict(_algorithms(modules, config)), defaultdict(list)
    for layer, algorithm in algorithms.items():
        name = modules.label(layer)
        if isinstance(weight := layer.weight, QuantizedWeight):
            if weight.algorithm != algorithm:
                raise ParametersInvalid(
                    f"{name} is already {weight.algorithm}, and {algorithm} needs its float weights"
                )
        elif reason := obstacle(layer):
            left[reason].append(name)
        else:
            check_runs(name, layer, WEIGHTS[algorithm])
            yield partial(_round, layer, WEIGHTS[algorithm], dtype)
    for reason, names in left.items():
        if sum(map(len, left.values())) == len(algorithms):
            raise ParametersInvalid(f"no layer can be quantised. One is {names[0]}: {reason}")
        others = f", like {len(names) - 1} more," * (len(names) > 1)
        rank0_logger.warning("%s%s is not quantised: %s", names[0], others, reason)


def _attentions(modules: Modules, config: OnlineQuantConfig) -> dict[nn.Module, QuantizedAttention]:
    found, unused = {}, list(config.fa_layers or ())
    patterns = {glob: _compiled(glob, "fa_layers") for glob in unused}
    for module, names in modules.names.items():
        globs = [glob for glob, x in patterns.items() if any(map(x.match, [*names, type(module).__name__]))]
        if globs and (size := head_size(module)):
            unused = [glob for glob in unused if glob not in globs]
            found[module] = QuantizedAttention(seeded_rotation(size), seeded_rotation(size)).to(device_of(module))
    if unused:
        problem = f"the fa_layers {unused} match no module that has a head_dim, or a width and a head count"
        if not found:
            raise ParametersInvalid(problem)
        rank0_logger.warning(problem)
    return found


def changes(models: dict[str, nn.Module], config: OnlineQuantConfig, dtype: torch.dtype) -> list[Change]:
    """In a pipeline, a name may begin with its model's, and otherwise stands for the module in every model."""
    modules = Modules(models)
    for names in modules.names.values():
        names += [name.removeprefix(f"{x}.") for name in names for x in models if name.startswith(f"{x}.")]
    attentions = [partial(setattr, module, "fa_quant", x) for module, x in _attentions(modules, config).items()]
    return [*_layers(modules, config, dtype), *attentions]

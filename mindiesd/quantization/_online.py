"""Quantises a model from its own weights."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from ..utils import ParametersInvalid, rank0_logger
from ._attention import QuantizedAttention, head_size, seeded_rotation
from ._linear import QuantizedLinear, Weights, check_runs, rounded_weights
from ._model import Modules, device_of
from .config import OnlineQuantConfig
from .mode import QuantAlgorithm


def _matches(names: list[str], glob: str) -> bool:
    if braces := re.fullmatch(r"(.*)\{([^{}]*)\}(.*)", glob):
        return any(_matches(names, braces[1] + choice.strip() + braces[3]) for choice in braces[2].split(","))
    return any(fnmatchcase(name, glob) for name in names)


def _algorithms(modules: Modules, config: OnlineQuantConfig) -> Iterator[tuple[nn.Linear, str]]:
    fallbacks = config.fallback_layers or {}
    unused = dict.fromkeys(fallbacks)
    for layer, names in modules.names.items():
        if not isinstance(layer, nn.Linear) or modules.is_adapter(layer):
            continue
        keys = [key for key in fallbacks if key in names] + [key for key in fallbacks if _matches(names, key)]
        unused = {key: None for key in unused if key not in keys}
        algorithm = fallbacks[keys[0]] if keys else config.quant_type
        if algorithm != QuantAlgorithm.W16A16:
            yield layer, str(QuantAlgorithm.W8A8_DYNAMIC if algorithm == QuantAlgorithm.W8A8 else algorithm)
    if unused:
        rank0_logger.warning("these fallback_layers match no linear layer: %s", ", ".join(unused))


def linear_weights(modules: Modules, config: OnlineQuantConfig) -> dict[nn.Linear, Weights]:
    if not config.fa_layers and not any(isinstance(module, nn.Linear) for module in modules.names):
        raise ParametersInvalid("the model has no nn.Linear to quantise")
    algorithms, chosen, left = dict(_algorithms(modules, config)), {}, defaultdict(list)
    for layer, algorithm in algorithms.items():
        name = modules.label(layer)
        if isinstance(layer, QuantizedLinear):
            if layer.algorithm != algorithm:
                raise ParametersInvalid(f"{name} is already {layer.algorithm}, and {algorithm} needs its float weights")
        elif obstacle := modules.obstacle(layer):
            left[obstacle].append(name)
        else:
            check_runs(name, layer, algorithm)
            chosen[layer] = algorithm
    for obstacle, names in left.items():
        if sum(map(len, left.values())) == len(algorithms):
            raise ParametersInvalid(f"no layer can be quantised. One is {names[0]}: {obstacle}")
        others = f", like {len(names) - 1} more," * (len(names) > 1)
        rank0_logger.warning("%s%s is not quantised: %s", names[0], others, obstacle)
    return {layer: rounded_weights(layer, algorithm) for layer, algorithm in chosen.items()}


def attentions(modules: Modules, config: OnlineQuantConfig) -> dict[nn.Module, QuantizedAttention]:
    found, unused = {}, list(config.fa_layers or ())
    for module, names in modules.names.items():
        globs = [glob for glob in config.fa_layers or () if _matches([*names, type(module).__name__], glob)]
        if globs and (size := head_size(module)):
            unused = [glob for glob in unused if glob not in globs]
            found[module] = QuantizedAttention(seeded_rotation(size), seeded_rotation(size)).to(device_of(module))
    if unused:
        problem = f"the fa_layers {unused} match no module that has a head_dim, or a width and a head count"
        if not found:
            raise ParametersInvalid(problem)
        rank0_logger.warning(problem)
    return found

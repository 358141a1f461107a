"""Reads and checks the tensors of each quantised module."""

import torch
from torch import Tensor, nn

from .._attention.tables import count_blocks
from .._linear.mxfp8 import GROUP, NAN_SCALE
from ..utils import ParametersInvalid
from ._attention import QuantizedAttention, head_size
from ._files import Checkpoint
from ._linear import Weights, check_runs
from ._model import Modules, device_of, joined
from .mode import FOR_LINEAR, QuantAlgorithm

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _read(checkpoint: Checkpoint, name: str, dtypes: tuple[torch.dtype, ...], *shapes: list[int]) -> Tensor:
    """In the first of the dtypes and shapes."""
    x = checkpoint.tensor(name)
    if x.dtype not in dtypes or list(x.shape) not in shapes:
        raise ParametersInvalid(
            f"{name} must be {dtypes[0]} of shape {shapes[0]}, but is stored as {x.dtype} of shape {list(x.shape)}"
        )
    x = x.to(dtypes[0]).view(shapes[0])
    if dtypes == _FLOATS and not x.isfinite().all():
        raise ParametersInvalid(f"{name} has values that are not finite")
    return x


def _int8(checkpoint: Checkpoint, prefix: str, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    weight = _read(checkpoint, joined(prefix, "weight"), (torch.int8,), [rows, columns])
    return weight, _read(checkpoint, joined(prefix, "weight_scale"), _FLOATS, [rows, 1], [rows])


def _mxfp8(checkpoint: Checkpoint, prefix: str, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    weight = _read(checkpoint, joined(prefix, "weight"), (torch.float8_e4m3fn,), [rows, columns]).view(torch.int8)
    scale = _read(checkpoint, joined(prefix, "weight_scale"), (torch.uint8,), [rows, count_blocks(columns, GROUP)])
    if scale.max() == NAN_SCALE or (weight & 0x7F).max() == 0x7F:  # FP8's NaN
        raise ParametersInvalid(f"{joined(prefix, 'weight')} or its scale has values that are not finite")
    return weight, scale


def _weights(checkpoint: Checkpoint, name: str, layer: nn.Linear, algorithm: str) -> Weights:
    smoothing, is_wrapped = joined(name, "div.mul_scale"), checkpoint.mentions(joined(name, "linear.weight"))
    prefix = joined(name, "linear") if is_wrapped else name
    read_factor = _int8 if algorithm == QuantAlgorithm.W8A8_DYNAMIC else _mxfp8
    weights = Weights(algorithm, *read_factor(checkpoint, prefix, layer.out_features, layer.in_features), None)
    if checkpoint.holds(offset := joined(prefix, "weight_offset")) and checkpoint.tensor(offset).float().any():
        raise ParametersInvalid(f"{offset} must be zeros, because asymmetric weights are not supported")
    if layer.bias is not None or checkpoint.mentions(joined(prefix, "bias")):
        weights = weights._replace(bias=_read(checkpoint, joined(prefix, "bias"), _FLOATS, [layer.out_features]))
    if is_wrapped or checkpoint.mentions(smoothing):
        shapes = [layer.in_features], [1, layer.in_features]
        weights = weights._replace(mul_scale=_read(checkpoint, smoothing, _FLOATS, *shapes))
    return weights


def _destination(module: nn.Module) -> torch.device:
    """The tensors would be lost on the meta device."""
    return torch.device("cpu") if device_of(module).type == "meta" else device_of(module)


def _are_equal(a: object, b: object) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else type(a) is type(b)


def linear_weights(checkpoint: Checkpoint, modules: Modules, requests: dict[str, str]) -> dict[nn.Linear, Weights]:
    found: dict[nn.Linear, Weights] = {}
    for name, algorithm in requests.items():
        if isinstance(layer := modules.by_name[name], nn.Linear):
            if obstacle := modules.obstacle(layer):
                raise ParametersInvalid(f"{name} cannot be quantised: {obstacle}. exclude_layers would leave it out")
            check_runs(name, layer, algorithm)
            stored, device = _weights(checkpoint, name, layer, algorithm), _destination(layer)
            weights = Weights._make(x.to(device) if isinstance(x, Tensor) else x for x in stored)
            if layer in found and not all(map(_are_equal, found[layer], weights)):
                raise ParametersInvalid(
                    f"{' and '.join(modules.names[layer])} are one module, but their tensors differ"
                )
            found[layer] = weights
    return found


def attentions(
    checkpoint: Checkpoint, modules: Modules, requests: dict[str, str]
) -> dict[nn.Module, QuantizedAttention]:
    found = {}
    for name in (name for name, algorithm in requests.items() if algorithm not in FOR_LINEAR):
        module, names = modules.by_name[name], (joined(name, "q_rot"), joined(name, "k_rot"))
        found[module] = QuantizedAttention(None, None)
        if any(map(checkpoint.mentions, names)):
            size = head_size(module) or max(checkpoint.tensor(names[0]).shape, default=1)
            rotations = (_read(checkpoint, each, _FLOATS, [size, size]) for each in names)
            found[module] = QuantizedAttention(*rotations).to(_destination(module))
    return found

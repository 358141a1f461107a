"""Applies a checkpoint whole. Each tensor is read twice, first to check it, so that no two layers are held at once."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._attention.tables import count_blocks
from .._linear.mxfp8 import GROUP, NAN_SCALE
from ..utils import ParametersInvalid
from . import _description
from ._attention import QuantizedAttention, head_size
from ._files import Checkpoint
from ._fused import FUSED_PARTS, fusing_modules, rejoin
from ._layer import check_runs, set_weight
from ._model import Change, Modules, device_of, joined, obstacle
from ._weight import WEIGHTS, Int8Weight, Mxfp8Weight, QuantizedWeight
from .config import QuantConfig

_ROTATIONS = ("q_rot", "k_rot")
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


def _smoothing(checkpoint: Checkpoint, name: str, size: int, is_wrapped: bool) -> Tensor | None:
    """The exporter wraps a smoothed layer, and a repack moves the scales onto the layer itself."""
    keys = [key for key in (joined(name, "div.mul_scale"), joined(name, "mul_scale")) if checkpoint.mentions(key)]
    if not keys and not is_wrapped:
        return None
    scales = _read(checkpoint, keys[0] if keys else joined(name, "div.mul_scale"), _FLOATS, [size], [1, size])
    if not scales.all():
        raise ParametersInvalid(f"{keys[0]} has a zero, which would drop an input channel")
    return scales


def _read_layer(
    checkpoint: Checkpoint, name: str, layer: nn.Linear, algorithm: str | None
) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias, in float32. Without an algorithm, the stored dtype says what the weight is."""
    is_wrapped = checkpoint.mentions(joined(name, "linear.weight"))
    prefix, shape = joined(name, "linear") if is_wrapped else name, [layer.out_features, layer.in_features]
    smoothing, key = _smoothing(checkpoint, name, layer.in_features, is_wrapped), joined(prefix, "weight")
    kinds = {torch.int8: Int8Weight, torch.float8_e4m3fn: Mxfp8Weight}
    weight: Tensor
    if kind := WEIGHTS[algorithm] if algorithm else kinds.get(checkpoint.tensor(key).dtype):
        codes, scale = (_int8 if kind is Int8Weight else _mxfp8)(checkpoint, prefix, *shape)
        weight = kind.of(codes, scale, smoothing, torch.float32)
    else:
        weight = _read(checkpoint, key, _FLOATS, shape) * (1 if smoothing is None else smoothing)
    if checkpoint.holds(offset := joined(prefix, "weight_offset")) and checkpoint.tensor(offset).float().any():
        raise ParametersInvalid(f"{offset} must be zeros, because asymmetric weights are not supported")
    has_bias = layer.bias is not None or checkpoint.mentions(joined(prefix, "bias"))
    return weight, _read(checkpoint, joined(prefix, "bias"), _FLOATS, shape[:1]) if has_bias else None


def _destination(x: Tensor | nn.Module) -> torch.device:
    """The tensors would be lost on the meta device."""
    device = x.device if isinstance(x, Tensor) else device_of(x)
    return torch.device("cpu") if device.type == "meta" else device


def _was_rounded_from(stored: QuantizedWeight, own: Tensor) -> bool:
    """It was not if the exporter has folded smoothing into it, or if the model was loaded from the codes."""
    if own.is_meta or isinstance(own, QuantizedWeight):
        return False
    own = own.detach().float().cpu()
    return bool(torch.dist(stored, own) <= 1.5 * torch.dist(stored.rounded(own, stored.smoothing), own))


def _set_float(module: nn.Module, field: str, value: Tensor, like: Tensor) -> None:
    """In place where possible, so that tied weights stay tied."""
    own = getattr(module, field)
    if own is None or own.is_meta or isinstance(own, QuantizedWeight):
        value = value.to(_destination(like), like.dtype)
        setattr(module, field, nn.Parameter(value, like.requires_grad) if isinstance(like, nn.Parameter) else value)
    else:
        own.data.copy_(value)


def _load_layer(checkpoint: Checkpoint, name: str, layer: nn.Linear, algorithm: str | None, dtype: torch.dtype) -> None:
    (weight, bias), device = _read_layer(checkpoint, name, layer, algorithm), _destination(layer)
    if isinstance(weight, QuantizedWeight):
        if algorithm:
            weight = weight.of(weight.codes, weight.scale, weight.smoothing, dtype)._mapped(lambda x: x.to(device))
            return set_weight(layer, weight, None if bias is None else bias.to(device))
        weight = layer.weight if _was_rounded_from(weight, layer.weight) else weight.dequantize()
    for field, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            _set_float(layer, field, value.detach(), layer.weight)


def _read_like(checkpoint: Checkpoint, key: str, own: Tensor) -> Tensor:
    x = checkpoint.tensor(key)
    if x.shape != own.shape or not (x.dtype == own.dtype or (x.dtype in _FLOATS and own.is_floating_point())):
        raise ParametersInvalid(
            f"{key} must be {own.dtype} of shape {list(own.shape)}, but is stored as {x.dtype} of shape {list(x.shape)}"
        )
    if isinstance(own, nn.Parameter) and not x.to(own.dtype).float().isfinite().all():
        raise ParametersInvalid(f"{key} has values that are not finite in {own.dtype}")
    return x


def _load_tensor(checkpoint: Checkpoint, key: str, module: nn.Module, field: str) -> None:
    _set_float(module, field, checkpoint.tensor(key), getattr(module, field))


def _attention(checkpoint: Checkpoint, name: str, module: nn.Module) -> QuantizedAttention:
    keys = [joined(name, field) for field in _ROTATIONS]
    if not any(map(checkpoint.mentions, keys)):
        return QuantizedAttention(None, None)
    size = head_size(module) or max(checkpoint.tensor(keys[0]).shape, default=1)
    return QuantizedAttention(*(_read(checkpoint, key, _FLOATS, [size, size]) for key in keys)).to(_destination(module))


def _check_alike(readers: dict[str, Callable[[], tuple[Tensor | None, ...]]]) -> None:
    """Reads what the checkpoint has under each name of one module or tensor."""
    first, *others = (read() for read in readers.values())
    for other in others:
        if not all(
            a is b if a is None or b is None else a.equal(b.to(a.dtype)) for a, b in zip(first, other, strict=True)
        ):
            raise ParametersInvalid(f"{' and '.join(readers)} are one in the model, but their tensors differ")


def _layers(
    checkpoint: Checkpoint, modules: Modules, requests: dict[str, str], dtype: torch.dtype
) -> dict[nn.Module, Change]:
    found: dict[nn.Module, Change] = {}
    for layer, aliases in modules.names.items():
        keys = ((x, joined(x, field)) for x in aliases for field in ("weight", "linear.weight"))
        names = list(dict.fromkeys(x for x, key in keys if x in requests or checkpoint.mentions(key)))
        is_replaced = names or any(x.rpartition(".")[2] in FUSED_PARTS for x in aliases)
        if is_replaced and modules.is_merged(layer):  # peft would go on counting on the weight that it changed
            raise ParametersInvalid(f"an adapter is merged into {modules.label(layer)}; unmerge or unload it first")
        if not names or not isinstance(layer, nn.Linear):
            continue
        algorithm = next((requests[name] for name in names if name in requests), None)
        if reason := obstacle(layer):
            if algorithm:
                raise ParametersInvalid(f"{names[0]} cannot be quantised: {reason}")
            continue
        if algorithm:
            check_runs(names[0], layer, WEIGHTS[algorithm])
        _check_alike({name: partial(_read_layer, checkpoint, name, layer, algorithm) for name in names})
        found[layer] = partial(_load_layer, checkpoint, names[0], layer, algorithm, dtype)
    return found


def _other_tensors(checkpoint: Checkpoint, modules: Modules) -> Iterator[Change]:
    """Such as a norm into which the exporter has folded smoothing."""
    readers: dict[int, dict[str, Any]] = defaultdict(dict)
    described = {key for key, x in checkpoint.description.items() if x == "FLOAT" and not checkpoint.holds(key)}
    for key in sorted(checkpoint.unread | described):
        name, field = _description.locate(key, modules) if "." in key else ("", key)
        module = modules.by_name[name]
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        if field in own:
            readers[id(own[field])][key] = lambda key=key, like=own[field]: (_read_like(checkpoint, key, like),)
            yield partial(_load_tensor, checkpoint, key, module, field)
        elif checkpoint.holds(key):
            raise ParametersInvalid(f"the checkpoint has the tensor {key}, for which the model has no use")
    for each in readers.values():
        _check_alike(each)


def changes(model: nn.Module, path: Path, config: QuantConfig) -> Iterator[Change]:
    checkpoint, modules = Checkpoint(path), Modules({"": model})
    requests = _description.requests(checkpoint.description, modules, config)
    layers = _layers(checkpoint, modules, requests, config.dtype)
    yield from layers.values()
    for name, module in modules.by_name.items():
        if name in requests and not isinstance(module, nn.Linear):
            yield partial(setattr, module, "fa_quant", _attention(checkpoint, name, module))
        elif joined(name, "quant_type") in checkpoint.description:  # float attention needs no rotation
            checkpoint.unread -= {joined(name, field) for field in _ROTATIONS}
    yield from _other_tensors(checkpoint, modules)
    yield from (partial(rejoin, attention, layers) for attention in fusing_modules(model))

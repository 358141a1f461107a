"""Gives a linear layer its quantised weight, and the entries of that weight in a `state_dict`.

These are plain tensors, which any library can save: the codes as `weight`, `weight_scale`, the smoothing as
`mul_scale`, and an empty `dtype_marker` of the layer's dtype.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._linear.int8 import MOST_FEATURES
from .._linear.tiled_scales import shared
from .._torch import without_subclass_functions
from ..utils import ParametersInvalid
from ._weight import Int8Weight, Mxfp8Weight, QuantizedWeight

FIELDS = ("weight", "weight_scale", "mul_scale", "dtype_marker")


class Codes(Tensor):
    """A `state_dict`'s codes, which give their weight if `to` casts them to floating point, as offloading does."""

    weight: QuantizedWeight

    @classmethod
    def of(cls, weight: Any) -> "Codes":
        codes = weight.codes.as_subclass(cls)
        codes.weight = weight
        return codes

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            if func is Tensor.copy_ and args[0].is_floating_point():
                return args[0].copy_(args[1].weight)
            if func in (Tensor.to, Tensor.cpu, Tensor.cuda) and isinstance(args[0], cls):
                like = func(args[0][:0], *args[1:], **kwargs or {})
                if like.is_floating_point():
                    return args[0].weight.to(like)
                if like.dtype == torch.int8:
                    return cls.of(args[0].weight.to(like.device, copy=(kwargs or {}).get("copy", False)))
            return func(*args, **kwargs or {})

    def numpy(self, *, force: bool = False) -> Any:
        """accelerate offloads this to disk, and brings it back without the other entries."""
        if self.weight.smoothing is not None:
            raise ParametersInvalid("an array would lose the layer's smoothing; use diffusers' offload_to_disk_path")
        return self.weight.float().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.of(self.weight._mapped(torch.clone))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.weight.codes.__reduce_ex__(protocol)


class OwnMethod:
    """A method of one module, which follows it into copies. A bound method's cycle would delay freeing the weights."""

    def __init__(self, function: Any, module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return type(self), (self._function, self._module())


def check_runs(name: str, layer: nn.Linear, kind: type[QuantizedWeight]) -> None:
    """Asks the layer's device with an empty call, so that a chip that lacks the algorithm says so at once."""
    if kind is Int8Weight and layer.in_features > MOST_FEATURES:
        raise ParametersInvalid(
            f"{name} has {layer.in_features} input features, and {kind.algorithm} takes at most {MOST_FEATURES}"
        )
    values, scale = kind.format.quantize(torch.empty(0, 32, device="cpu"))
    x, values, scale = (t.new_empty(t.shape, device=layer.weight.device) for t in (values.bfloat16(), values, scale))
    kind.format.product(x, values, scale, None)


def add_hooks(layer: nn.Linear) -> None:
    if "_apply" not in vars(layer):
        layer.register_state_dict_post_hook(_save)
        layer.register_load_state_dict_pre_hook(_load)
        vars(layer)["_apply"] = OwnMethod(_apply, layer)


def set_weight(layer: nn.Linear, weight: QuantizedWeight, bias: Tensor | None) -> None:
    """The old parameters are left as they are, because another module may share them."""
    add_hooks(layer)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bias = None if bias is None else nn.Parameter(bias.detach().to(weight.dtype), requires_grad=False)  # type: ignore[assignment]


def _apply(layer: Any, function: Any, recurse: bool = True) -> Any:
    """torch moves a tensor subclass by swapping it, which fails while a view or the compiler refers to it."""
    if not isinstance(weight := layer.weight, QuantizedWeight):
        return type(layer)._apply(layer, function, recurse)
    moved, layer.weight = function(weight.detach()), None
    try:
        type(layer)._apply(layer, function, recurse)
        if moved.device == weight.device:
            weight.data = moved
        else:
            weight = nn.Parameter(moved, weight.requires_grad)
    finally:
        layer.weight = weight
    return layer


def _entries(weight: QuantizedWeight) -> dict[str, Tensor]:
    scale = shared(weight.scale)
    tensors = Codes.of(weight), scale, weight.smoothing, scale.new_empty(0, dtype=weight.dtype)
    return {field: x for field, x in zip(FIELDS, tensors, strict=True) if x is not None}


def _save(layer: nn.Linear, state: dict[str, Any], prefix: str, metadata: object) -> None:
    if isinstance(weight := state.get(f"{prefix}weight"), QuantizedWeight):
        state.update({prefix + field: x for field, x in _entries(weight).items()})


def _load(layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *lists: Any) -> None:
    """Turns the entries into a weight of the layer's kind, quantised or not, which torch then copies or assigns."""
    own, given = layer.weight, {field: state.pop(prefix + field) for field in FIELDS if prefix + field in state}
    if not given.keys() - {"dtype_marker"}:
        return
    try:
        state[f"{prefix}weight"] = weight = _assembled(own, given)
    except ValueError as error:
        *_, errors = lists
        errors.append(f"{prefix}{error}")
        state.pop(f"{prefix}bias", None)
        return
    if metadata.get("assign_to_params_buffers"):
        if f"{prefix}bias" in state:
            state[f"{prefix}bias"] = state[f"{prefix}bias"].to(weight.dtype)
    elif (
        "weight_scale" in given and type(weight) is type(own) and (weight.smoothing is None) != (own.smoothing is None)
    ):
        own.data = weight.to(own, copy=True)  # `copy_` would round it again


def _assembled(own: Tensor, given: dict[str, Tensor]) -> Any:
    if isinstance(weight := given.get("weight"), QuantizedWeight):
        return weight
    if weight is not None and weight.is_floating_point() and "weight_scale" not in given:  # or these are cast codes
        if not isinstance(own, QuantizedWeight):
            return weight
        smoothing = None if own.smoothing is None or own.is_meta else own.smoothing.to(weight.device)
        return own.rounded(weight, smoothing) if weight.shape == own.shape else weight
    if not isinstance(own, QuantizedWeight):
        kind = Mxfp8Weight if given.get("weight_scale", own).dtype == torch.uint8 else Int8Weight
        return _assembled(kind.rounded(own.to("meta")), given).to(own.dtype).dequantize()
    smoothed = {"mul_scale": own.scale.new_empty(own.shape[1], dtype=torch.float32)} if "mul_scale" in given else {}
    for field, like in ({"weight": own.codes, "weight_scale": own.scale} | smoothed).items():
        x = given.get(field)
        if x is None or x.dtype != like.dtype or x.shape != like.shape:
            got = "nothing" if x is None else f"{x.dtype} {list(x.shape)}"
            raise ValueError(f"{field} must be {like.dtype} {list(like.shape)} for {own.algorithm}, got {got}")
    codes = given["weight"].as_subclass(Tensor)
    return own.of(codes, shared(given["weight_scale"]), given.get("mul_scale"), given.get("dtype_marker", own).dtype)

"""The format of `save_pretrained`, and what diffusers' and transformers' quantisers do alike.

The model's configuration lists the quantised layers. Each one's `weight` is saved as a flat uint8 tensor: its codes,
its scales and then any smoothing. That fits no float layer, and no loader casts it.
"""

import enum
import importlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import wraps
from typing import Any, Literal

import torch
import wrapt
from torch import Tensor, nn

from .._files import parse_json
from ..utils import ParametersInvalid
from ._attention import QuantizedAttention
from ._fused import keep_quantized_when_fused
from ._layer import FIELDS, Codes, set_weight
from ._model import joined
from ._offloading import accelerate_hook
from ._weight import WEIGHTS, QuantizedWeight

_VERSION = 1


class Method(str, enum.Enum):
    MINDIESD = "mindiesd"


@dataclass
class Config:
    """A model's `quantization_config`."""

    quant_method: Method = Method.MINDIESD
    version: int = _VERSION
    layers: dict[str, Literal["W8A8_DYNAMIC", "W8A8_MXFP8"]] = field(default_factory=dict)
    smoothed: list[str] = field(default_factory=list)
    rotations: dict[str, int] = field(default_factory=dict)  # the size of each `fa_quant`'s, or 0 if it has none

    @classmethod
    def of(cls, model: nn.Module) -> "Config":
        config = cls()
        for name, module in model.named_modules(remove_duplicate=False):
            name = name.removesuffix(".base_layer")  # its name once the adapter is unloaded
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if isinstance(module, nn.Linear) and isinstance(weight, QuantizedWeight):
                config.layers[name] = weight.algorithm  # type: ignore[assignment]
                config.smoothed += [name] * (weight.smoothing is not None)
            elif isinstance(module, QuantizedAttention):
                config.rotations[name] = 0 if module.q_rot is None else len(module.q_rot)
        return config

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Config":
        if (version := fields.get("version")) != _VERSION:
            raise ParametersInvalid(f"the quantization_config has version {version}, not {_VERSION}; upgrade mindiesd")
        return parse_json(json.dumps(fields).encode(), cls, "the model's quantization_config")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"quant_method": self.quant_method.value}


def _packed(weight: QuantizedWeight) -> Tensor:
    return torch.cat([x.cpu().flatten().view(torch.uint8) for x in weight._inner()])


def _unpacked(packed: Tensor, like: QuantizedWeight) -> QuantizedWeight:
    parts = packed.detach().split([x.nbytes for x in like._inner()])
    aligned = (parts[0], *(part.clone() for part in parts[1:]))
    codes, scale, *smoothing = (
        part.view(x.dtype).view(x.shape) for part, x in zip(aligned, like._inner(), strict=True)
    )
    return like.of(codes, scale, smoothing[0] if smoothing else None, like.dtype)


@dataclass
class _Unpacking:
    """An offloaded layer's `weights_map`, which leaves the weight where it is until it is needed."""

    stored: Any
    like: QuantizedWeight

    def __getitem__(self, name: str) -> Tensor:
        return nn.Parameter(_unpacked(self.stored[name], self.like), False) if name == "weight" else self.stored[name]

    def get(self, name: str, default: object = None) -> Tensor:
        return self[name]


class Quantizer:
    """Unlike the libraries' `preprocess_model`, this does not forbid casts of the model."""

    quantization_config: Config
    requires_calibration = True  # which refuses to quantise while loading
    use_keep_in_fp32_modules = is_trainable = is_compileable = True

    def preprocess_model(self, model: nn.Module, **_: object) -> None:
        """Gives the empty model the tensors that the files hold."""
        config, modules = self.quantization_config, dict(model.named_modules(remove_duplicate=False))
        base = f"{getattr(model, 'base_model_prefix', '')}."  # transformers loads a model with or without its head
        modules = {x: modules[name] for name in modules for x in (base + name, name.removeprefix(base))} | modules
        self._likes: dict[Any, QuantizedWeight] = {}
        for name, algorithm in config.layers.items():
            # Fused projections are saved too, but a new model lacks them.
            if isinstance(layer := modules.get(name), nn.Linear) and layer not in self._likes:
                empty = layer.weight.to("meta")
                smoothing = empty[0].float() if name in config.smoothed else None
                like = self._likes[layer] = WEIGHTS[algorithm].rounded(empty, smoothing)
                size = sum(x.nbytes for x in like._inner())
                layer.weight = nn.Parameter(empty.new_empty(size, dtype=torch.uint8), requires_grad=False)
        for name, size in config.rotations.items():
            rotations = (torch.empty(size, size, dtype=torch.float32) if size else None for _ in range(2))
            model.set_submodule(name, QuantizedAttention(*rotations))

    def postprocess_model(self, model: nn.Module, **_: object) -> None:
        for layer, like in vars(self).pop("_likes").items():
            if hook := accelerate_hook(layer):
                hook.weights_map = _Unpacking(hook.weights_map, like)
            elif not self.was_loaded(layer.weight):
                name = next(name for name, module in model.named_modules() if module is layer)
                raise ParametersInvalid(f"the saved model lacks the quantised weight of {name}")
            set_weight(layer, _unpacked(layer.weight, like), layer.bias)
        keep_quantized_when_fused(model)

    _process_model_before_weight_loading = preprocess_model  # which the libraries require
    _process_model_after_weight_loading = postprocess_model

    def was_loaded(self, packed: Tensor) -> bool:
        return not packed.is_meta

    def packed(self, state: dict[str, Any]) -> dict[str, Any]:
        weights = {key.removesuffix(".weight"): x.weight for key, x in state.items() if isinstance(x, Codes)}
        unpacked = {joined(name, each) for name in weights for each in FIELDS}
        rest = {key: x for key, x in state.items() if key not in unpacked}
        return rest | {joined(name, "weight"): _packed(weight) for name, weight in weights.items()}


def wrap_save_pretrained(model_class: Any, describe: Callable[[Any, Config], None]) -> None:
    """A quantised model is described as it is then, and only meanwhile, because others may share its configuration."""
    save = model_class.save_pretrained

    @wraps(save)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (config := Config.of(self)) == Config():
            return save(self, *args, **kwargs)
        if any(isinstance(x, QuantizedWeight) and x.is_meta for x in self.parameters()):
            raise ParametersInvalid("the quantised weights are offloaded or on the meta device, and cannot be saved")
        attributes = vars(self).copy()
        try:
            describe(self, config)
            return save(self, *args, **kwargs)
        finally:
            self.__dict__ = attributes

    model_class.save_pretrained = save_pretrained


def register_when_imported(library: str, models: str) -> None:
    """Importing the library takes seconds, so that is left to the program. Its old versions have no quantisers."""

    def register(_: object) -> None:
        importlib.import_module(f"._{library}", __package__)

    wrapt.register_post_import_hook(
        lambda _: wrapt.register_post_import_hook(register, f"{library}.quantizers.auto"), models
    )

"""The format of `save_pretrained`, and what diffusers' and transformers' quantisers do alike.

The model's configuration lists the quantised layers. Each one's `weight` is saved as a flat uint8 tensor: its codes,
its scales and then any smoothing. That fits no float layer, and no loader casts it.
"""

import enum
import importlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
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
_MODEL_CLASSES = {"diffusers": "ModelMixin", "transformers": "PreTrainedModel"}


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
            if isinstance(module, nn.Linear) and isinstance(module.weight, QuantizedWeight):
                config.layers[name] = module.weight.algorithm  # type: ignore[assignment]
                config.smoothed += [name] * (module.weight.smoothing is not None)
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

    def was_loaded(self, packed: Tensor) -> bool:
        return not packed.is_meta

    def packed(self, state: dict[str, Any]) -> dict[str, Any]:
        weights = {key.removesuffix(".weight"): x.weight for key, x in state.items() if isinstance(x, Codes)}
        if any(weight.is_meta for weight in weights.values()):
            raise ParametersInvalid(
                "the quantised weights are offloaded or on the meta device, so they cannot be saved"
            )
        for name, algorithm in self.quantization_config.layers.items():
            if joined(name, "weight") in state and getattr(weights.get(name), "algorithm", None) != algorithm:
                raise ParametersInvalid(f"{name} is no longer {algorithm}; call quantize again before saving")
        unpacked = {joined(name, each) for name in weights for each in FIELDS}
        rest = {key: x for key, x in state.items() if key not in unpacked}
        return rest | {joined(name, "weight"): _packed(weight) for name, weight in weights.items()}


def library_of(module: nn.Module) -> str | None:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(module).__mro__}
    return next((library for library, name in _MODEL_CLASSES.items() if (library, name) in bases), None)


def pretrained_models(module: nn.Module) -> Iterator[Any]:
    """The outermost modules that have the `save_pretrained` of diffusers or transformers."""
    if library_of(module):
        yield module
    else:
        for child in module.children():
            yield from pretrained_models(child)


def _quantizer_module(library: str | None, *_: object) -> Any:
    return importlib.import_module(f"._{library}", __package__)


def record(root: nn.Module) -> None:
    """Makes `save_pretrained` write this format."""
    for model in pretrained_models(root):
        if (config := Config.of(model)) != Config():
            _quantizer_module(library_of(model)).record(model, config)


def register_when_imported() -> None:
    """Importing either library takes seconds, so that is left to the program."""
    for library in _MODEL_CLASSES:
        wrapt.register_post_import_hook(partial(_quantizer_module, library), f"{library}.quantizers.auto")

"""`quantize`. It prepares every new tensor first, so that a failure leaves the model as it was."""

import dataclasses
import os
from typing import Any, TypeVar

import torch
from torch import nn

from ..utils import ConfigError, ParametersInvalid
from . import _description, _online, _stored
from ._files import Checkpoint
from ._linear import QuantizedLinear
from ._model import Modules
from .config import OnlineQuantConfig, QuantConfig

__all__ = ["quantize"]

_Model = TypeVar("_Model", bound=nn.Module)


def _merged(quant_config: object = None, timestep_policy: object = None, **fields: Any) -> QuantConfig:
    if not isinstance(quant_config, QuantConfig | None):
        raise ParametersInvalid(f"quant_config must be a QuantConfig, got {type(quant_config).__name__}")
    if timestep_policy is not None:
        fields["timestep_config"] = timestep_policy
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(QuantConfig)}:
        raise ParametersInvalid(f"quantize has no argument {min(unknown)!r}")
    given = {name: value for name, value in fields.items() if value is not None}
    return dataclasses.replace(quant_config or QuantConfig(), **given)


def _checked_online(online_config: object, config: QuantConfig) -> OnlineQuantConfig:
    if not isinstance(online_config, OnlineQuantConfig):
        raise ParametersInvalid(f"online_config must be an OnlineQuantConfig, got {type(online_config).__name__}")
    for name in ("quant_des_path", "quant_algo", "quantized_layers", "exclude_layers"):
        if getattr(config, name) is not None:
            raise ParametersInvalid(f"{name} is for checkpoints, and cannot be given with online_config")
    return dataclasses.replace(online_config)  # its fields may have been set since they were checked


@torch.inference_mode(False)  # or the model could never again be called with gradients on
def quantize(
    model: _Model,
    quant_des_path: str | os.PathLike[str] | None = None,
    online_config: OnlineQuantConfig | None = None,
    **kwargs: Any,
) -> _Model:
    """Gives a model's linear layers 8-bit weights, in place, and returns it. After an error the model is unchanged.

    Args:
        model: With its float weights loaded. A checkpoint supplies only the quantised layers.
        quant_des_path: A checkpoint's `quant_model_description*.json`, or its folder.
        online_config: Instead of a checkpoint, how to quantise the model's own weights.
        **kwargs: `quant_config`, or fields of `QuantConfig`, which win over it. `dtype` is bfloat16 unless given.
    """
    if not isinstance(model, nn.Module):
        raise ParametersInvalid(
            f"model must be an nn.Module, such as a pipeline's transformer, got {type(model).__name__}"
        )
    config, modules = _merged(quant_des_path=quant_des_path, **kwargs), Modules(model)
    if online_config is not None:
        online_config = _checked_online(online_config, config)
        attentions, weights = _online.attentions(modules, online_config), _online.linear_weights(modules, online_config)
    elif config.quant_des_path:
        checkpoint = Checkpoint(config.quant_des_path)
        requests = _description.requests(checkpoint.description, modules, config)
        attentions = _stored.attentions(checkpoint, modules, requests)
        weights = _stored.linear_weights(checkpoint, modules, requests)
    else:
        raise ConfigError("quantize needs a quant_des_path or an online_config")

    for layer, layer_weights in weights.items():
        QuantizedLinear.convert(layer, layer_weights, config.dtype)
    for module, attention in attentions.items():
        module.fa_quant = attention
    return model

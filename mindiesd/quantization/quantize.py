"""`quantize`. It checks everything before it changes anything, and then replaces one layer's weight at a time."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from .._pipelines import models_in
from ..utils import ConfigError, ParametersInvalid
from . import _online, _stored
from ._fused import keep_quantized_when_fused
from ._layer import add_hooks
from ._meta import unsaved_buffers
from ._model import Change, Modules, obstacle
from ._offloading import onloaded
from .config import OnlineQuantConfig, QuantConfig

__all__ = ["quantize"]

_Model = TypeVar("_Model")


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


def _stored_changes(models: dict[str, nn.Module], config: QuantConfig) -> Iterator[Change]:
    """In a pipeline each model has a folder of its name, and the names in the settings may begin with that name."""
    for name, model in models.items():
        path = Path(os.path.expanduser(config.quant_des_path or ""))
        path = path / name if len(models) > 1 or os.path.isdir(path / name) else path
        own, others = f"{name}.", tuple(f"{other}." for other in models if other != name)
        excluded = [key.removeprefix(own) for key in config.exclude_layers or () if not key.startswith(others)]
        chosen = config.quantized_layers and {
            key.removeprefix(own): x for key, x in config.quantized_layers.items() if not key.startswith(others)
        }
        settings = dataclasses.replace(config, exclude_layers=excluded, quantized_layers=chosen)
        yield from _stored.changes(model, path, settings)


@torch.inference_mode(False)  # or the model could never again be called with gradients on
def quantize(
    model: _Model,
    quant_des_path: str | os.PathLike[str] | None = None,
    online_config: OnlineQuantConfig | None = None,
    **kwargs: Any,
) -> _Model:
    """Gives a model's linear layers 8-bit weights, in place, and returns it. After an error the model is unchanged.

    Args:
        model: A module, or a pipeline, of which the denoisers are quantised.
        quant_des_path: A checkpoint's `quant_model_description*.json`, or its folder. For a pipeline with several
            denoisers, the folder that holds one of each denoiser's name.
        online_config: Instead of a checkpoint, how to quantise the model's own weights.
        **kwargs: `quant_config`, or fields of `QuantConfig`, which win over it. `dtype` is bfloat16 unless given.
    """
    config, models = _merged(quant_des_path=quant_des_path, **kwargs), models_in(model)
    if "" in models and isinstance(model, nn.Module):
        models = {"": model}  # names may include those of its wrappers
    if online_config is None and not config.quant_des_path:
        raise ConfigError("quantize needs a quant_des_path or an online_config")
    with contextlib.ExitStack() as stack:
        for each in models.values():
            stack.enter_context(onloaded(each))
        if online_config is None:
            changes = list(_stored_changes(models, config))
        else:
            changes = _online.changes(models, _checked_online(online_config, config), config.dtype)
        changes += [partial(setattr, *buffer) for each in models.values() for buffer in unsaved_buffers(each)]
        for change in changes:
            change()
    for each in models.values():
        for module in Modules({"": each}).kept_in_float32():
            if isinstance(module, nn.Linear) and not obstacle(module):
                add_hooks(module)  # a stored state_dict may hold codes for it
        keep_quantized_when_fused(each)
    return model

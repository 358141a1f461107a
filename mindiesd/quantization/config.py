"""The settings of `quantize`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._arguments import warn_once
from ..utils import ModelInitError
from .mode import FOR_ATTENTION, FOR_LINEAR, QuantAlgorithm

__all__ = ["OnlineQuantConfig", "QuantConfig", "TimestepPolicyConfig"]

_MXFP4_MAXIMUM = 7.25
_NO_POLICIES = "timestep policies are not supported: every layer runs the same algorithm at every step"


def _as_algorithm(value: object, name: str, choices: tuple[QuantAlgorithm, ...]) -> QuantAlgorithm:
    for choice in choices:
        if isinstance(value, str) and value.strip().upper() == choice:
            return choice
    raise ModelInitError(f"{name} must be {' or '.join(choices)}; {value} is not supported")


def _as_names(values: object, name: str) -> tuple[str, ...]:
    names = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    if not all(isinstance(value, str) for value in names):
        raise ModelInitError(f"{name} must be a list of names, got {values!r}")
    return names


def _as_table(values: object, name: str, choices: tuple[QuantAlgorithm, ...]) -> dict[str, QuantAlgorithm]:
    if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
        raise ModelInitError(f"{name} must be a dict from names to algorithms, got {values!r}")
    return {key: _as_algorithm(value, f"{name}[{key!r}]", choices) for key, value in values.items()}


def _check_unsupported_options(config: "QuantConfig | OnlineQuantConfig") -> None:
    if config.timestep_config is not None:
        raise ModelInitError(f"timestep_config must be None, because {_NO_POLICIES}")
    if not isinstance(config.mxfp4_scale_alg, int | None) or not isinstance(config.mxfp4_dst_type_max, int | float):
        raise ModelInitError("mxfp4_scale_alg must be an integer or None, and mxfp4_dst_type_max a number")
    if config.mxfp4_scale_alg is not None or config.mxfp4_dst_type_max != _MXFP4_MAXIMUM:
        warn_once("quantize ignores mxfp4_scale_alg and mxfp4_dst_type_max, because it refuses MXFP4 layers")


class TimestepPolicyConfig:
    """Refused. The name exists because programs import it beside `quantize`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ModelInitError(f"TimestepPolicyConfig cannot be used, because {_NO_POLICIES}")


@dataclass
class QuantConfig:
    """What to load, and what to change in its description.

    Attributes:
        quant_des_path: The checkpoint's description, or its folder.
        quant_algo: Replaces the algorithm of every quantised entry of its kind, linear or attention.
        quantized_layers: From module names to algorithms. Replaces the description's entries.
        exclude_layers: The exact names of modules to leave as they are.
        dtype: What the quantised layers cast their input to, and return: bfloat16 or float16.
        use_nz: Has no effect. It asks for a layout of the NPU's, and changes no value.
    """

    quant_des_path: str | os.PathLike[str] | None = None
    quant_algo: QuantAlgorithm | str | None = None
    quantized_layers: Mapping[str, QuantAlgorithm | str] | None = None
    exclude_layers: Iterable[str] | None = None
    dtype: torch.dtype = torch.bfloat16
    use_nz: bool | None = None
    timestep_config: None = None
    mxfp4_scale_alg: int | None = None
    mxfp4_dst_type_max: float = _MXFP4_MAXIMUM

    def __post_init__(self) -> None:
        if not isinstance(self.quant_des_path, str | os.PathLike | None):
            raise ModelInitError(f"quant_des_path must be a path, got {self.quant_des_path!r}")
        if self.quant_algo is not None:
            self.quant_algo = _as_algorithm(self.quant_algo, "quant_algo", FOR_LINEAR + FOR_ATTENTION)
        if self.quantized_layers is not None:
            self.quantized_layers = _as_table(self.quantized_layers, "quantized_layers", FOR_LINEAR + FOR_ATTENTION)
        if self.exclude_layers is not None:
            self.exclude_layers = _as_names(self.exclude_layers, "exclude_layers")
        if self.dtype not in (torch.bfloat16, torch.float16):
            raise ModelInitError(
                f"dtype must be torch.bfloat16 or torch.float16, got {self.dtype!r}. "
                "For float32, call model.float() afterwards"
            )
        if not isinstance(self.use_nz, bool | None):
            raise ModelInitError(f"use_nz must be a bool or None, got {self.use_nz!r}")
        _check_unsupported_options(self)


@dataclass
class OnlineQuantConfig:
    """How to quantise a model from its own weights. Globs take `*`, `?`, `[0-4]` and `{a,b}`.

    Attributes:
        quant_type: W8A8_DYNAMIC or W8A8_MXFP8, for every linear layer.
        fallback_layers: From names or globs to W16A16, which leaves a layer alone, or to another algorithm. W8A8 means
            W8A8_DYNAMIC. An exact name wins, and then the first glob that matches.
        fa_layers: Globs on the names or the class names of the attention modules that get a `fa_quant`.
        fa_quant_type: FP8_DYNAMIC. It and `fa_layers` need each other.
    """

    quant_type: QuantAlgorithm | str = QuantAlgorithm.W8A8_DYNAMIC
    fallback_layers: Mapping[str, QuantAlgorithm | str] | None = None
    fa_layers: Iterable[str] | None = None
    fa_quant_type: QuantAlgorithm | str | None = None
    timestep_config: None = None
    mxfp4_scale_alg: int | None = None
    mxfp4_dst_type_max: float = _MXFP4_MAXIMUM

    def __post_init__(self) -> None:
        self.quant_type = _as_algorithm(self.quant_type, "quant_type", FOR_LINEAR)
        if self.fallback_layers is not None:
            choices = (QuantAlgorithm.W16A16, QuantAlgorithm.W8A8, *FOR_LINEAR)
            self.fallback_layers = _as_table(self.fallback_layers, "fallback_layers", choices)
        if self.fa_layers is not None:
            self.fa_layers = _as_names(self.fa_layers, "fa_layers")
        if self.fa_quant_type is not None:
            self.fa_quant_type = _as_algorithm(self.fa_quant_type, "fa_quant_type", FOR_ATTENTION)
        if bool(self.fa_layers) != bool(self.fa_quant_type):
            raise ModelInitError("fa_layers and fa_quant_type must be given together")
        _check_unsupported_options(self)

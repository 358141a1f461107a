"""Fast, checked operators for diffusion transformers on Ascend NPU, CPU and CUDA."""

import importlib
from typing import Any

# First: it imports torch in a way that survives a broken torch_npu, and registers the operators.
from ._native import loader as _loader  # noqa: F401

# isort: split
from . import _cuda, _npu  # noqa: F401
from .cache_agent import CacheAgent, CacheConfig
from .integrations.sparsify import calibrate, register_family, sparsify
from .layers import (
    Linear,
    RMSNorm,
    attention_forward,
    attention_forward_varlen,
    fast_layernorm,
    get_activation_layer,
    layernorm_scale_shift,
    quant_attention,
    rotary_position_embedding,
    sparse_attention,
)
from .ops import rain_fusion_attention
from .quantization import OnlineQuantConfig, QuantConfig, TimestepManager, TimestepPolicyConfig, quantize
from .utils import ParametersInvalid

__version__ = "0.2.0"
__all__ = [
    "CacheAgent",
    "CacheConfig",
    "Linear",
    "OnlineQuantConfig",
    "ParametersInvalid",
    "QuantConfig",
    "RMSNorm",
    "TimestepManager",
    "TimestepPolicyConfig",
    "attention_forward",
    "attention_forward_varlen",
    "calibrate",
    "evaluate",
    "fast_layernorm",
    "get_activation_layer",
    "layernorm_scale_shift",
    "probe",
    "quant_attention",
    "quantize",
    "rain_fusion_attention",
    "register_family",
    "rotary_position_embedding",
    "sparse_attention",
    "sparsify",
]


def __getattr__(name: str) -> Any:
    """Imports the tools, which most programs never need."""
    if name == "evaluate":
        return importlib.import_module(".evaluation", __name__).evaluate
    if name == "probe":
        return importlib.import_module(".probe", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Fast, checked operators for diffusion transformers on Ascend NPU, CPU and CUDA."""

# First: it imports torch in a way that survives a broken torch_npu, and registers the operators.
from ._native import loader as _loader  # noqa: F401

# isort: split
from .ops.attention import rain_fusion_attention
from .rainfusion.attention import sparse_attention
from .utils import ParametersInvalid

__version__ = "0.1.0"
__all__ = ["ParametersInvalid", "rain_fusion_attention", "sparse_attention"]

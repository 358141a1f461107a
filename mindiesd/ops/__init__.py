"""Thin typed wrappers of the operators. They raise ParametersInvalid where an operator blames an argument."""

from .._attention import public  # noqa: F401  (it gives the operators their fakes and gradients)
from .._registry import fused_layers  # noqa: F401
from .attention import block_sparse_attention, rain_fusion_attention
from .elementwise import fast_gelu, mul_add, muls_add, residual_gate_add
from .laser import la, la_preprocess
from .matmul import batchmatmulv2, batchmatmulv3, batchmatmulv3duo, matmulv2
from .norm import adaln, adaln_v2, layernorm, rms_norm
from .rotary import norm_rope_concat, rope

__all__ = [
    "adaln",
    "adaln_v2",
    "batchmatmulv2",
    "batchmatmulv3",
    "batchmatmulv3duo",
    "block_sparse_attention",
    "fast_gelu",
    "la",
    "la_preprocess",
    "layernorm",
    "matmulv2",
    "mul_add",
    "muls_add",
    "norm_rope_concat",
    "rain_fusion_attention",
    "residual_gate_add",
    "rms_norm",
    "rope",
]

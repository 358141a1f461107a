"""MindIE-SD's layer functions and modules, built on mindiesd.ops."""

from .activation import get_activation_layer
from .adalayernorm import layernorm_scale_shift
from .flash_attn import attention_forward, attention_forward_varlen
from .linear import Linear
from .muls_add import muls_add
from .norm import RMSNorm, fast_layernorm
from .quant import quant_attention
from .residual_gate_add import residual_gate_add
from .rope import rotary_position_embedding
from .sparse import sparse_attention

__all__ = [
    "Linear",
    "RMSNorm",
    "attention_forward",
    "attention_forward_varlen",
    "fast_layernorm",
    "get_activation_layer",
    "layernorm_scale_shift",
    "muls_add",
    "quant_attention",
    "residual_gate_add",
    "rotary_position_embedding",
    "sparse_attention",
]

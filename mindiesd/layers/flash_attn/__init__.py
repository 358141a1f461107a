"""Import paths of MindIE-SD. Callers reach the modules as attributes, without importing them."""

from . import sparse_flash_attn, sparse_flash_attn_rf_v2, sparse_flash_attn_rf_v3

# As in MindIE-SD, these two attributes are the functions, while importing the same paths gives the modules.
from .attention_forward import attention_forward
from .attention_forward_varlen import attention_forward_varlen

__all__ = [
    "attention_forward",
    "attention_forward_varlen",
    "sparse_flash_attn",
    "sparse_flash_attn_rf_v2",
    "sparse_flash_attn_rf_v3",
]

"""MindIE-SD's functions for 8-bit attention."""

from . import block_quant
from .attention import quant_attention

__all__ = ["block_quant", "quant_attention"]

"""An import path of MindIE-SD."""

from ...rainfusion.attention import sparse_attention

__all__ = ["sparse_attention"]

"""An import path of MindIE-SD."""

from ..sparse import sparse_attention

__all__ = ["sparse_attention"]

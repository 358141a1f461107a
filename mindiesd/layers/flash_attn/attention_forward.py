"""An import path of MindIE-SD."""

from ..attention import attention_forward

__all__ = ["attention_forward"]

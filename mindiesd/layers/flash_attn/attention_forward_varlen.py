"""An import path of MindIE-SD."""

from ..attention import attention_forward_varlen

__all__ = ["attention_forward_varlen"]

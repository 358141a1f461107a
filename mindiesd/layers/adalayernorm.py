"""An import path of MindIE-SD."""

from .norm import layernorm_scale_shift

__all__ = ["layernorm_scale_shift"]

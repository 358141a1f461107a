"""An import path of MindIE-SD."""

from ..ops import residual_gate_add

__all__ = ["residual_gate_add"]

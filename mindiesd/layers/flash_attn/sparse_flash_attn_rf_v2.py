"""An import path of MindIE-SD."""

from ...ops import rain_fusion_attention

__all__ = ["rain_fusion_attention"]

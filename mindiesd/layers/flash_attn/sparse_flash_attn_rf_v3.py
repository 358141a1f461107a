"""An import path of MindIE-SD."""

from ..attention import rain_fusion_attention_v3

__all__ = ["rain_fusion_attention_v3"]

"""RainFusion in diffusers' Wan, HunyuanVideo and FLUX transformers."""

from ._switch import disable_rainfusion, enable_rainfusion

__all__ = ["disable_rainfusion", "enable_rainfusion"]

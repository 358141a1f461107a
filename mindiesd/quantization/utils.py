"""An import path of MindIE-SD."""

from .timestep import TimestepManager

__all__ = ["TimestepManager"]

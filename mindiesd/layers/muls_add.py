"""An import path of MindIE-SD."""

from ..ops import muls_add

__all__ = ["muls_add"]

"""An import path of MindIE-SD."""

from ..log import logger

__all__ = ["logger"]

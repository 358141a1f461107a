"""An import path of MindIE-SD."""

from .logging import logger

__all__ = ["logger"]

"""An import path of MindIE-SD."""

from .backend import MindieSDBackend

__all__ = ["MindieSDBackend"]

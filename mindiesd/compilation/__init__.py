"""A torch.compile back end that swaps the subgraphs our operators compute for those operators."""

from .backend import MindieSDBackend, default_backend
from .compiliation_config import CompilationConfig, FusionPatterns
from .report import FusionReport

__all__ = ["CompilationConfig", "FusionPatterns", "FusionReport", "MindieSDBackend", "default_backend"]

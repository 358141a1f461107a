"""Sparse attention in any model. It imports no model library."""

from ._calibrate import calibrate
from ._plan import Plan
from ._report import Report
from ._sparsify import Sparsified, sparsify
from ._steps import step

__all__ = ["Plan", "Report", "Sparsified", "calibrate", "sparsify", "step"]

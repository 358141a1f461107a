"""Sparse attention in any model. It imports no model library."""

from .calibration import calibrate
from .entry import Sparsified, sparsify
from .models.families import register_family
from .models.thread import step
from .plan import Plan
from .report import Report

__all__ = ["Plan", "Report", "Sparsified", "calibrate", "register_family", "sparsify", "step"]

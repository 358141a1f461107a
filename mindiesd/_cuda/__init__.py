"""CUDA's Python side. Importing it registers the kernels, which import Triton at their first call."""

from . import attend_8bit, attention, backward, dense, linear, rows, steps  # noqa: F401

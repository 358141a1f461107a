"""CUDA's Python side. Importing it registers the kernels, which import Triton at their first call."""

from . import attention, backward, dense, rows, steps  # noqa: F401

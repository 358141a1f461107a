"""Portable GPU kernels. Imported at the first CUDA call, because importing Triton is slow."""

from ..support import refuse, triton_problem

refuse(triton_problem())

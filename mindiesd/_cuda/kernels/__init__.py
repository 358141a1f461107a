"""Portable GPU kernels. Imported at the first CUDA call, because importing Triton is slow."""

from ..support import require_triton

require_triton()

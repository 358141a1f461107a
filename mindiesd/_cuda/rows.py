"""Connects csrc/cuda/layers.cpp to the Triton kernel, which is imported at the first call."""

from typing import Any

import torch


def _run_rows(*arguments: Any) -> None:
    from .kernels.rows import run_rows

    run_rows(*arguments)


_library = torch.library.Library("mindiesd_internal", "IMPL")
# For every device, so that Triton's interpreter can run it on CPU tensors.
_library.impl("run_rows", _run_rows, "CompositeExplicitAutograd")

"""CUDA's attention kernels in order of priority. The first that has no objection serves a run of equal samples."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._native.loader import native
from .run import Run, copy_engine_can_read
from .support import architecture, why_not_triton

SWITCH = "MINDIESD_CUDA_KERNEL"
_TILE = 128


class Kernel(NamedTuple):
    name: str
    serves: str
    unavailable: Callable[[torch.device], str | None]  # why it cannot run on a GPU at all
    refusal: Callable[[Run], str | None]  # why it cannot serve a call
    launch: Callable[[Run], None] | str  # or the name of a C++ operator, for csrc/cuda/attention.cpp to call


def _hopper_unavailable(device: torch.device) -> str | None:
    if native.hopper_problem:
        return native.hopper_problem
    name = architecture(device)
    return None if name == "sm_90" else f"it needs sm_90, and this GPU is {name}"


def _hopper_refusal(run: Run) -> str | None:
    dtype, size = run.query.dtype, run.query.shape[3]
    if dtype == torch.float32 or size not in (64, 128):
        return f"it needs float16 or bfloat16 and head size 64 or 128, got {dtype} and {size}"
    if run.block_q % _TILE or run.block_kv % _TILE:
        return f"it needs block sizes that are multiples of {_TILE}, got {run.block_q} and {run.block_kv}"
    if not all(map(copy_engine_can_read, (run.query, run.key, run.value))):
        return "it needs contiguous channels, and addresses and strides that are positive multiples of 16 bytes"
    return None


def _launch_triton(run: Run) -> None:
    from .kernels.attention import attend_run

    attend_run(run)


HOPPER = Kernel(
    "hopper",
    f"float16 and bfloat16, head size 64 or 128, and blocks in multiples of {_TILE}",
    _hopper_unavailable,
    _hopper_refusal,
    "mindiesd_internal::attend_run_hopper",
)
KERNELS = (HOPPER, Kernel("triton", "every call", why_not_triton, lambda run: None, _launch_triton))


def why_not(kernel: Kernel, device: torch.device) -> str | None:
    """Why the kernel will serve no call on this GPU."""
    choice, names = os.environ.get(SWITCH) or "auto", ["auto", *(each.name for each in KERNELS)]
    if choice not in names:
        raise RuntimeError(f"{SWITCH} must be one of {', '.join(names)}, got {choice!r}")
    return kernel.unavailable(device) if choice in ("auto", kernel.name) else f"{SWITCH} is {choice}"


def describe_kernels(device: torch.device) -> dict[str, str]:
    reasons = {kernel: why_not(kernel, device) for kernel in KERNELS}
    return {k.name: f"not used: {reason}" if reason else f"serves {k.serves}" for k, reason in reasons.items()}


def choose_kernel(run: Run) -> Kernel:
    # Both kernels count a row's tiles in 32 bits.
    width = run.indices.shape[3]
    if width * (min(run.block_kv, max(_TILE, 2 * run.key.shape[2])) // 16 + 1) >= 2**31:
        raise RuntimeError(f"invalid argument: select_idx is too wide for CUDA, got {width} entries per row")
    objections = []
    for kernel in KERNELS:
        if not (reason := why_not(kernel, run.query.device) or kernel.refusal(run)):
            return kernel
        objections.append(f"{kernel.name} cannot serve this call: {reason}")
    raise RuntimeError("; ".join(objections))


def _attend_run(*arguments: Any) -> str:
    run = Run(*arguments)
    launch = choose_kernel(run).launch
    if isinstance(launch, str):
        return launch
    launch(run)
    return ""


_library = torch.library.Library("mindiesd_internal", "IMPL")
# For every device, so that Triton's interpreter can run it on CPU tensors.
_library.impl("attend_run", _attend_run, "CompositeExplicitAutograd")

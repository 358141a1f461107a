"""Which GPUs and which versions of Triton the kernels support."""

import functools
import importlib.util
import os

import torch
from packaging.version import Version

OLDEST_TRITON, NEWEST_TRITON = (3, 3), (3, 9)  # the Makefile installs both for the tests
ALLOW_NEWER = "MINDIESD_ALLOW_NEWER_TRITON"


@functools.cache
def _triton_release() -> tuple[int, ...]:
    """Asks the module, because torch's builds of it go by several package names."""
    if not importlib.util.find_spec("triton"):
        return ()
    import triton

    return Version(triton.__version__).release


def triton_version() -> tuple[int, ...] | None:
    return _triton_release()[:2] or None


@functools.cache
def architecture(device: torch.device) -> str:
    """Such as sm_90 or gfx942. CPU tensors come only under the interpreter, which imitates Hopper."""
    if device.type != "cuda":
        return "sm_90"
    if torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def capability(device: torch.device) -> int | None:
    """The number of an NVIDIA architecture."""
    name = architecture(device)
    return int(name[3:]) if name.startswith("sm_") else None


def is_tested_triton() -> bool:
    return OLDEST_TRITON <= (triton_version() or ()) <= NEWEST_TRITON


def triton_problem() -> str | None:
    if not (version := triton_version()):
        return "Triton is not installed"
    found = "it needs Triton {}.{} to {}.{}, and this is {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON, *version)
    if version < OLDEST_TRITON:
        return found
    if version > NEWEST_TRITON and os.environ.get(ALLOW_NEWER) != "1":
        return f"{found}. To try it anyway, set {ALLOW_NEWER}=1 and run `mindiesd check --device cuda`"
    return None


def gpu_problem(device: torch.device) -> str | None:
    if (number := capability(device)) and number < 80:
        return f"it needs an Ampere GPU (sm_80) or later, and this GPU is sm_{number}"
    if number and number >= 120 and _triton_release() == (3, 3, 0):
        return f"Triton 3.3.0 cannot compile for sm_{number}. Install torch 2.7.1 or later, with its Triton"
    return None


def why_not_triton(device: torch.device) -> str | None:
    return triton_problem() or gpu_problem(device)


def refuse(problem: str | None) -> None:
    if problem:
        raise RuntimeError(f"mindiesd cannot run this on the GPU: {problem}")

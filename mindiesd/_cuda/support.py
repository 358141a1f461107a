"""Which GPUs and which versions of Triton the kernels support."""

import functools
import importlib.util

import torch
from packaging.version import Version

from ..utils.log import logger

OLDEST_TRITON, NEWEST_TRITON = (3, 3), (3, 9)  # the Makefile installs both for the tests
TRITON_RANGE = "{}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)
VOLTA, AMPERE = 70, 80


@functools.cache
def triton_version() -> tuple[int, ...] | None:
    """Asks the module, because torch's builds of it go by several package names."""
    if not importlib.util.find_spec("triton"):
        return None
    import triton

    return Version(triton.__version__).release[:2]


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


def triton_problem() -> str | None:
    if not (version := triton_version()):
        return "Triton is not installed"
    if version < OLDEST_TRITON:
        return "Triton {}.{} is too old: the kernels need Triton {}".format(*version, TRITON_RANGE)
    return None


def triton_doubt() -> str | None:
    """A newer Triton comes with a newer torch and usually works, so it is refused only once it has failed."""
    if (version := triton_version()) and version > NEWEST_TRITON:
        return "Triton {}.{} is newer than those tested, {}".format(*version, TRITON_RANGE)
    return None


def gpu_problem(device: torch.device, oldest: int = AMPERE) -> str | None:
    if (number := capability(device)) and number < oldest:
        family = "an Ampere" if oldest == AMPERE else "a Volta"
        return f"it needs {family} GPU (sm_{oldest}) or later, and this GPU is sm_{number}"
    return None


def require_triton() -> None:
    if problem := triton_problem():
        raise RuntimeError(f"mindiesd cannot run this on the GPU: {problem}")
    if doubt := triton_doubt():
        logger.warning("%s. Run `mindiesd check --device cuda` to see whether the kernels are right with it.", doubt)

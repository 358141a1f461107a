"""What a result depends on, for saved results and bug reports."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._cuda.attention import HOPPER
from .._native.loader import native

# By name rather than by prefix where a secret could hide: this is pasted in public.
_VARIABLES = re.compile(
    r"MINDIESD_\w+|MINDIE_LOG_LEVEL|OMP_NUM_THREADS|TASK_QUEUE_ENABLE|CUDA_(VISIBLE_DEVICES|LAUNCH_BLOCKING)"
    r"|ASCEND_(HOME_PATH|OPP_PATH|CUSTOM_OPP_PATH|RT_VISIBLE_DEVICES|LAUNCH_BLOCKING)|PYTORCH_\w+_ALLOC_CONF"
)


def aclnn_libraries() -> dict[str, str]:
    """Where each function that an operator calls was found."""
    return {name: native.facts.aclnn_library(name) or "not found" for name in native.facts.aclnn_functions()}


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()


def _instruction_set() -> str:
    try:
        return native.facts.instruction_set()
    except RuntimeError as error:  # a bad MINDIESD_CPU_ISA; the operators will say so too
        return str(error).splitlines()[0]


def _cann_version(part: str) -> str:
    query = getattr(torch.get_device_module("npu").utils, "get_cann_version", None)  # absent from older torch_npu
    return (query and query(part)) or "unknown"


def describe(device: torch.device) -> dict[str, Any]:
    """Runs no operator, so it works where they are broken."""
    facts: dict[str, Any] = {
        "mindiesd": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "compiler": native.facts.compiler,
        "system": platform.platform(),
        "device": _processor() if device.type == "cpu" else torch.get_device_module(device).get_device_name(device),
    }
    if device.type == "cpu":
        facts |= {"instruction set": _instruction_set(), "threads": torch.get_num_threads()}
    elif device.type == "cuda":
        facts |= {"CUDA": torch.version.cuda, "triton": installed_version("triton")}
        facts["Hopper kernel"] = HOPPER.unavailable(device) or "available"
    else:
        facts |= {
            "torch_npu": native.target.torch_npu,
            "CANN": _cann_version("CANN"),
            "driver": _cann_version("DRIVER"),
        }
        facts |= aclnn_libraries()
    return facts | {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)}

"""`mindiesd info`."""

import json
import platform
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .. import __version__
from .._cuda.attention import KERNELS, describe_kernels
from .._cuda.support import why_not_triton
from .._native.loader import native
from ..testing.accuracy import assert_accurate
from ..testing.attention import RAINFUSION
from ..testing.record import find_operator, to_device
from .environment import aclnn_libraries, installed_version
from .options import AsJson


def _try_attention(device: str) -> str:
    arguments = RAINFUSION.samples[0].make(torch.float16)
    exact, plain = (RAINFUSION.reference(arguments, dtype)[0] for dtype in (torch.float64, torch.float16))
    try:
        out, _ = find_operator(RAINFUSION.operators[0])(**to_device(arguments, device))
        assert_accurate(out, exact, plain)
    except Exception as error:
        return f"fails: {str(error).strip().splitlines()[0] if str(error).strip() else repr(error)}"
    return "works"


def _cpu() -> dict[str, Any]:
    status = _try_attention("cpu")
    return {
        "status": status,
        "instruction_set": native.facts.instruction_set() if status == "works" else None,
        "instruction_sets": native.facts.instruction_sets(),
        "threads": torch.get_num_threads(),
    }


def _npu() -> dict[str, Any]:
    built = {"built": (native.folder / "libmindiesd_npu.so").exists()}
    if native.npu_problem:
        return {"status": f"unavailable: {native.npu_problem}", **built}
    runtime = torch.get_device_module("npu")
    if not runtime.is_available():
        return {"status": "unavailable: torch_npu sees no device", **built}
    return {"status": _try_attention("npu"), **built, "device": runtime.get_device_name(), **aclnn_libraries()}


def _cuda() -> dict[str, Any]:
    if not torch.cuda.is_available():
        status = f"unavailable: {'no GPU is visible' if torch.version.cuda else 'torch has no CUDA'}"
        return {
            "status": status,
            "attention": "\n".join(f"{k.name.capitalize()} would serve {k.serves}" for k in KERNELS),
            "backward": "Triton would serve every call",
        }
    device = torch.device("cuda", torch.cuda.current_device())
    kernels, problem = describe_kernels(device), why_not_triton(device)
    return {
        "status": _try_attention("cuda"),
        "device": torch.cuda.get_device_name(),
        "attention": "\n".join(f"{name.capitalize()} {use}" for name, use in kernels.items()),
        "backward": f"Triton not used: {problem}" if problem else "Triton serves every call",
        "triton": installed_version("triton"),
    }


def collect() -> dict[str, dict[str, Any]]:
    return {
        "versions": {
            "mindiesd": __version__,
            "python": platform.python_version(),
            "torch": native.target.torch,
            "torch_npu": native.target.torch_npu,
        },
        "build": {"folder": str(native.folder), "torch": native.facts.torch_version, "compiler": native.facts.compiler},
        "cpu": _cpu(),
        "cuda": _cuda(),
        "npu": _npu(),
    }


def info(as_json: AsJson = False) -> None:
    """Show versions, and try a small attention on each back end."""
    report = collect()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    table = Table(box=None, show_header=False)
    table.add_column(style="bold")
    table.add_column()
    table.add_column(overflow="fold")
    for section, facts in report.items():
        for row, (name, value) in enumerate(facts.items()):
            shown = ", ".join(value) if isinstance(value, list) else "-" if value is None else str(value)
            table.add_row("" if row else section, name.replace("_", " "), Text(shown))
    Console().print(table)

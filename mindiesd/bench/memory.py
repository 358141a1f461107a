"""How much memory one call takes at its peak."""

import ctypes
from pathlib import Path

import torch

from .race import Run


def _resident_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024


def peak_growth(run: Run, device: torch.device) -> int | None:
    """In bytes, the result included. None where the system does not tell, but it runs the call there too."""
    if device.type != "cpu":
        runtime = torch.get_device_module(device)
        runtime.reset_peak_memory_stats(device)
        before = runtime.memory_allocated(device)
        run()
        return runtime.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (AttributeError, OSError):
        run()
        return None
    before = _resident_bytes("VmRSS:")
    run()
    return max(_resident_bytes("VmHWM:") - before, 0)  # the kernel's counts lag a little

import itertools
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindiesd.testing.accuracy import judge

ROOT = Path(__file__).parents[1]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_against_reference(record, arguments, device, call=None):
    judge(record, arguments, device, call).check()


def has_fp8(device):
    return device != "npu" or torch.npu.get_device_name().startswith("Ascend950")


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


class LargestTensor(TorchDispatchMode):
    """Watches how many elements the largest new allocation has."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


def peak_bytes(function):
    """The most that torch's CPU allocator held at once beyond what it held before, inside operators too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def run(*command, check=True, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, f"{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result


def run_python(code, python=sys.executable, **options):
    return run(python, "-c", textwrap.dedent(code), **options)

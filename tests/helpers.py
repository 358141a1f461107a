import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindiesd.testing.record import assert_accurate, find_operator, to_device

ROOT = Path(__file__).parents[1]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_against_reference(record, arguments, device, call=None):
    """Runs the record's operator, or `call`, on a copy of the CPU arguments, and judges every output."""
    dtype = next(value.dtype for value in arguments.values() if isinstance(value, torch.Tensor))
    results = as_tuple((call or find_operator(record.operators[0]))(**to_device(arguments, device)))
    exact, plain = (record.reference(arguments, precision) for precision in (torch.float64, dtype))
    assert len(results) == len(exact)
    for index, result in enumerate(results):
        assert result.is_contiguous()
        assert result.dtype == plain[index].dtype
        assert result.device.type == torch.device(device).type
        if result.device.type == "npu" and index in record.nan_on_npu:
            assert result.shape == exact[index].shape
            assert result.isnan().all()
        else:
            assert_accurate(result, exact[index], plain[index], dtype if record.rounds_as_input else None)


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


def run(*command, check=True, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, f"{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result


def run_python(code, python=sys.executable, **options):
    return run(python, "-c", textwrap.dedent(code), **options)

import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from mindiesd.testing.record import assert_accurate, find_operator, to_device

ROOT = Path(__file__).parents[1]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_against_reference(record, arguments, device, call=None):
    """Runs the record's operator, or `call`, on a copy of the CPU arguments, and judges every output."""
    dtype = next(value.dtype for value in arguments.values() if isinstance(value, torch.Tensor))
    results = (call or find_operator(record.operators[0]))(**to_device(arguments, device))
    exact, plain = (record.reference(arguments, precision) for precision in (torch.float64, dtype))
    for index, result in enumerate(results):
        assert result.is_contiguous()
        assert result.dtype == plain[index].dtype
        assert result.device.type == torch.device(device).type
        if result.device.type == "npu" and index in record.nan_on_npu:
            assert result.shape == exact[index].shape
            assert result.isnan().all()
        else:
            assert_accurate(result, exact[index], plain[index])


def run(*command, check=True, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, f"{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result


def run_python(code, python=sys.executable, **options):
    return run(python, "-c", textwrap.dedent(code), **options)

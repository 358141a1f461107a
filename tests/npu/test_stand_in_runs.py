"""Runs the NPU tests through the real torch_npu on the stand-in, once per configuration."""

import sys

import pytest

from .. import cann
from ..helpers import ROOT, run, run_python

BINDING, SPARSE = "tests/npu/test_binding.py", "tests/npu/test_sparse.py"
RECORDS, DENSE = "tests/ops/test_records.py", "tests/layers/test_attention.py"
FP8 = "tests/sparse/test_8bit.py", "tests/layers/test_fp8_operands.py"
QUANTIZED = "tests/npu/test_quantized.py", "tests/quantization/test_layer.py"
CONFIGURATIONS = {
    "default_queue": ({"TASK_QUEUE_ENABLE": "1"}, ["tests"]),
    "a3_without_a_queue": ({"TASK_QUEUE_ENABLE": "0", "STAND_IN_CHIP": "Ascend910_9391"}, [BINDING]),
    "queue_level_2": ({"TASK_QUEUE_ENABLE": "2"}, [BINDING]),
    "ascend950": (
        {"STAND_IN_CHIP": "Ascend950PR_9589"},
        [
            RECORDS,
            "tests/ops/test_attention.py",
            "tests/ops/test_gradients.py",
            "tests/npu/test_950.py",
            "tests/npu/test_flash.py",
            SPARSE,
            *FP8,
            *QUANTIZED,
            "-k",
            "(test_sample or test_attention or test_sparse.py or test_950 or test_flash or 8bit or fp8"
            " or test_quantized or (test_gradients.py and attention)) and not (long_masks or clusters)",
        ],
    ),
    "first_generation": (
        {"STAND_IN_CHIP": "Ascend910A"},
        [RECORDS, DENSE, "-k", "(test_sample and (norm or rope or adaln or la-)) or test_head_first or test_varlen"],
    ),
}


@pytest.mark.session
@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_npu_suite(configuration, stand_in_folder):
    settings, selection = CONFIGURATIONS[configuration]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "npu", *selection]
    summary = run(*command, env=cann.environment(stand_in_folder, **settings), cwd=ROOT).stdout.splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary


def test_an_older_cann(stand_in_folder, tmp_path):
    code = """
import mindiesd, pytest, torch
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import to_device
from tests import cann
tables = to_device(AttentionCase().with_tables(torch.float16), "npu")
mask = to_device(AttentionCase().with_mask(torch.float16), "npu")
from tests.cann import host_aten
host_aten.install()

with pytest.raises(RuntimeError, match=r"aclnnBlockSparseAttentionGetWorkspaceSize was not found.*CANN 9.0.0"):
    torch.ops.mindiesd.block_sparse_attention(**mask)
assert torch.ops.mindiesd.rainfusionattention(**tables)[0].isfinite().all()

# It has no backward kernel either.
leaves = {name: tables[name].requires_grad_() for name in ("query", "key", "value")}
torch.ops.mindiesd.rainfusionattention(**tables)[0].sum().backward()
assert all(x.grad.isfinite().all() for x in leaves.values())

# It accepts the RMS types of aclnnNormRopeConcat, and fails at their launch.
from mindiesd.testing.rotary import RECORDS
from tests.helpers import check_against_reference
controls, arguments = cann.Controls(), RECORDS[1].samples[1].make(torch.float16)
controls.pretend_to_capture(True)
with host_aten.counting() as ledger:
    torch.ops.mindiesd.norm_rope_concat(**to_device(arguments, "npu"))
assert ledger.waits == sum(map(torch.is_tensor, arguments.values())), "finding that out must not wait under capture"
controls.pretend_to_capture(False)
check_against_reference(RECORDS[1], arguments, "npu")
assert torch.ops.mindiesd.fast_gelu(torch.zeros(1).npu()).item() == 0, "the queue must still work"
controls.assert_no_leaks()
"""
    environment = cann.environment(cann.as_cann_8_5(stand_in_folder, tmp_path), STAND_IN_CANN="8.5")
    result = run_python(code, env=environment, cwd=ROOT)
    assert "composing norm_rope_concat from other operators" in result.stderr

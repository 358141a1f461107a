"""Runs the NPU tests through the real torch_npu on the stand-in, once per configuration."""

import sys

import pytest

from .. import cann
from ..helpers import ROOT, run, run_python

CONFIGURATIONS = {
    "default_queue": ({"TASK_QUEUE_ENABLE": "1"}, ["tests"]),
    "no_queue": ({"TASK_QUEUE_ENABLE": "0"}, ["tests/npu"]),
    "queue_level_2": ({"TASK_QUEUE_ENABLE": "2"}, ["tests/npu"]),
    "ascend950": ({"STAND_IN_CHIP": "Ascend950PR_9589"}, ["tests/ops", "-k", "test_sample or test_attention"]),
    "first_generation": (
        {"STAND_IN_CHIP": "Ascend910A"},
        ["tests/ops/test_records.py", "-k", "test_sample and (norm or rope or adaln)"],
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


def test_an_older_cann(tmp_path):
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

# That release also lacks the RMS types of aclnnNormRopeConcat.
from mindiesd.testing.rotary import RECORDS
from tests.helpers import check_against_reference
check_against_reference(RECORDS[1], RECORDS[1].samples[1].make(torch.float16), "npu")
cann.Controls().assert_no_leaks()
"""
    result = run_python(code, env=cann.environment(cann.build(tmp_path, "-DOLD_CANN")), cwd=ROOT)
    assert "composing norm_rope_concat from other operators" in result.stderr

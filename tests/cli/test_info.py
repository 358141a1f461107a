import json
from unittest.mock import patch

import pytest
import torch
from typer.testing import CliRunner

from mindiesd._cuda import support
from mindiesd.cli import app
from mindiesd.cli.info import _cuda


def test_the_table_shows_versions_and_back_ends():
    result = CliRunner().invoke(app, ["info"])
    assert result.exit_code == 0
    assert all(word in result.stdout for word in (torch.__version__, "cpu", "works", "npu"))


def test_a_broken_back_end_says_why(monkeypatch):
    monkeypatch.setenv("MINDIESD_CPU_ISA", "avx9")
    status = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["cpu"]["status"]
    assert status.startswith("fails: MINDIESD_CPU_ISA")


@pytest.mark.parametrize(
    ("gpu", "triton", "use"),
    [
        ("sm_120", (3, 6), "Triton serves every call"),
        ("gfx942", (3, 6), "Triton serves every call"),
        ("sm_75", (3, 6), "Triton not used: it needs an Ampere GPU"),
        ("sm_80", (3, 2), "Triton not used: it needs Triton 3.3"),
    ],
)
def test_it_says_whether_triton_serves_each_pass(gpu, triton, use):
    with (
        patch.multiple(torch.cuda, is_available=lambda: True, current_device=int, get_device_name=lambda: gpu),
        patch.multiple(support, architecture=lambda _: gpu, triton_version=lambda: triton),
        patch("mindiesd._cuda.attention.architecture", lambda _: gpu),
        patch("mindiesd.cli.info._try_attention"),
    ):
        report = _cuda()
    assert use in report["attention"] and report["backward"].startswith(use)

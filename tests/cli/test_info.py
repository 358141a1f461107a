import json

import torch
from typer.testing import CliRunner

from mindiesd.cli import app


def test_the_table_shows_versions_and_back_ends():
    result = CliRunner().invoke(app, ["info"])
    assert result.exit_code == 0
    assert all(word in result.stdout for word in (torch.__version__, "cpu", "works", "npu"))


def test_a_broken_back_end_says_why(monkeypatch):
    monkeypatch.setenv("MINDIESD_CPU_ISA", "avx9")
    status = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["cpu"]["status"]
    assert status.startswith("fails: MINDIESD_CPU_ISA")

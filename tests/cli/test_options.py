import pytest
from typer.testing import CliRunner

from mindiesd.cli import app


def test_no_repeated_option_is_lost_in_silence(tmp_path):
    words = ["check", "--sample", "plain", "--sample=empty", "--dtype", "fp16", "--dtype", "fp32", "--json", "--json"]
    for name in ("rms_norm", "fast_gelu"):
        (tmp_path / name).write_text(name)
        words += ["-f", str(tmp_path / name)]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert '"rms_norm"' in result.stdout and '"fast_gelu"' in result.stdout
    assert result.stderr == "warning: --sample takes one value, so only its last is used\n"


@pytest.mark.parametrize("command", [("check", "--file"), ("bench", "rope", "--quick", "--baseline")], ids=str)
def test_a_huge_file_is_refused_unread(command, mindiesd, tmp_path):
    with open(tmp_path / "weights.bin", "wb") as file:
        file.truncate(2**40)
    assert "1048576" in (said := mindiesd(*command, file.name, code=2)) or "limit of 64 MiB" in said

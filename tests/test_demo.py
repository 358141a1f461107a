import os
import sys

from .helpers import ROOT, run

DEMO = ROOT / "examples/demo.py"


def test_synthetic_input(tmp_path):
    lines = run(sys.executable, DEMO, "--synthetic", "--picture", tmp_path / "blocks.png").stdout.splitlines()
    errors = [float(line.split()[-1]) for line in lines[3:9]]
    assert [line.split()[0] for line in lines[3:9]] == ["RainFusion"] * 3 + ["clustered"] * 3
    assert errors[:3] == sorted(set(errors[:3]))
    assert all(clustered < by_position for by_position, clustered in zip(errors[:3], errors[3:], strict=True))
    assert (tmp_path / "blocks.png").read_bytes().startswith(b"\x89PNG")


def test_without_a_network_it_offers_synthetic_input(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    result = run(sys.executable, DEMO, env=offline, check=False)
    assert result.returncode == 1
    assert "--synthetic" in result.stderr
    assert "Traceback" not in result.stderr

"""The editable install is the one that these tests run on."""

import json

import pytest
import torch

from .. import cann
from ..helpers import run
from .conftest import MAIN_JOB, Environment

pytestmark = pytest.mark.packaging


def test_an_isolated_build_uses_the_users_torch(installed):
    finds_the_backend = "assert torch._dynamo.lookup_backend('mindiesd').report.graphs == 0"
    result = installed.run(MAIN_JOB + finds_the_backend, MINDIESD_LOAD="release")
    assert result.stdout.strip() == str(installed.packages / "mindiesd/_native/prebuilt")
    assert (installed.packages / "torch").is_symlink()
    assert (installed.packages / "mindiesd/py.typed").exists()
    assert (installed.packages / "mindiesd_plugins.py").exists()
    report = json.loads(run(installed.folder / "bin/mindiesd", "info", "--json", env=installed.variables).stdout)
    assert report["build"]["torch"] == torch.__version__
    assert report["npu"] == {"status": "unavailable: torch_npu is not installed", "built": False}


def test_a_wheel_from_the_sdist_with_torch_npu(checkout, launcher, tmp_path, stand_in_folder):
    environment = Environment(tmp_path / "venv", launcher)
    run(
        environment.python,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path / "dist",
        checkout,
        env=environment.variables,
    )
    environment.install("--no-index", *tmp_path.glob("dist/*.whl"))
    assert not (environment.packages / "tests").exists()
    # With no CANN torch_npu cannot be imported, and that must cost only the NPU.
    assert environment.run(MINDIESD_LOAD="release").stderr == ""
    has_kernel = """
        import torch, mindiesd
        assert torch._C._dispatch_has_kernel_for_dispatch_key("mindie::rainfusionattention_mindie_sd", "PrivateUse1")
    """
    search_path = cann.environment(stand_in_folder)["LD_LIBRARY_PATH"]
    environment.run(has_kernel, MINDIESD_LOAD="release", LD_LIBRARY_PATH=search_path)

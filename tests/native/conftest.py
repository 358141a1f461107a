"""Clean copies of the project, and environments that share this one's torch instead of downloading it."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from ..helpers import ROOT, run, run_python

MAIN_JOB = """
import mindiesd, torch
q, k, v = torch.randn(3, 1, 2, 512, 64)
out = mindiesd.sparse_attention(q, k, v, sparse_type="rf_v2", latent_shape_q=(2, 16, 16))
torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v))
print(mindiesd._native.loader.native.folder)
"""


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    folder, recorded = tmp_path_factory.mktemp("objects"), Path(sys.prefix, "objects")  # by `make install`
    if recorded.is_dir():
        shutil.copytree(recorded, folder, dirs_exist_ok=True)
    return f"{sys.executable};-IS;{Path(__file__).with_name('quick_compiler.py')};reuse;{folder}"


class Environment:
    def __init__(self, folder, launcher, hidden=()):
        self.folder, self.python = folder, folder / "bin/python"
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.packages = next(folder.glob("lib/python*/site-packages"))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.startswith(("mindiesd", "__", *hidden)) and entry.suffix != ".pth":
                (self.packages / entry.name).symlink_to(entry)
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("MINDIESD_", "TORCH_DEVICE", "PYTHONPATH"))
        }
        self.variables = inherited | {
            "MINDIESD_CACHE_DIR": str(folder / "cache"),
            "CMAKE_CXX_COMPILER_LAUNCHER": launcher,
            "PIP_COMPILE": "0",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }

    def install(self, *arguments):
        run(self.python, "-m", "pip", "install", *arguments, env=self.variables, cwd=self.folder)

    def run(self, code=MAIN_JOB, check=True, **variables):
        return run_python(code, self.python, check=check, env=self.variables | variables, cwd=self.folder)


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout") / "with space"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "prebuilt", "*.egg-info", "__pycache__"))
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "test", cwd=folder)
    return folder


@pytest.fixture(scope="session")
def installed(checkout, launcher, tmp_path_factory):
    """From git under pip's build isolation, with no torch_npu."""
    environment = Environment(tmp_path_factory.mktemp("installed"), launcher, hidden=("torch_npu",))
    environment.install(f"git+{checkout.as_uri()}")
    return environment

"""Builds the native libraries against the torch that the user already has."""

import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NATIVE = Path("mindiesd", "_native")


def import_native(name: str) -> ModuleType:
    """Imports a module of mindiesd._native without importing mindiesd, which needs the libraries."""
    spec = importlib.util.spec_from_file_location("mindiesd_source", ROOT / "mindiesd/__init__.py")
    assert spec is not None
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{spec.name}._native.{name}")


def ask_installed_torch() -> dict[str, Any] | None:
    current = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # pip hides the user's packages from a build through these two variables.
    outside_isolation = {key: value for key, value in current.items() if key not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (current, outside_isolation):
        command = [sys.executable, str(ROOT / NATIVE / "target.py")]
        answer = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
        if facts := json.loads(answer.stdout.splitlines()[-1]):
            return facts
    return None


TORCH_FACTS = ask_installed_torch()


class BuildWithCMake(build_ext):
    def run(self) -> None:
        if TORCH_FACTS is None:
            raise SystemExit(f"mindiesd builds against torch, which {sys.executable} cannot find. Install it first.")
        in_checkout = self.inplace or self.editable_mode
        native = (ROOT if in_checkout else Path(self.build_lib).resolve()) / NATIVE
        target = import_native("target").Target(**TORCH_FACTS)
        shutil.rmtree(native / "prebuilt", ignore_errors=True)
        with tempfile.TemporaryDirectory() as work:
            import_native("builder").build(ROOT, target, Path(work), native / "prebuilt")
        if not in_checkout:
            shutil.rmtree(native / "source", ignore_errors=True)
            for file in import_native("stamp").source_files(ROOT):
                (native / "source" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(ROOT / file, native / "source" / file)


setup(
    ext_modules=[Extension("mindiesd._native.prebuilt._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    setup_requires=[] if TORCH_FACTS else ["torch"],
)

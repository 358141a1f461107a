"""Runs CMake."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

from . import stamp
from .target import Target

OLDEST_TORCH = (2, 7)


class BuildError(ImportError):
    """The native libraries could not be built."""


def _tool(name: str, folder_attribute: str) -> str:
    """Prefers the Python package's program, which works without an activated environment."""
    try:
        folder = getattr(importlib.import_module(name), folder_attribute, None)
    except ImportError:
        folder = None
    path = shutil.which(name, path=folder) or shutil.which(name)
    if path is None:
        raise BuildError(f"building mindiesd needs {name}: pip install {name}")
    return path


def _pybind11_folder() -> str:
    try:
        return importlib.import_module("pybind11").get_cmake_dir()
    except ImportError:
        raise BuildError("building mindiesd needs pybind11: pip install pybind11") from None


def _reason_to_skip_npu(target: Target) -> str | None:
    if target.torch_npu is None or target.torch_npu_root is None:
        return "torch_npu was not installed"
    if Version(target.torch_npu).release[:2] != Version(target.torch).release[:2]:
        return f"torch_npu {target.torch_npu} does not belong to torch {target.torch}"
    if not Path(target.torch_npu_root, "include", "torch_npu").is_dir():
        return f"torch_npu {target.torch_npu} has no headers"
    return None


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode != 0:
        raise BuildError(
            f"building mindiesd failed; it needs a C++20 compiler with OpenMP (g++ 11 or later).\n"
            f"{' '.join(map(str, command))}\n{result.stdout[-8000:]}"
        )


def build(root: Path, target: Target, work: Path, output: Path) -> None:
    """Builds the sources under `root` in `work`, reusing what is there, and puts libraries and stamp in `output`."""
    if Version(target.torch).release[:2] < OLDEST_TORCH:
        raise BuildError(f"mindiesd needs torch {'.'.join(map(str, OLDEST_TORCH))} or later, found {target.torch}")
    wanted = stamp.required(root, target)
    skipped = {"npu": _reason_to_skip_npu(target)}
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": _tool("ninja", "BIN_DIR"),
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": _pybind11_folder(),
        "TORCH_ROOT": target.torch_root,
        "TORCH_VERSION": target.torch,
        "TORCH_CXX11_ABI": int(target.cxx11_abi),
        "TORCH_NPU_ROOT": "" if skipped["npu"] else target.torch_npu_root,
        "MINDIESD_WERROR": os.environ.get("MINDIESD_WERROR", "0"),
    }
    cmake = _tool("cmake", "CMAKE_BIN_DIR")
    _run(cmake, "-S", root, "-B", work, "-G", "Ninja", *(f"-D{name}={value}" for name, value in options.items()))
    _run(cmake, "--build", work)
    _run(cmake, "--install", work, "--prefix", output)
    files = sorted(path.name for path in output.glob("*.so"))
    stamp.write(output, wanted | {"files": files, "skipped": skipped})

"""Runs CMake."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

from . import stamp
from .target import Target

OLDEST_TORCH = (2, 7)
OLDEST_NVCC = Version("12.5")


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


def find_nvcc() -> str | None:
    homes = [Path(home, "bin", "nvcc") for home in (os.environ.get("CUDA_HOME"),) if home]
    candidates = [os.environ.get("CUDACXX"), *homes, "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, (shutil.which(candidate) for candidate in candidates if candidate)), None)


def _reason_to_skip_hopper(target: Target, nvcc: str | None) -> str | None:
    if target.cuda is None:
        return "torch has no CUDA"
    if nvcc is None:
        return "nvcc was not found"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    version = Version(match[1] if (match := re.search(r"release (\d+\.\d+)", banner)) else "0")
    if version < OLDEST_NVCC or version.major != Version(target.cuda).major:
        return (
            f"it needs nvcc {OLDEST_NVCC} or later with the major version of torch's CUDA {target.cuda}, not {version}"
        )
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
    nvcc = find_nvcc()
    skipped = {"npu": _reason_to_skip_npu(target), "hopper": _reason_to_skip_hopper(target, nvcc)}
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
    if stamp.damage(output):
        # Ninja and CMake go by dates, and would take a damaged library for a current one.
        for library in {*work.rglob("*.so"), *output.glob("*.so")}:
            library.unlink()

    def compile_with(**more: object) -> None:
        definitions = [f"-D{name}={value}" for name, value in (options | more).items()]
        _run(cmake, "-S", root, "-B", work, "-G", "Ninja", *definitions)
        _run(cmake, "--build", work)

    if not skipped["hopper"]:
        try:
            compile_with(MINDIESD_HOPPER=1, CMAKE_CUDA_COMPILER=nvcc)
        except BuildError as error:
            # A stray nvcc, too old for the host compiler say, must not stop an install that Triton can serve.
            complaints = [line.strip() for line in str(error).splitlines() if "error" in line.lower()]
            skipped["hopper"] = f"compiling it with {nvcc} failed: {' '.join(complaints[:3])[:600]}"
    if skipped["hopper"]:
        compile_with(MINDIESD_HOPPER=0)
    _run(cmake, "--install", work, "--prefix", output)
    stamp.write(output, wanted | stamp.inventory(output) | {"skipped": skipped})

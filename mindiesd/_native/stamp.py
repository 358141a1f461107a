"""The record, beside a set of libraries, of what they were built from and for."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

from .._files import replacing
from .target import Target

FORMAT = 1
FILE_NAME = "stamp.json"

Stamp = dict[str, Any]


def source_files(root: Path) -> list[Path]:
    """Everything the native build reads, relative to `root`."""
    patterns = ("CMakeLists.txt", "cmake/*.cmake", "csrc/**/*.h", "csrc/**/*.cpp", "csrc/**/*.cuh", "csrc/**/*.cu")
    return sorted(path.relative_to(root) for pattern in patterns for path in root.glob(pattern))


def required(root: Path, target: Target) -> Stamp:
    """The fields that a build must match. One that also has NPU bindings serves a target without torch_npu."""
    digest = hashlib.sha256()
    for file in source_files(root):
        digest.update(file.as_posix().encode() + b"\0" + (root / file).read_bytes())
    stamp = {
        "format": FORMAT,
        "python": target.python,
        "torch": target.torch,
        "torch_commit": target.torch_commit,
        "cxx11_abi": target.cxx11_abi,
        "sources": digest.hexdigest()[:16],
    }
    return stamp | ({"torch_npu": target.torch_npu} if target.torch_npu else {})


def read(folder: Path) -> Stamp | None:
    try:
        stamp = json.loads((folder / FILE_NAME).read_text())
    except (OSError, ValueError):
        return None
    return stamp if isinstance(stamp, dict) else None


def write(folder: Path, stamp: Stamp) -> None:
    with replacing(folder / FILE_NAME) as partial:
        partial.write_text(json.dumps(stamp, indent=2) + "\n")


def inventory(folder: Path) -> Stamp:
    """The fields that describe the libraries in `folder`."""
    paths = sorted(folder.glob("*.so"))
    return {"files": [path.name for path in paths], "crc32": {path.name: _checksum(path) for path in paths}}


def _checksum(path: Path) -> int | None:
    try:
        return zlib.crc32(path.read_bytes())
    except OSError:
        return None


def damage(folder: Path) -> list[str]:
    """Loading a library that a full disk or an interrupted copy has cut short would kill the process."""
    found = read(folder) or {}
    missing = [name for name in found.get("files", []) if not (folder / name).exists()]
    changed = [name for name, crc in found.get("crc32", {}).items() if _checksum(folder / name) != crc]
    return [f"{name} is {'missing' if name in missing else 'damaged'}" for name in dict.fromkeys(missing + changed)]


def mismatch(folder: Path, wanted: Stamp) -> str | None:
    """Why the libraries in `folder` cannot be used, or None if they can."""
    found = read(folder)
    if found is None:
        return "no finished build was found"
    differences = [
        f"built for {key} {found.get(key)}, but this is {value}"
        for key, value in wanted.items()
        if found.get(key) != value
    ]
    return "; ".join(differences + damage(folder)) or None

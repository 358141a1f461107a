"""Loads the libraries, which registers the operators."""

import importlib.util
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from . import stamp
from .locate import library_folder
from .target import Target, current_target
from .torch_import import import_torch_and_npu


@dataclass(frozen=True)
class Native:
    target: Target
    folder: Path
    facts: ModuleType
    npu_problem: str | None
    hopper_problem: str | None


def _import_facts(folder: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("_C", folder / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_optional(folder: Path, backend: str) -> str | None:
    """Returns why the back end is unusable, or None if it is loaded."""
    import torch

    if reason := (stamp.read(folder) or {})["skipped"][backend]:
        return f"not built: {reason}"
    try:
        torch.ops.load_library(str(folder / f"libmindiesd_{backend}.so"))
    except OSError as error:
        return f"failed to load: {error.__cause__ or error}"
    return None


def _load() -> Native:
    torch_npu_problem = import_torch_and_npu()
    import torch

    target = current_target(with_npu=torch_npu_problem is None)
    folder = library_folder(target)
    torch.ops.load_library(str(folder / "libmindiesd_ops.so"))
    npu_problem = torch_npu_problem or _load_optional(folder, "npu")
    return Native(target, folder, _import_facts(folder), npu_problem, _load_optional(folder, "hopper"))


native = _load()

"""Imports torch and torch_npu such that a broken torch_npu costs only the NPU."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _autoload_other_backends() -> None:
    for backend in importlib.metadata.entry_points(group="torch.backends"):
        if backend.name != "torch_npu":
            backend.load()()


def import_torch_and_npu() -> str | None:
    """Returns why torch_npu is unusable, or None if it is imported."""
    if importlib.util.find_spec("torch_npu") is None:
        importlib.import_module("torch")
        return "torch_npu is not installed"
    setting, getenv = os.environ.get(_AUTOLOAD), os.getenv
    takes_over_autoload = "torch" not in sys.modules and setting in (None, "1")
    # torch would import torch_npu itself, and fail with it.
    os.environ[_AUTOLOAD] = "0"
    try:
        importlib.import_module("torch")
        if takes_over_autoload:
            _autoload_other_backends()
        try:
            importlib.import_module("torch_npu")
        except Exception as error:
            os.getenv = getenv  # torch_npu patches it before it fails
            return f"torch_npu failed to import: {str(error).splitlines()[0] if str(error) else repr(error)}"
        return None
    finally:
        if setting is None:
            os.environ.pop(_AUTOLOAD, None)
        else:
            os.environ[_AUTOLOAD] = setting

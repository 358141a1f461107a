"""Imports the optional packages that some benchmarks need."""

import importlib
import sys
from typing import Any

from .._native.loader import native
from .race import Unavailable


def need(module: str, package: str) -> Any:
    if native.npu_problem:
        # diffusers and transformers import torch_npu whenever it is installed, and fail with it where CANN is absent.
        sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"this needs {package}: pip install {package} ({error})") from None


def pretrained(name: str, **options: Any) -> Any:
    try:
        return need("transformers", "transformers").AutoModel.from_pretrained(name, **options).eval()
    except OSError as error:
        raise Unavailable(f"could not download {name}; is there a network? ({str(error).splitlines()[0]})") from None

"""Layer norms with hooks. Offloading, sharding and pruning have the weights ready only while the module is called."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch import MODULE_CALL, has_forward_hooks
from ..ops.norm import layernorm


def must_be_called(norm: nn.LayerNorm, x: Tensor) -> bool:
    # accelerate and diffusers hook a module by giving it a `forward` of its own.
    return (has_forward_hooks(norm) or "forward" in vars(norm)) and not _is_being_called(norm, x)


def _is_being_called(norm: nn.LayerNorm, x: Tensor) -> bool:
    """A module's `forward` may use our functions. Its hooks have run by then, and another call would never end."""
    if torch.compiler.is_compiling():  # there is no stack to look at
        has_own_forward = type(norm).forward is not nn.LayerNorm.forward or "forward" in vars(norm)
        return has_own_forward and (norm.weight is None or norm.weight.device == x.device)
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in (MODULE_CALL, "forward") and frame.f_locals.get("self") is norm:
            return True
        frame = frame.f_back
    return False


class _UseOurKernel(TorchFunctionMode):
    def __init__(self, impl_mode: int) -> None:
        super().__init__()
        self._impl_mode = impl_mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.layer_norm:
            return layernorm(*args, **(kwargs or {}) | {"impl_mode": self._impl_mode})[0]
        return func(*args, **(kwargs or {}))


def call_with_our_kernel(norm: nn.LayerNorm, x: Tensor, impl_mode: int = 0) -> Tensor:
    """Ours takes the mixed dtypes that ATen's refuses."""
    with _UseOurKernel(impl_mode):
        return norm(x)

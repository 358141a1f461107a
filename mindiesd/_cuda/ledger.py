"""Counts what a call launches on an H100, by running its CUDA steps on meta tensors."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .run import Run

_launches: ContextVar[list[tuple[str, int]]] = ContextVar("launches")


def _bytes_of(x: Tensor) -> int:
    return x.element_size() * torch.Size(n for n, step in zip(x.shape, x.stride(), strict=True) if step).numel()


def note_launch(name: str, moves: Any) -> None:
    _launches.get().append((name, sum(_bytes_of(x) for x in _torch.tree_leaves(moves) if isinstance(x, Tensor))))


class Ledger(_torch.TorchDispatchMode):  # type: ignore[misc]
    """`launches` gets a name and a number of bytes for each kernel. One of PyTorch's operators counts as one kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[str, int]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, token = kwargs or {}, _launches.set(self.launches)
        try:
            if op is torch.ops.mindiesd_internal.attend_run.default:
                # As csrc/cuda/hopper/launch.cu does.
                run = Run(*args)
                note_launch("measure_jobs", (run.indices, run.counts))
                note_launch("order_jobs", ())
                note_launch("attention", run)
                if run.may_have_bad_rows:
                    note_launch("spoil_bad_rows", (run.indices, run.counts))
                return ""
            with self:
                if op.namespace == "mindiesd_internal":
                    return op.redispatch(_torch.DispatchKeySet(_torch.DispatchKey.CUDA), *args, **kwargs)
                if _torch.has_kernel_for_key(op.name(), "CompositeImplicitAutograd"):  # it may or may not copy
                    return op.redispatch(_torch.DispatchKeySet(_torch.DispatchKey.Meta), *args, **kwargs)
            result = op(*args, **kwargs)
            made = [x for x in _torch.tree_leaves(result) if isinstance(x, Tensor) and x.numel()]
            if made and not op.is_view and not any(word in op.name() for word in ("empty", "_unsafe_view")):
                note_launch(op.name(), (args, made))
            return result
        finally:
            _launches.reset(token)

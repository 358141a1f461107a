"""Which memory holds no values yet, because it is uninitialised or a collective is still filling it."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._torch import has_storage


def has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and has_storage(tensor)


def byte_range(tensor: Tensor) -> range:
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size()) if tensor.numel() else range(0)


def overlap(a: Tensor, b: Tensor) -> bool:
    if not (has_memory(a) and has_memory(b) and a.untyped_storage() is b.untyped_storage()):
        return False
    left, right = byte_range(a), byte_range(b)
    return max(left.start, right.start) < min(left.stop, right.stop)


class Uninitialised:
    """Follows the results of `empty` and its kin, byte by byte where they are filled in pieces."""

    def __init__(self) -> None:
        self._filled: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor | None] = weakref.WeakKeyDictionary()

    def add(self, *tensors: Tensor) -> None:
        self._filled.update((tensor.untyped_storage(), None) for tensor in tensors if has_memory(tensor))

    def pass_on(self, source: Tensor, *copies_or_views: Tensor) -> None:
        if source in self:
            self.add(*(each for each in copies_or_views if not overlap(each, source) and each.numel()))

    def _is_followed(self, tensor: Tensor) -> bool:
        if not (has_memory(tensor) and tensor.untyped_storage() in self._filled):
            return False
        return 0 < byte_range(tensor).stop <= tensor.untyped_storage().nbytes()

    def _flags(self, tensor: Tensor) -> Tensor:
        storage, width = tensor.untyped_storage(), tensor.element_size()
        flags = self._filled[storage]
        if flags is None or len(flags) != storage.nbytes():
            with torch.inference_mode(False):
                flags = self._filled[storage] = torch.zeros(storage.nbytes(), dtype=torch.bool, device="cpu")
        strides = [stride * width for stride in tensor.stride()]
        return flags.as_strided([*tensor.shape, width], [*strides, 1], byte_range(tensor).start)

    def fill(self, *tensors: Tensor) -> None:
        for tensor in filter(self._is_followed, tensors):
            if len(byte_range(tensor)) == tensor.nbytes == tensor.untyped_storage().nbytes():
                del self._filled[tensor.untyped_storage()]
            else:
                self._flags(tensor).fill_(True)

    def fill_where_written(self, write: Callable[..., Any], arguments: dict[str, Any]) -> None:
        """For an operator that writes to some elements of `self`: has it write ones into zeros, to see which."""
        target = arguments["self"]
        if target in self:
            sources = arguments.keys() & {"values", "value", "source", "src"}
            ones = {n: torch.ones_like(x) if isinstance(x := arguments[n], Tensor) else 1 for n in sources}
            marks = write(**arguments | ones | {"self": torch.zeros_like(target)})
            self._flags(target).logical_or_((marks != 0).cpu()[..., None])

    def __contains__(self, tensor: Tensor) -> bool:
        if not self._is_followed(tensor):
            return False
        return self._filled[tensor.untyped_storage()] is None or not self._flags(tensor).all()


@dataclass(eq=False)
class _Transfer:
    tensors: list[Tensor]
    work: Any  # None for the functional collectives, which end at wait_tensor
    finish: Callable[[], None]

    def touches(self, tensors: Sequence[Tensor]) -> bool:
        return any(overlap(mine, other) for mine in self.tensors for other in tensors)


class InFlight:
    """Collectives that have started. It never waits for one: a receive posted before its send would hang."""

    def __init__(self) -> None:
        self._transfers: list[_Transfer] = []
        self._lock = threading.Lock()  # any thread may wait

    def add(self, tensors: list[Tensor], result: Any, finish: Callable[[], None]) -> None:
        handle = result[-1] if isinstance(result, tuple) else result
        if not isinstance(handle, torch.ScriptObject):
            self._transfers.append(_Transfer(tensors, None, finish))
        elif work := torch.distributed.Work.unbox(handle):
            self._transfers.append(_Transfer(tensors, work, finish))
        else:  # NCCL gives no handle for a collective that it runs on the current stream
            finish()

    def _finish(self, done: Callable[[_Transfer], bool]) -> None:
        with self._lock:
            for transfer in list(filter(done, self._transfers)):
                self._transfers.remove(transfer)
                transfer.finish()

    def settle(self, *awaited: Tensor) -> None:
        """Finishes those that have completed, or whose tensors the program must have waited for."""
        self._finish(lambda each: each.touches(awaited) or (each.work is not None and each.work.is_completed()))

    def waited(self, work: Any) -> None:
        self._finish(lambda each: each.work is work)

    def abandon(self) -> None:
        self.settle()
        for transfer in self._transfers:
            transfer.finish()  # while still listed, so that its tensors are left unread
        self._transfers.clear()

    def __contains__(self, tensor: Tensor) -> bool:
        return any(transfer.touches([tensor]) for transfer in self._transfers)

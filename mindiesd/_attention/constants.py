"""Keeps tensors that depend only on sizes, so that a device builds them once. Use it inside an operator."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


@dataclass
class _Built(Generic[T]):
    value: T


class Constants(Generic[T]):
    """Calls `build(*sizes, device)` once for each stream, and keeps the last `most` results. Nobody may change them."""

    def __init__(self, build: Callable[..., T], most: int) -> None:
        self.build, self._on_stream = build, functools.lru_cache(maxsize=most)(self._build_on)
        self._on_any_stream: weakref.WeakValueDictionary[Any, _Built[T]] = weakref.WeakValueDictionary()
        self._read_by_graphs: dict[Any, _Built[T]] = {}  # never freed

    def _build_on(self, stream: int | None, key: tuple[Any, ...]) -> _Built[T]:
        built = self._on_any_stream[key] = _Built(self.build(*key))
        return built

    def __call__(self, *key: Any) -> T:
        if key[-1].type in ("cpu", "meta"):
            return self._on_stream(None, key).value
        runtime = torch.get_device_module(key[-1])
        if not runtime.is_current_stream_capturing():
            return self._on_stream(runtime.current_stream(key[-1]).stream_id, key).value
        # What a graph computes exists only when it is replayed, so it reads an earlier call's result if there is one.
        # That may come from any stream, because a capture first waits for them all.
        if (built := self._read_by_graphs.get(key) or self._on_any_stream.get(key)) is None:
            return self.build(*key)
        return self._read_by_graphs.setdefault(key, built).value

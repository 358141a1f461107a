import threading
from typing import ClassVar

from .._arguments import as_int
from ..utils import ParametersInvalid


class _Setting:
    """A thread reads what it set itself, or else what any thread set last."""

    def __init__(self) -> None:
        self._own = threading.local()
        self._latest: int | None = None

    def set(self, value: int | None) -> None:
        self._own.value = self._latest = value

    def get(self) -> int | None:
        return self._own.value if hasattr(self._own, "value") else self._latest


class TimestepManager:
    """Remembers the current denoising step. None clears a value. Threads that each serve a request do not mix."""

    _index: ClassVar[_Setting] = _Setting()
    _maximum: ClassVar[_Setting] = _Setting()

    @classmethod
    def set_timestep_idx(cls, cur_timestep: int | None) -> None:
        index, maximum = None if cur_timestep is None else as_int(cur_timestep, "cur_timestep"), cls._maximum.get()
        if index is not None and maximum is not None and index > maximum:
            raise ParametersInvalid(f"cur_timestep must be at most the maximum, {maximum}, got {index}")
        cls._index.set(index)

    @classmethod
    def get_timestep_idx(cls) -> int | None:
        return cls._index.get()

    @classmethod
    def set_timestep_idx_max(cls, t_idx: int | None) -> None:
        maximum, index = None if t_idx is None else as_int(t_idx, "t_idx"), cls._index.get()
        cls._maximum.set(maximum)
        if index is not None and maximum is not None and index > maximum:  # it belongs to an earlier, longer run
            cls._index.set(None)

    @classmethod
    def get_timestep_idx_max(cls) -> int | None:
        return cls._maximum.get()

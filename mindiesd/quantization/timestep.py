from typing import ClassVar

from .._arguments import as_int
from ..utils import ParametersInvalid


class TimestepManager:
    """Remembers the current denoising step for the whole process. Nothing in mindiesd reads it."""

    _index: ClassVar[int | None] = None
    _maximum: ClassVar[int | None] = None

    @classmethod
    def set_timestep_idx(cls, cur_timestep: int) -> None:
        index = as_int(cur_timestep, "cur_timestep")
        if cls._maximum is not None and index > cls._maximum:
            raise ParametersInvalid(f"cur_timestep must be at most the maximum, {cls._maximum}, got {index}")
        cls._index = index

    @classmethod
    def get_timestep_idx(cls) -> int | None:
        return cls._index

    @classmethod
    def set_timestep_idx_max(cls, t_idx: int) -> None:
        cls._maximum = as_int(t_idx, "t_idx")

    @classmethod
    def get_timestep_idx_max(cls) -> int | None:
        return cls._maximum

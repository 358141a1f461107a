"""Which denoising step a forward call belongs to."""

import contextlib
import inspect
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arguments import as_int
from ...utils import ParametersInvalid
from ._settings import Steps

UNKNOWN = -1


class Step(NamedTuple):
    number: int = UNKNOWN
    total: int = UNKNOWN

    def is_among(self, first: Steps, last: Steps) -> bool:
        if self.number == UNKNOWN:
            return False
        if self.total == UNKNOWN and (last or (first and isinstance(first, float))):
            raise ParametersInvalid(
                "dense_steps as a share or as last steps needs the number of steps: "
                "pass the pipeline, or call the model within `with sparse.step(index, total):`"
            )
        # The margin stops rounding from adding one.
        first, last = (math.ceil(x * self.total - 1e-9) if isinstance(x, float) else x for x in (first, last))
        return self.number < first or (last > 0 and self.number >= self.total - last)


class PerThread(threading.local):
    """A copy starts afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class _Stated(PerThread):
    step: Step | None = None


_stated = _Stated()


@contextlib.contextmanager
def step(index: int, total: int | None = None) -> Iterator[None]:
    """States that this thread's calls within the `with` block are step `index`, counted from 0, of `total`."""
    index = as_int(index, "index")
    outer, _stated.step = _stated.step, Step(index, UNKNOWN if total is None else as_int(total, "total", index + 1))
    try:
        yield
    finally:
        _stated.step = outer


def _running_pipeline(given: Any) -> Any:
    """Servers give each request a copy of the pipeline, with the same models and a scheduler of its own."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        code = frame.f_code
        if code.co_name == "__call__" and "scheduler" in code.co_names:
            caller = frame.f_locals.get("self")
            if getattr(caller, "scheduler", None) is not None:
                return caller
    return given


def _ask(scheduler: Any, timestep: Tensor | None) -> Step | None:
    """None if a generation may be under way, but nothing tells its step."""
    schedule = getattr(scheduler, "timesteps", None)
    if schedule is None or not len(schedule):
        return Step()
    if hasattr(scheduler, "step_index"):
        begin, order = getattr(scheduler, "begin_index", None) or 0, getattr(scheduler, "order", 1)
        done, calls = 0 if scheduler.step_index is None else scheduler.step_index - begin, len(schedule) - begin
        return Step(done // order, -(-calls // order)) if 0 <= done < calls else Step()
    if timestep is None:
        return None
    # DDIM and its kin keep no count, but their timesteps are whole numbers, far enough apart to survive rounding.
    now = timestep.float().max()
    distance, index = (torch.as_tensor(schedule).to(now) - now).abs().min(0)
    number = int(torch.where(distance <= 0.01 * now.abs(), index, UNKNOWN))
    return None if number == UNKNOWN else Step(number, len(schedule))


class _Count(PerThread):
    number, timestep = 0, -math.inf
    request: list[int] | None = None

    def advance(self, timestep: float, request: list[int]) -> Step:
        """Timesteps fall within a generation, and guidance repeats them."""
        if request != self.request or not timestep <= self.timestep:
            self.number = 0
        elif timestep < self.timestep:
            self.number += 1
        self.timestep, self.request = timestep, request
        return Step(self.number)


class Clock:
    """Takes the user's word for the step, or else asks the scheduler, or else counts the timesteps."""

    def __init__(self, pipeline: Any, must_count: bool, timesteps_rise: bool) -> None:
        self.pipeline, self.must_count, self.timesteps_rise = pipeline, must_count, timesteps_rise
        self.count, self.reads_timesteps = _Count(), must_count or pipeline is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Clock, (None, self.must_count, self.timesteps_rise)

    def __deepcopy__(self, copies: dict[int, Any]) -> "Clock":
        """A copy of the model must not copy the pipeline."""
        return Clock(copies.get(id(self.pipeline), self.pipeline), self.must_count, self.timesteps_rise)

    def stated(self) -> Step:
        return _stated.step or Step()

    def read(self, timestep: Tensor | None, request: list[int], trains: bool) -> Step:
        """`request` describes the latents, whose size does not change within a generation."""
        if _stated.step is not None:
            return _stated.step
        if trains:
            return Step()
        if self.pipeline is not None:
            asked = _ask(_running_pipeline(self.pipeline).scheduler, timestep)
            if asked is None and self.must_count:
                warnings.warn(
                    "dense_steps has no effect, because the scheduler keeps no count and the model was given none of "
                    "its timesteps: call the model within `with sparse.step(index, total):`",
                    stacklevel=1,
                )
            return asked or Step()
        if not self.must_count:
            return Step()
        if timestep is None:
            raise ParametersInvalid(
                "dense_steps needs to know the step, and the model was given no timestep: "
                "pass the pipeline, or call the model within `with sparse.step(index):`"
            )
        # Where tokens have timesteps of their own, those of a given image stand still at the clean end.
        return self.count.advance(float((-timestep if self.timesteps_rise else timestep).float().max()), request)

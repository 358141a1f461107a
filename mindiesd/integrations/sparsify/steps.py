"""Counts one request's denoising steps, from what its scheduler does and from the timesteps that the model is given."""

import math
from typing import Any

import torch
from torch import Tensor

from .policy import UNKNOWN, Step

_ROUNDING = 0.01  # of a timestep that has been through bfloat16, perhaps twice
_SCALES = (1, 1000)  # FLUX and its kin divide the timestep before they pass it on


def _running_schedule(scheduler: Any) -> list[float]:
    timesteps = getattr(scheduler, "timesteps", None)
    if timesteps is None or len(timesteps) == getattr(getattr(scheduler, "config", None), "num_train_timesteps", None):
        return []  # it has not been set up for a generation
    schedule = torch.as_tensor(timesteps)
    return schedule.reshape(len(schedule), -1).amax(1).tolist() if schedule.numel() else []


def _alike(first: float, second: float) -> bool:
    return abs(first - second) <= _ROUNDING * max(abs(first), abs(second))


class StepCounter:
    """Counts from the first call that it is shown. A scheduler's steps outrank the timesteps, which may round alike."""

    def __init__(self, scheduler: Any, timesteps_rise: bool) -> None:
        self.scheduler, self.sign = scheduler, -1 if timesteps_rise else 1
        self.schedule: list[float] = []
        self.begin = self.index = 0  # the first call's place in the schedule, and the steps since then
        self.scale: int | None = None  # by which the model's timesteps give the schedule's, if they do
        self.first: float | None = None
        self.latest: float | None = None
        self.calls = self.ticks = 0  # of the model in this step, and of the scheduler since the model's latest
        self.is_driven = False  # whether the scheduler is being stepped
        self.sizes: list[set[Any]] = [set(), set()]  # of the latents, in the step before and in this one

    def tick(self, scheduler: Any) -> None:
        """The first scheduler to be stepped is the one that runs. A second may serve the audio."""
        if not self.is_driven and scheduler is not self.scheduler:
            self.scheduler = scheduler
            self._locate(self.first, 0.0)
        self.is_driven = True
        self.ticks += scheduler is self.scheduler

    def expects(self, timestep: Tensor | None) -> bool:
        """Tells whether the scheduler has been stepped, and the timestep may be the one that it has come to."""
        entries, now = self.schedule[self.begin + self.index + self.ticks :], self._value(timestep)
        return bool(self.ticks and entries) and (not self.scale or _alike(entries[0], self.scale * (now or 0)))

    def _value(self, timestep: Tensor | None) -> float | None:
        """Where tokens have timesteps of their own, those of a given image stand still at the clean end."""
        return None if timestep is None else self.sign * float((self.sign * timestep.float()).max())

    def read(self, timestep: Tensor | None, size: Any) -> Step | None:
        """Returns a forward call's step, or None if the call belongs to another request."""
        now = self._value(timestep)
        precision = torch.finfo(timestep.dtype).eps if timestep is not None and timestep.is_floating_point() else 0.0
        if not self.calls:
            self.first, advance = now, 0
            self._locate(now, precision)
        elif (advance := self._driven(now) if self.is_driven else self._counted(now, precision, size)) < 0:
            return None
        if advance:
            self.index, self.calls, self.sizes = self.index + advance, 0, [self.sizes[1], set()]
        if self.schedule and self.begin + self.index >= len(self.schedule):
            if self.is_driven:
                return None
            self.schedule = []  # the loop has timesteps of its own
        self.latest, self.calls, self.ticks = now, self.calls + 1, 0
        self.sizes[1].add(size)
        order = getattr(self.scheduler, "order", 1) if self.schedule else 1  # Heun's method has two entries a step
        total = math.ceil((len(self.schedule) - self.begin) / order) if self.schedule else UNKNOWN
        return Step(self.index // order, total)

    def _locate(self, timestep: float | None, precision: float) -> None:
        self.schedule = _running_schedule(self.scheduler)
        places = [] if timestep is None else [(self._place(x * timestep, precision), x) for x in _SCALES]
        # A first timestep of 1 may also be the schedule's last.
        place, self.scale = min((x for x in places if x[0] is not None), default=(0, None))
        self.begin = min(getattr(self.scheduler, "begin_index", None) or place or 0, max(len(self.schedule) - 1, 0))
        if self.scale and self.schedule[0] < self.schedule[-1]:
            self.sign = -1

    def _place(self, timestep: float, precision: float) -> int | None:
        """Returns the first entry of the schedule that the timestep may have been rounded from."""
        distances = [abs(entry - timestep) for entry in self.schedule]
        reach = max(min(distances, default=0), precision * abs(timestep))
        return next((i for i, x in enumerate(distances) if x <= reach and _alike(self.schedule[i], timestep)), None)

    def _driven(self, now: float | None) -> int:
        if now is not None and now == self.first != self.latest:
            return UNKNOWN
        entries = self.schedule[self.begin + self.index :][:2]
        if now is not None and now == self.latest and not (len(entries) == 2 and _alike(*entries)):
            return 0 if self.schedule else self.ticks  # tiles step the scheduler once each
        # A cache may skip whole calls, but only the schedule can tell those from tiles.
        skipped = self._place(self.scale * now, 0.0) if self.scale and now is not None else None
        return self.ticks if skipped is None else min(self.ticks, max(1, skipped - self.begin - self.index))

    def _counted(self, now: float | None, precision: float, size: Any) -> int:
        if now is None or self.latest is None or now == self.latest:
            return 0
        if not self.sign * now < self.sign * self.latest or size not in self.sizes[0] | self.sizes[1]:
            return UNKNOWN
        place = self._place(self.scale * now, precision) if self.scale else None
        if place is None:
            self.scale = None
        return max(1, (place or 0) - self.begin - self.index)

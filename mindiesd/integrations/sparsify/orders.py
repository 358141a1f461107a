"""The token orders that one request keeps from step to step, for each guidance branch."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import transforms_are_active
from ...sparse import Order
from .policy import UNKNOWN, Step

_MOST_BRANCHES = 4  # further calls of a step, such as tiles, find their orders afresh
_SAMPLES_PER_ROW = 1021
_LEAST_SIMILARITY = 0.7  # a cosine: one step of four leaves latents at over 0.8, and unrelated ones are near 0


class _Kept(NamedTuple):
    step: int
    fit: Hashable
    order: Order


class Branch:
    """The orders of every layer for one of a step's forward calls. They take four bytes for each token and head."""

    def __init__(self, sample: list[Tensor]) -> None:
        self.sample, self.kept = sample, dict[Hashable, _Kept]()

    def order(self, place: Hashable, fit: Hashable, step: int, lifetime: int, find: Callable[[], Order]) -> Order:
        """Returns the order that was kept at `place` if it is young and `fit` is the same, or else keeps a new one."""
        kept, fit = self.kept.get(place), (fit, torch.is_inference_mode_enabled())  # a gradient cannot save its tensors
        if kept is None or kept.fit != fit or step - kept.step >= lifetime:
            kept = self.kept[place] = _Kept(step, fit, find())
        return kept.order


class KeptOrders:
    def __init__(self) -> None:
        self.branches: dict[int, Branch] = {}
        self.step, self.calls = UNKNOWN, 0

    def branch_for(self, step: Step, inputs: Sequence[Tensor]) -> Branch | None:
        """Begins a forward call, whose latents and text are `inputs`. It waits for the device once."""
        if step.number < self.step:
            self.branches.clear()
        self.step, self.calls = step.number, self.calls + 1 if step.number == self.step else 0
        if step.number == UNKNOWN or self.calls >= _MOST_BRANCHES or not (inputs and all(map(can_be_read, inputs))):
            return None
        branch, sample = self.branches.pop(self.calls, None), [_sample(x) for x in inputs]
        if branch is None or not _are_alike(branch.sample, sample):
            branch = Branch(sample)
        if step.number != step.total - 1:
            self.branches[self.calls], branch.sample = branch, sample
        return branch


def can_be_read(x: Tensor) -> bool:
    if x.is_meta or transforms_are_active():
        return False
    return x.is_cpu or not getattr(torch.get_device_module(x.device), "is_current_stream_capturing", bool)()


def _sample(x: Tensor) -> Tensor:
    rows = x.flatten(1)
    rows = rows[:, :: rows.shape[1] // _SAMPLES_PER_ROW | 1].float()  # an odd stride meets every channel
    return rows - rows.mean(1, keepdim=True)


def _are_alike(earlier: list[Tensor], later: list[Tensor]) -> bool:
    if [(x.shape, x.device) for x in earlier] != [(x.shape, x.device) for x in later]:
        return False
    pairs = zip(earlier, later, strict=True)
    alike = [((a * b).sum(1) >= _LEAST_SIMILARITY * a.norm(dim=1) * b.norm(dim=1)).all() for a, b in pairs]
    return bool(torch.stack([x.to(alike[0].device) for x in alike]).all())

"""What a benchmark consists of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..testing.record import Draw

Run = Callable[[], Any]
DENSE = "dense SDPA"


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    quick: bool = False  # small sizes, and no peer that needs compiling
    clips: tuple[Path, ...] = ()  # the user's videos, for `accuracy`

    @property
    def can_compile(self) -> bool:
        """Inductor does not work on the NPU without packages of its own."""
        return not self.quick and self.device.type != "npu"


class DeviceDraw(Draw):
    """Draws on the device itself, because the tensors are large."""

    def __init__(self, setting: Setting) -> None:
        self.dtype, self._device = setting.dtype, setting.device
        torch.manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self._device)


@dataclass
class Race:
    """Of names that differ only after a `#`, which are one candidate's settings, the fastest is reported."""

    ours: Run
    peers: dict[str, Run] = field(default_factory=dict)  # their results must equal ours
    alternatives: dict[str, Run] = field(default_factory=dict)  # peers that compute something else, such as DENSE
    variants: dict[str, Run] = field(default_factory=dict)  # other ways to call ours; they count for no speed-up
    flops: float = 0  # give this or `traffic` to be set against a ceiling
    traffic: float = 0  # bytes that must move
    errors: dict[str, float] = field(default_factory=dict)  # of approximations, by candidate
    facts: dict[str, float] = field(default_factory=dict)
    clock: Callable[[Run], float] | None = None  # instead of the wall clock


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Race]
    by_default: bool = True  # otherwise it is slow, and runs only when named


class Unavailable(Exception):
    """A benchmark needs a package or a download that is missing."""

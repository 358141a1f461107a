"""What the record of an internal operator holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .record import Arguments, Draw


class Step(NamedTuple):
    name: str
    make: Callable[[Draw], Arguments]
    reference: Callable[..., Any]  # plain PyTorch, from the arguments by name, with float64 tensors
    is_differentiable: bool = False
    writes: tuple[str, ...] = ()  # the arguments that receive its results, if it returns none
    read: Callable[[Any, Arguments], Any] = lambda results, arguments: results  # for results of no fixed form
    coarsest: torch.dtype | None = None  # a dtype that the results pass through, whatever the arguments have
    needs_fp8: bool = False  # which of the NPUs only the 950 has
    at_a_models_size: Callable[[Draw], Arguments] | None = None  # for `check`: kernels are compiled for each size

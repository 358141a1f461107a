"""The user's settings, and the pure function that decides from them how sparse a call is."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple

from ..._arguments import as_choice, as_flag, as_int
from ..._attention.attend_8bit import PRECISIONS
from ...sparse import Clustered, Method, RainFusion
from ...utils import ParametersInvalid

UNKNOWN = -1
DENSE_STEP, PLANNED = "dense_steps", "the plan"
_SIZE_MARGIN = 0.1
Steps = int | float  # a count, or a share of the schedule


class Step(NamedTuple):
    number: int = UNKNOWN
    total: int = UNKNOWN

    def is_among(self, first: Steps, last: Steps) -> bool:
        """Without the total, a share is sure to hold only the first step."""
        if self.number == UNKNOWN:
            return False
        # The margin stops rounding from adding one.
        first, last = (math.ceil(x * abs(self.total) - 1e-9) if isinstance(x, float) else x for x in (first, last))
        return self.number < first or (self.total != UNKNOWN and last > 0 and self.number >= self.total - last)


class Settings(NamedTuple):
    """The keywords that `sparsify`, `calibrate` and a plan share."""

    method: str = "clustered"
    block_size: int = 128
    min_tokens: int = 2048
    dense_layers: tuple[int | str, ...] = (0,)
    dense_steps: tuple[Steps, Steps] = (0, 0)  # the first and the last
    compensate: bool = False
    precision: str = "bf16"
    order_lifetime: int = Clustered.order_lifetime

    def changed(self, **keywords: Any) -> "Settings":
        """Checks the user's keywords. None leaves a setting as it is."""
        return self._replace(**{name: _CHECKS[name](value) for name, value in keywords.items() if value is not None})

    def sparse_method(self) -> Method:
        return Clustered() if self.method == "clustered" else RainFusion(compensate=self.compensate)

    @property
    def keeps_orders(self) -> bool:
        """An order that depends on the grid alone costs too little to keep."""
        return self.order_lifetime > 1 and self.sparse_method().order_lifetime > 1


class Sparse(NamedTuple):
    sparsity: float


class Dense(NamedTuple):
    reason: str


class Sizes(NamedTuple):
    """The fewest and the most tokens of image or video that a layer's sparse calls had in calibration."""

    queries: tuple[int, int]
    keys: tuple[int, int]

    def __str__(self) -> str:
        queries, keys = (" to ".join(map(str, dict.fromkeys(ends))) for ends in self)
        return f"{queries} tokens" if queries == keys else f"{queries} queries and {keys} keys"

    def cover(self, *tokens: int) -> bool:
        ends = zip(self, tokens, strict=True)
        return all(least * (1 - _SIZE_MARGIN) <= count <= most * (1 + _SIZE_MARGIN) for (least, most), count in ends)


class Policy(NamedTuple):
    """One layer's rules."""

    settings: Settings
    sparsities: tuple[float | None, ...]  # for equal parts of the schedule; None is dense
    is_listed_dense: bool = False  # by its name, or by an index from the end
    sizes: Sizes | None = None  # at which a plan's sparsities hold

    def decide(self, index: int, step: Step, tokens: int) -> Sparse | Dense:
        """`index` is the layer's place in running order."""
        if tokens < self.settings.min_tokens or not tokens:
            return Dense(f"a sequence shorter than min_tokens={self.settings.min_tokens}")
        if self.is_listed_dense or index in self.settings.dense_layers:
            return Dense("dense_layers")
        if all(sparsity is None for sparsity in self.sparsities):
            return Dense(PLANNED)
        if step.is_among(*self.settings.dense_steps):
            return Dense(DENSE_STEP)
        if step.total == UNKNOWN:
            sparsity = min(self.sparsities, key=lambda sparsity: -1 if sparsity is None else sparsity)
        else:
            sparsity = self.sparsities[step.number * len(self.sparsities) // step.total]
        return Dense(PLANNED) if sparsity is None else Sparse(sparsity)


def _as_layers(value: object) -> tuple[int | str, ...]:
    if isinstance(value, str):
        return (value,)
    if not isinstance(value, Iterable) or getattr(value, "ndim", 1) != 1:
        raise ParametersInvalid(f"dense_layers must be a sequence of indices or name patterns, got {value!r}")
    return tuple(x if isinstance(x, str) else as_int(x, "an index in dense_layers", minimum=-(2**31)) for x in value)


def _as_steps(value: object) -> tuple[Steps, Steps]:
    def one(part: Any) -> Steps:
        if isinstance(part, Integral) and not isinstance(part, bool) and int(part) >= 0:
            return int(part)
        if isinstance(part, Real) and not isinstance(part, Integral) and 0 <= float(part) <= 1:
            return float(part)
        raise ParametersInvalid(
            "dense_steps must be a count, a share from 0.0 to 1.0, or a pair of those for the first and last steps, "
            f"got {value!r}"
        )

    first, last = value if isinstance(value, (tuple, list)) and len(value) == 2 else (value, 0)
    return one(first), one(last)


_CHECKS: dict[str, Any] = {
    "method": lambda value: as_choice(value, "method", ("clustered", "rainfusion")),
    "block_size": lambda value: as_int(value, "block_size", minimum=1),
    "min_tokens": lambda value: as_int(value, "min_tokens"),
    "dense_layers": _as_layers,
    "dense_steps": _as_steps,
    "compensate": lambda value: as_flag(value, "compensate"),
    "precision": lambda value: as_choice(value, "precision", ("bf16", *PRECISIONS)),
    "order_lifetime": lambda value: as_int(value, "order_lifetime", minimum=1),
}

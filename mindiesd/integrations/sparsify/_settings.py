"""The keywords that `sparsify`, `calibrate` and a plan share."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple

from ..._arguments import as_choice, as_int
from ...sparse import Clustered, RainFusion
from ...utils import ParametersInvalid

METHODS: dict[str, Any] = {"clustered": Clustered, "rainfusion": RainFusion}
Steps = int | float  # a count, or a share of the schedule


class Settings(NamedTuple):
    method: str = "clustered"
    block_size: int = 128
    min_tokens: int = 2048
    dense_layers: tuple[int | str, ...] = (0,)
    dense_steps: tuple[Steps, Steps] = (0, 0)  # the first and the last
    compensate: bool = False

    def changed(self, **keywords: Any) -> "Settings":
        """Checks the user's keywords. None leaves a setting as it is."""
        return self._replace(**{name: _CHECKS[name](value) for name, value in keywords.items() if value is not None})


def default_settings(has_scheduler: bool) -> Settings:
    return Settings(dense_steps=(0.2 if has_scheduler else 0, 0))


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
    "method": lambda value: as_choice(value, "method", tuple(METHODS)),
    "block_size": lambda value: as_int(value, "block_size", minimum=1),
    "min_tokens": lambda value: as_int(value, "min_tokens"),
    "dense_layers": _as_layers,
    "dense_steps": _as_steps,
}

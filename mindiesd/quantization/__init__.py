"""Only what unquantised models import from MindIE-SD's quantisation package. `quantize` is absent on purpose."""

from .timestep import TimestepManager

__all__ = ["TimestepManager"]

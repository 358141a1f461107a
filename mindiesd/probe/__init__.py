"""Records what each module and operator of a model computes, for `mindiesd compare`."""

from .inplace import is_inplace
from .recorder import record

__all__ = ["is_inplace", "record"]

"""The sparse methods. Each plans an order of the tokens and selects blocks, and all attend through one operator."""

from .methods import METHODS, attend_sparsely, select_blocks
from .request import Request

__all__ = ["METHODS", "Request", "attend_sparsely", "select_blocks"]

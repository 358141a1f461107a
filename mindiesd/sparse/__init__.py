"""The sparse methods. Each orders the tokens and selects blocks, and all attend through one operator."""

from .ada_bsa import AdaBSA
from .attend import attend_sparsely, select_blocks
from .clustered import Clustered
from .method import Method, Order, Problem
from .rainfusion import RainFusion

__all__ = ["AdaBSA", "Clustered", "Method", "Order", "Problem", "RainFusion", "attend_sparsely", "select_blocks"]

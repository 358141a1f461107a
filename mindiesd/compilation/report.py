"""What a back end found and what it did."""

from collections import Counter
from dataclasses import dataclass, field

from .compiliation_config import FLAGS


@dataclass
class FusionReport:
    """Counts by operator name, summed over the forward graphs compiled so far.

    A match is not applied when its flag is off, or when it would be slower on its device.
    """

    graphs: int = 0
    matched: Counter[str] = field(default_factory=Counter)
    applied: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        rows = [f"{name:18}{self.matched[name]:8}{self.applied[name]:9}" for name in FLAGS]
        return "\n".join([f"{f'graphs: {self.graphs}':18} matched  applied", *rows])

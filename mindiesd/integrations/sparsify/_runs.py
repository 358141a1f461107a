"""Warns, once, about a run in which nothing was sparse."""

import warnings
from collections.abc import Iterable

from ._steps import UNKNOWN, PerThread, Step

DENSE_STEP = "dense_steps"


class _Run(PerThread):
    def __init__(self) -> None:
        self.step: Step | None = None  # of the latest forward call
        self.was_sparse = False
        self.reasons: dict[str, None] = {}


class Runs:
    """A run is a generation if the steps are known, and otherwise one forward call."""

    def __init__(self) -> None:
        self.current, self.warns = _Run(), True

    def note(self, reason: str | None) -> None:
        if reason is None:
            self.current.was_sparse = True
        else:
            self.current.reasons[reason] = None

    def begin_forward(self, step: Step) -> None:
        run = self.current
        if run.step is not None and (step.number < run.step.number or UNKNOWN in (step.number, run.step.number)):
            self.warn_if_over(or_left=True)
            run.was_sparse, run.reasons = False, {}
        run.step = step

    def warn_if_over(self, or_left: bool = False) -> None:
        """`or_left` says that no further step will come. A generation that was plainly cancelled is let off."""
        run = self.current
        if run.was_sparse or (run.step is None and not run.reasons):
            return
        number, total = run.step or Step()
        if (or_left or DENSE_STEP not in run.reasons) if total == UNKNOWN else number == total - 1:
            self.warn(run.reasons)

    def warn(self, reasons: Iterable[str]) -> None:
        if self.warns:
            self.warns = False
            cause = "; ".join(reasons) or (
                "a model that calls neither scaled_dot_product_attention nor attention_forward "
                '(in transformers, choose attn_implementation="sdpa"; give MultiheadAttention need_weights=False)'
            )
            warnings.warn(f"No attention was sparse in this run, because of: {cause}", stacklevel=1)

"""Shows what sparse attention does to a job's result, its time and its memory."""

from .result import Evaluation, Row
from .runs import evaluate

__all__ = ["Evaluation", "Row", "evaluate"]

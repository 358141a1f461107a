"""What `mindiesd bench` times: every operator, and a few things built from them. Internal; it may change."""

from collections.abc import Callable, Iterable
from functools import partial

from ..testing import RECORDS
from . import accuracy, attention, backward, blocks, dense, linear, operators
from .race import Case, Setting

SUBJECTS: dict[str, Callable[[Setting], Iterable[Case]]] = {
    **{r.name: partial(operators.cases if r.workload else attention.operator_cases, r) for r in RECORDS},
    "sparse_attention": attention.whole_call_cases,
    "compensation": attention.compensation_cases,
    "clustered": attention.clustered_cases,
    "selection": attention.selection_cases,
    "backward": backward.cases,
    "dense": dense.cases,
    "quantized_linear": linear.cases,
    "accuracy": accuracy.cases,
    "wan_block": partial(blocks.cases, blocks.wan),
    "flux_block": partial(blocks.cases, blocks.flux),
    "tiny_calls": operators.tiny_cases,
}

"""What a clustered call launches on an H100, counted on meta tensors. It needs Triton, but no GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._attention.geometry import Clip, Geometry
from .._attention.means import GROUP
from .._attention.reorder import TokenOrder
from .._cuda.ledger import Ledger
from ..sparse import Clustered, Order, Problem, attend_sparsely
from .attention import BLOCK, HEAD_SIZE, Video

_ops = torch.ops.mindiesd_internal


def count_launches(video: Video) -> dict[str, list[tuple[str, int]]]:
    """Each kernel's name and bytes. The order is kept in 32 bits between calls, as `sparsify` keeps it."""
    tokens, scale = math.prod(video.grid), HEAD_SIZE**-0.5
    x = torch.empty(1, tokens, video.heads, HEAD_SIZE, dtype=torch.bfloat16, device="meta").transpose(1, 2)
    geometry = Geometry(tokens, BLOCK, (Clip(0, *video.grid),))
    stored, protected = x.new_empty(x.shape[:3], dtype=torch.int32), x.new_empty(geometry.blocks, dtype=torch.bool)
    metric = x.new_empty((1, video.heads, HEAD_SIZE, HEAD_SIZE), dtype=torch.float32)
    key_means, value_means, bias, _, slope = _ops.summarise_groups(x, x, metric, tokens, BLOCK, GROUP, scale)

    def attend(order: Order | None) -> Order:
        return attend_sparsely(
            x, x, x, Clustered(), Problem(geometry, geometry, 0.9, scale), order, tokens_first=True
        ).order

    calls: dict[str, Callable[[], Any]] = {
        "a new order": lambda: attend(None).keys.source.int(),
        "a kept order": lambda: attend(Order(*[TokenOrder.of(stored, None, protected)] * 2)),
        "the summaries' backward pass": lambda: _ops.summaries_backward(
            x, x, metric, key_means, value_means, bias, slope, tokens, BLOCK, GROUP, scale
        ),
    }
    found = {}
    for name, call in calls.items():
        with Ledger() as ledger:
            call()
        found[name] = ledger.launches
    return found

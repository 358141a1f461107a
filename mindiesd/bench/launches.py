"""What a clustered call launches on an H100, counted on meta tensors. It needs Triton, but no GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._attention.means import GROUP
from .._cuda.ledger import Ledger
from ..sparse import Clustered, attend_sparsely
from .attention import BLOCK, HEAD_SIZE, Video, problem_for

_ops = torch.ops.mindiesd_internal


def count_launches(video: Video) -> dict[str, list[tuple[str, int]]]:
    """Each kernel's name and bytes."""
    problem = problem_for(video, 0.9)
    tokens, scale = problem.keys.tokens, problem.scale
    x = torch.empty(1, tokens, video.heads, HEAD_SIZE, dtype=torch.bfloat16, device="meta").transpose(1, 2)
    order = Clustered().order(x, x, problem)
    operands = x, x, x.new_empty((1, video.heads, HEAD_SIZE, HEAD_SIZE), dtype=torch.float32), x[..., 0]
    key_means, value_means, bias, _, slope = _ops.summarise_groups(*operands, tokens, BLOCK, GROUP, scale)
    attend = partial(attend_sparsely, x, x, x, Clustered(), tokens_first=True)
    calls: dict[str, Callable[[], Any]] = {
        "a new order": partial(attend, problem),
        "a kept order": partial(attend, problem, order),
        "a kept order, in 8 bits": partial(attend, problem._replace(precision="mix"), order),
        "the summaries' backward pass": partial(
            _ops.summaries_backward, *operands, key_means, value_means, bias, slope, tokens, BLOCK, GROUP, scale
        ),
    }
    found = {}
    for name, call in calls.items():
        with Ledger() as ledger:
            call()
        found[name] = ledger.launches
    return found

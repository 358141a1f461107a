"""`attention_forward` beside SDPA. Its rules for choosing between SDPA and our kernels come from these cases."""

from collections.abc import Iterator
from functools import partial

from torch.nn.functional import scaled_dot_product_attention

from .. import attention_forward
from .._attention.attend import attend
from .._attention.tables import BlockTables
from .race import DENSE, Case, DeviceDraw, Race, Setting

_HEADS = 8
_SHAPES = ((4096, 4096), (4096, 77), (512, 512), (128, 4096), (64, 64), (32, 4096), (8, 4096))  # queries and keys


def _race(queries: int, keys: int, size: int, setting: Setting) -> Race:
    q, k, v = (DeviceDraw(setting)(1, _HEADS, tokens, size) for tokens in (queries, keys, keys))
    return Race(
        partial(attention_forward, q, k, v, head_first=True),
        peers={DENSE: partial(scaled_dot_product_attention, q, k, v)},
        variants={"our kernel": partial(attend, q, k, v, BlockTables(), block=128, scale=size**-0.5)},
    )


def cases(setting: Setting) -> Iterator[Case]:
    for queries, keys in ((200, 100),) if setting.quick else _SHAPES:
        for size in (64, 128):
            yield Case(f"{queries}x{keys}x{size}", partial(_race, queries, keys, size, setting))

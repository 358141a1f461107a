"""The tile sizes of the attention kernels on each architecture.

Only the forward pass's tiles for 16-bit heads of 128 on sm_90 were timed. The others are the largest that fit the
shared memory and the registers.
"""

from typing import NamedTuple

from torch import Tensor

from .. import support
from .launch import fitting


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # reading a table takes half of them, so 3 gives a tile two buffers, and 5 three


# For heads of up to 64, 128 and 256 channels.
_Tilings = tuple[tuple[int, int, int, int], ...]

FORWARD: dict[str, _Tilings] = {
    "sm_90": ((128, 64, 4, 3), (128, 64, 4, 3), (64, 32, 4, 2)),
    "other": ((128, 32, 4, 3), (128, 32, 4, 3), (64, 32, 4, 2)),
    "float32": ((64, 32, 4, 2), (32, 32, 4, 2), (32, 16, 4, 2)),
}
QUERY_GRADIENT: dict[str, _Tilings] = {
    "sm_90": ((128, 128, 8, 5), (128, 64, 8, 5), (64, 32, 4, 3)),
    "other": ((128, 32, 4, 3), (64, 32, 4, 3), (32, 16, 4, 2)),
    "float32": ((32, 32, 4, 2), (32, 16, 4, 2), (16, 16, 4, 1)),
}
KEY_GRADIENT: dict[str, _Tilings] = {
    "sm_90": ((64, 64, 4, 5), (64, 64, 4, 3), (32, 64, 8, 3)),
    "other": ((32, 64, 4, 3), (32, 64, 4, 3), (16, 32, 4, 2)),
    "float32": ((32, 32, 4, 2), (16, 32, 4, 2), (16, 16, 4, 1)),
}


def choose_tiling(table: dict[str, _Tilings], x: Tensor, block_q: int, block_kv: int) -> Tiling:
    """For BNSD operands like `x`. An unknown GPU gets tiles for the 99 KiB of shared memory that NVIDIA's all have."""
    name = "float32" if x.element_size() == 4 else support.architecture(x.device)
    queries, keys, warps, stages = table.get(name, table["other"])[(x.shape[3] > 64) + (x.shape[3] > 128)]
    return Tiling(fitting(block_q, queries), fitting(block_kv, keys), warps, stages)

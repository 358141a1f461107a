"""The tile sizes of the attention kernels on each architecture.

Only the forward pass's tiles for 16-bit heads of 128 on sm_90 were timed. The others are chosen to fit the shared
memory and the registers.
"""

from typing import NamedTuple

from torch import Tensor

from .. import support
from .launch import fitting, uses_copy_engine


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # reading a table takes half of them, so 3 gives a tile two buffers, and 5 three

    def options(self) -> dict[str, int]:
        return {"TILE_Q": self.queries, "TILE_K": self.keys, "num_warps": self.warps, "num_stages": self.stages}


# Tilings for heads of up to 64, 128 and 256 channels. "other" and "float32" suit every GPU. Blackwell means its
# data-centre chips, which take Hopper's tilings where they have none of their own.
_Table = dict[str, tuple[tuple[int, int, int, int], ...]]

FORWARD: _Table = {
    "hopper": ((128, 64, 4, 3), (128, 64, 4, 3), (64, 32, 4, 2)),
    "blackwell": ((128, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 2)),
    "other": ((128, 64, 4, 3), (128, 64, 8, 3), (64, 32, 8, 2)),
    "float32": ((64, 32, 8, 2), (32, 32, 4, 2), (32, 16, 4, 2)),
}
# Each step's product with the values has registers of its own, and takes the keys that share a scale.
FORWARD_8BIT: _Table = {"hopper": ((128, 64, 8, 3), (128, 64, 8, 3), (64, 64, 8, 2))}
QUERY_GRADIENT: _Table = {
    "hopper": ((64, 64, 4, 5), (128, 64, 8, 5), (32, 32, 8, 3)),
    "other": ((64, 32, 4, 3), (64, 32, 4, 3), (32, 16, 4, 2)),
    "float32": ((32, 32, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1)),
}
KEY_GRADIENT: _Table = {
    "hopper": ((64, 64, 4, 5), (64, 64, 4, 3), (32, 32, 8, 5)),
    "other": ((32, 64, 4, 3), (16, 64, 4, 3), (16, 32, 4, 2)),
    "float32": ((32, 32, 8, 2), (16, 32, 8, 2), (16, 16, 4, 1)),
}
MEANS: _Table = {
    "hopper": ((128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 8, 2)),
    "other": ((128, 32, 8, 2), (128, 32, 8, 2), (64, 32, 8, 2)),
    "float32": ((32, 32, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2)),
}
MEANS_BY_ROW: _Table = {
    "hopper": ((64, 64, 4, 2), (64, 32, 4, 2), (32, 16, 8, 2)),
    "other": ((64, 32, 4, 2), (128, 16, 8, 2), (32, 16, 4, 2)),
    "float32": QUERY_GRADIENT["float32"],
}
MEANS_BY_COLUMN: _Table = {
    "hopper": ((32, 64, 4, 2), (32, 64, 4, 2), (16, 32, 8, 2)),
    "other": ((32, 64, 4, 2), (16, 128, 8, 2), (16, 32, 4, 2)),
    "float32": KEY_GRADIENT["float32"],
}


def _family(x: Tensor) -> str:
    if x.element_size() == 4:
        return "float32"
    if not uses_copy_engine(x.device):
        return "other"
    return "hopper" if support.capability(x.device) == 90 else "blackwell"


def choose_tiling(table: _Table, x: Tensor, block_q: int, block_kv: int) -> Tiling:
    """For BNSD operands like `x`."""
    queries, keys, warps, stages = table.get(_family(x), table["hopper"])[(x.shape[3] > 64) + (x.shape[3] > 128)]
    if max(queries, keys) == 128 and max(fitting(block_q, queries), fitting(block_kv, keys)) < 128:
        warps = 4  # they take 64 rows
    if support.capability(x.device) is None and (support.triton_version() or ()) < (3, 5):
        stages = min(stages, 2)  # with a third, these versions exceed AMD's shared memory
    return Tiling(fitting(block_q, queries), fitting(block_kv, keys), warps, stages)

"""The one way in which a kernel is launched."""

from typing import Any

import torch
import triton
from torch import Tensor

from .. import support
from ..ledger import note_launch
from ..run import copy_engine_can_read


def launch(kernel: Any, programs: int, *arguments: Any, moves: Any = (), **options: Any) -> Any:
    """Runs on the GPU of the first argument, and returns the compiled kernel. With meta tensors it only counts.

    `moves` lists a tensor for each pass over memory, unless that is one for each tensor among the arguments.
    """
    if arguments[0].is_meta:
        return note_launch(kernel.__name__, moves or arguments)
    support.refuse(support.gpu_problem(arguments[0].device))
    with torch.cuda.device_of(arguments[0]):
        return kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)


def all_registers(device: torch.device) -> dict[str, int]:
    """An option for kernels that ptxas would otherwise let spill, to fit one more program on a multiprocessor."""
    return {"maxnreg": 255} if support.capability(device) else {}


def coded_strides(x: Tensor) -> tuple[int, ...]:
    """For `tiles.coded_head_of` and `coded_row_of`, where a tensor's outer strides follow the sequence's length.

    Triton compiles anew by whether each number in a tuple is 1 or a multiple of 16, and 2 * stride + 3 is neither.
    """
    return *(2 * stride + 3 for stride in x.stride()[:-1]), x.stride(-1)


def fitting(size: int, limit: int) -> int:
    """The side of a tile that can be multiplied."""
    return max(16, min(limit, triton.next_power_of_2(size)))


def fitting_block(block: int, tokens: int) -> int:
    """A block longer than the sample is the whole sample. Powers of two keep the compiled variants few."""
    return min(block, max(128, triton.next_power_of_2(tokens)))


def uses_copy_engine(device: torch.device) -> bool:
    """On sm_120 each copy would be a function call. Triton before 3.5 lacks tensor maps, or spills around them."""
    return 90 <= (support.capability(device) or 0) < 120 and (support.triton_version() or ()) >= (3, 5)


def tensor_maps(pair: tuple[Tensor, Tensor], tokens: int, channels: int) -> tuple[Any, ...]:
    """Lets the copy engine read tiles of both tensors. Both are None where it cannot."""
    if not (uses_copy_engine(pair[0].device) and pair[0].element_size() == 2 and all(map(copy_engine_can_read, pair))):
        return None, None
    from triton.tools.tensor_descriptor import TensorDescriptor

    def strides(x: Tensor) -> list[int]:  # an axis of size 1 may come with any stride
        return [stride if size > 1 else 16 for size, stride in zip(x.shape[:3], x.stride(), strict=False)]

    return tuple(TensorDescriptor(x, list(x.shape), [*strides(x), 1], [1, 1, tokens, channels]) for x in pair)

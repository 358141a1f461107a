"""The checks of dense attention's sizes and mask."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._arguments import as_tensor
from ..._torch import is_exporting
from ...utils import ParametersInvalid

# An expanded view costs its caller nothing, so its shape may be absurd. Wan at 720p has 2^28.5 elements in an operand,
# and 2^37.7 scores. csrc/ops/laser.cpp has the same limits.
_ELEMENT_BITS, _MASK_BITS, _SCORE_BITS = 34, 36, 46


def _check_product(sizes: Sequence[int], bits: int, claim: str, things: str) -> None:
    # A guard on exported sizes would refuse an unbounded axis.
    if not is_exporting() and (count := math.prod(sizes)) >= 2**bits:
        raise ParametersInvalid(f"{claim} fewer than 2^{bits} {things}, got {count}")


def check_elements(operands: dict[str, Tensor]) -> None:
    for name, x in operands.items():
        _check_product([x.numel()], _ELEMENT_BITS, f"{name} must have", "elements")


def check_scores(sizes: Sequence[int]) -> None:
    _check_product(sizes, _SCORE_BITS, "the queries and keys must make", "scores")


def unexpanded(mask: Tensor) -> Tensor:
    """An expanded padding mask would be written out in full by any conversion."""
    return mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride())]


def checked_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    """Returns it with rank 4, and boolean or floating-point."""
    mask, scores_shape = as_tensor(mask, "attn_mask"), (*q.shape[:3], keys)
    sizes = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != full for size, full in sizes) or mask.device != q.device:
        raise ParametersInvalid(
            f"attn_mask must broadcast to {list(scores_shape)} on {q.device}, got {list(mask.shape)} on {mask.device}"
        )
    if mask.is_complex():
        raise ParametersInvalid(f"attn_mask must be boolean, integer or floating-point, got {mask.dtype}")
    mask = (mask if mask.requires_grad else unexpanded(mask))[(None,) * (4 - mask.dim())]
    _check_product([mask.numel()], _MASK_BITS, "attn_mask must have", "elements")
    return mask if mask.is_floating_point() or mask.dtype == torch.bool else mask != 0

from torch import Tensor

from .._arguments import as_choice, as_flag, as_tensor
from .._registry.fused_layers import HALF, INTERLEAVE
from ..ops.rotary import rope
from ..utils import ParametersInvalid

_MODES = ("rotated_half", "rotated_interleaved")


def rotary_position_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotated_mode: str = "rotated_half",
    head_first: bool = False,
    fused: bool = True,
) -> Tensor:
    """`x * cos + rotated(x) * sin`, computed in float32 and returned in `x`'s dtype.

    Args:
        x: 4-D, or packed as `[tokens, heads, head_size]`.
        cos: The full head size wide. Either `[tokens, head_size]`, or of `x`'s rank and broadcast as it is.
        sin: Shaped as `cos`.
        rotated_mode: `"rotated_half"` turns halves `(a, b)` into `(-b, a)`, and `"rotated_interleaved"` each pair.
        head_first: With 2-D tables, the heads of `x` come before its tokens.
        fused: No effect; there is one implementation.
    """
    mode = HALF if as_choice(rotated_mode, "rotated_mode", _MODES) == _MODES[0] else INTERLEAVE
    as_flag(fused, "fused")
    as_flag(head_first, "head_first")
    if as_tensor(x, "x").dim() not in (3, 4):
        raise ParametersInvalid(f"x must have 3 or 4 dimensions, got shape {list(x.shape)}")
    if as_tensor(cos, "cos").dim() == 2 and as_tensor(sin, "sin").dim() == 2:
        shape = (1, *cos.shape) if head_first else (cos.shape[0], 1, cos.shape[1])
        if sin.shape != cos.shape:
            raise ParametersInvalid(f"sin must have cos's shape, {list(cos.shape)}, got {list(sin.shape)}")
        leading = (1,) * (x.dim() - 3)
        cos, sin = cos.view(*leading, *shape), sin.view(*leading, *shape)
    return rope(x, cos, as_tensor(sin, "sin"), mode)

"""The rotation that spreads outliers over the channels before queries and keys are rounded to 8 bits."""

import torch
from torch import Tensor


def hadamard_order(size: int) -> int:
    """The largest power of two that divides `size`."""
    return size & -size


def hadamard_signs(size: int, device: torch.device | str = "cpu") -> Tensor:
    """Copies of Sylvester's matrix of that order along the diagonal, in float32."""
    order, index = hadamard_order(size), torch.arange(size, dtype=torch.float32, device=device)[:, None]
    places = torch.arange(order.bit_length() - 1, dtype=torch.float32, device=device).exp2().round()
    bits, copy = (index / places).floor() % 2, (index / order).floor()
    return (1 - 2 * ((bits @ bits.mT).float() % 2)) * (copy == copy.mT)


def hadamard(size: int) -> Tensor:
    """The same, scaled to be orthogonal."""
    return hadamard_signs(size) * hadamard_order(size) ** -0.5

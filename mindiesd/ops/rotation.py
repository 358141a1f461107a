"""The rotation that spreads outliers over the channels before queries and keys are rounded to 8 bits."""

import torch
from torch import Tensor


def hadamard(size: int, device: torch.device | str = "cpu") -> Tensor:
    """Sylvester's matrix, normalised, in float32. For other sizes than powers of two, copies of the largest that fits
    evenly stand on the diagonal, which is still orthogonal."""
    sylvester = torch.ones(1, 1, dtype=torch.float32, device=device)
    while size % (2 * len(sylvester)) == 0:
        sylvester = torch.cat([torch.cat([sylvester, sylvester], 1), torch.cat([sylvester, -sylvester], 1)])
    copies = torch.eye(size // len(sylvester), dtype=torch.float32, device=device)
    return (copies[:, None, :, None] * sylvester[:, None] * len(sylvester) ** -0.5).reshape(size, size)

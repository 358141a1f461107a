"""`x @ weight.T + bias`, with both factors in int8 and one scale for each of their rows.

`x` is `[M, K]`, and gives the result its dtype. `weight_scale` is float32 `[N, 1]`, and `bias` float32 `[N]`.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments import warn_once
from .._torch import cpu_has_vnni, int_mm
from ._registration import register_step
from .tables import count_blocks, pieces

MOST_FEATURES = 2**17  # longer sums could overflow int32
_CPU_ROWS = 1024  # with fewer, packing the weight again for each piece would count
_CUDA_ELEMENTS = 2**26
_library = torch.library.Library("mindiesd_internal", "IMPL")


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales of a matrix. A row that is not finite shows it in its scale."""
    scale = (x.abs().amax(1, keepdim=True).float() / 127).clamp_(min=torch.finfo(torch.float32).tiny)
    return (x / scale).round_().to(torch.int8), scale


def dequantize(values: Tensor, scale: Tensor) -> Tensor:
    return values * scale


def empty_product(x: Tensor, weight: Tensor, *_: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


def _in_pieces(
    multiply: Callable[[Tensor, Tensor], Tensor],
    count: int,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
) -> Tensor:
    out = empty_product(x, weight)
    for rows in pieces(len(x), count):
        values, scale = quantize(x[rows].contiguous())
        sums = multiply(values, weight).float().mul_(weight_scale.T).mul_(scale)
        out[rows] = sums if bias is None else sums.add_(bias)
    return out


@functools.cache
def _cpu_multiplies_int8() -> bool:
    """Without VNNI torch runs a scalar loop. If oneDNN is told not to use VNNI, its sums saturate at 16 bits."""
    largest = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    return cpu_has_vnni() and bool((int_mm(largest, largest.T) == 64 * 127**2).all())


def _on_cpu(x: Tensor, weight: Tensor, *rest: Tensor) -> Tensor:
    count = count_blocks(len(x), _CPU_ROWS)
    if not _cpu_multiplies_int8():
        warn_once("this CPU lacks AVX-512 VNNI, so int8 layers multiply in float32, which saves memory but no time")
    elif x.shape[1] > 1:  # torch misreads a transposed column
        return _in_pieces(lambda a, b: int_mm(a, b.T), count, x, weight.contiguous(), *rest)
    return _in_pieces(lambda a, b: a.float() @ b.T, count, x, weight.float(), *rest)


def _padded(x: Tensor, rows: int) -> Tensor:
    extra = (0, -x.shape[1] % 8, 0, rows - len(x))
    return pad(x, extra) if any(extra) else x.contiguous()


def _multiply_on_cuda(values: Tensor, weight: Tensor) -> Tensor:
    """cuBLAS needs over 16 rows, and multiples of 8 for the other two sizes."""
    sums = int_mm(_padded(values, max(len(values), 32)), _padded(weight, 8 * count_blocks(len(weight), 8)).T)
    return sums[: len(values), : len(weight)]


def on_cuda(x: Tensor, weight: Tensor, *rest: Tensor) -> Tensor:
    return _in_pieces(_multiply_on_cuda, count_blocks(len(x) * max(weight.shape), _CUDA_ELEMENTS), x, weight, *rest)


register_step("linear_int8", _on_cpu, empty_product)
_library.impl("linear_int8", on_cuda, "CUDA")

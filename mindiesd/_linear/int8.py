"""`x @ weight.T + bias`, with both factors in int8 and one scale for each of their rows.

`x` is `[M, K]`, and gives the result its dtype. `weight_scale` is float32 `[N, 1]`, and `bias` is `[N]`, in float32
or the dtype of `x`.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments import call_checked, warn_once
from .._attention.tables import count_blocks, pieces
from .._registry import register_step
from .._torch import cpu_has_vnni, int_mm, is_exporting, runs_while_tracing

MOST_FEATURES = 2**17  # longer sums could overflow int32
_CPU_ROWS = 2048  # with fewer, packing the weight again for each piece would count
_STRIP_ELEMENTS = 2**18  # for each thread
_CUDA_ELEMENTS = 2**26  # of a piece


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales of a matrix. A row that is not finite shows it in its scale."""
    scale = (x.abs().amax(1, keepdim=True).float() / 127).clamp_(min=torch.finfo(torch.float32).tiny)
    return (x / scale).round_().to(torch.int8), scale


def dequantize(values: Tensor, scale: Tensor) -> Tensor:
    return values * scale


def empty_product(x: Tensor, weight: Tensor, *_: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


def _scaled(sums: Tensor, scale: Tensor, weight_scale: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    columns = sums * weight_scale.T
    return torch.mul(columns, scale, out=out) if bias is None else torch.addcmul(bias, columns, scale, out=out)


@functools.cache
def _cpu_multiplies_int8() -> bool:
    """Without VNNI torch runs a scalar loop. If oneDNN is told not to use VNNI, its sums saturate at 16 bits."""
    largest = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    return cpu_has_vnni() and bool((int_mm(largest, largest.T) == 64 * 127**2).all())


def _strips(x: Tensor) -> Iterator[slice]:
    """Rows whose temporaries stay in the cache."""
    return pieces(len(x), count_blocks(x.numel(), _STRIP_ELEMENTS * torch.get_num_threads()))


def _on_cpu(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    if len(x) and not _cpu_multiplies_int8():
        warn_once("this CPU lacks AVX-512 VNNI, so int8 layers multiply in float32, which saves memory but no time")
    in_int8 = _cpu_multiplies_int8() and x.shape[1] > 1  # torch misreads a transposed column
    out, factor = empty_product(x, weight), (weight.contiguous() if in_int8 else weight.float()).T
    bias = None if bias is None else bias.float()
    for rows in pieces(len(x), count_blocks(len(x), _CPU_ROWS)):
        rounded = [quantize(x[rows][strip].contiguous()) for strip in _strips(x[rows])]
        values, scale = map(torch.cat, zip(*rounded, strict=True))
        sums = int_mm(values, factor) if in_int8 else values.float() @ factor
        for strip in _strips(sums):
            _scaled(sums[strip], scale[strip], weight_scale, bias, out[rows][strip])
    return out


def _padded(x: Tensor, rows: int) -> Tensor:
    return pad(x, (0, -x.shape[1] % 8, 0, rows)) if rows or x.shape[1] % 8 else x.contiguous()


def _at_once(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """cuBLAS needs over 16 rows, and multiples of 8 for the other two sizes."""
    (values, scale), rows, columns = quantize(x.contiguous()), x.shape[0], weight.shape[0]
    sums = int_mm(_padded(values, 0 if x.is_cpu or rows > 16 else 32 - rows), _padded(weight, -columns % 8).T)
    return _scaled(sums[:rows, :columns], scale, weight_scale, bias, out)


def through_cublas(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """This serves a GPU on which Triton cannot run."""
    out = empty_product(x, weight)
    for rows in pieces(len(x), count_blocks(len(x) * max(weight.shape), _CUDA_ELEMENTS)):
        _at_once(x[rows], weight, weight_scale, bias, out[rows])
    return out


@runs_while_tracing
def _has_int_mm(device_type: str) -> bool:
    return device_type == "cuda" or (device_type == "cpu" and _cpu_multiplies_int8())


def product(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """torch.compile is shown the parts, so that it can fuse the rounding and the scaling with their neighbours."""
    if torch.compiler.is_compiling() and not is_exporting() and _has_int_mm(x.device.type):
        return _at_once(x, weight, weight_scale, bias, None).to(x.dtype)
    return call_checked(torch.ops.mindiesd_internal.linear_int8.default, x, weight, weight_scale, bias)


register_step("linear_int8", _on_cpu, empty_product)

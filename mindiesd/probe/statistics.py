"""Reads a tensor's values and condenses them. All of it happens on the host, so that a faulty device cannot bend it."""

import functools
import hashlib
import math

import torch
from torch import Tensor

from .dump import SKETCH_SIZE, Statistics

_CHUNK = 1 << 16
_LARGEST = 1e140  # so that sums of squares stay finite
_LARGEST_SPARSE = 1 << 28


def host_copy(tensor: Tensor) -> Tensor:
    """Dense, contiguous and real: a complex number becomes a last axis of two."""
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        if tensor.numel() > _LARGEST_SPARSE:
            raise RuntimeError("too large to make dense")
        tensor = tensor.to_dense()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return torch.view_as_real(copy) if copy.is_complex() else copy


def widened(values: Tensor) -> Tensor:
    """A dtype's lowest values are masks. As numbers they would drown the rest, and differ between dtypes."""
    wide = values.double()
    if not values.is_floating_point() or values.element_size() < 2:
        return wide
    return wide.masked_fill(wide < 0.99 * torch.finfo(values.dtype).min, -math.inf)


def finite_part(values: Tensor) -> Tensor:
    return widened(values).nan_to_num(0, 0, 0).clamp_(-_LARGEST, _LARGEST)


@functools.cache
def _weights() -> Tensor:
    """Mean 0 and variance 1. Part of the format, so they come from a hash, which also spares the random generators."""
    noise = bytearray(hashlib.shake_128(b"mindiesd-probe").digest(SKETCH_SIZE * 2 * _CHUNK))
    uniform = torch.frombuffer(noise, dtype=torch.uint8).double().view(SKETCH_SIZE, -1)
    return (uniform - 127.5) / math.sqrt((256**2 - 1) / 12)


def measure(values: Tensor) -> Statistics:
    """The sketch is a random projection: the distance between two sketches estimates that between the tensors."""
    count = values.numel()
    nan = posinf = neginf = nonfinite_at = 0
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    sketch = torch.zeros(SKETCH_SIZE, dtype=torch.float64, device="cpu")
    for number, part in enumerate(values.view(-1).split(_CHUNK) if count else ()):
        chunk = finite = widened(part)
        if not float(chunk.dot(chunk)) < _LARGEST**2:
            good = chunk.isfinite()
            nan += int(chunk.isnan().sum())
            posinf += int(chunk.isposinf().sum())
            neginf += int(chunk.isneginf().sum())
            nonfinite_at += int(((~good).nonzero() + number * _CHUNK).sum())
            chunk = finite_part(chunk)
            finite = chunk[good]
        if len(finite):
            smallest, largest = finite.aminmax()
            low, high = min(low, float(smallest)), max(high, float(largest))
        total += float(chunk.sum())
        squares += float(chunk.dot(chunk))
        start = number * 40503 % _CHUNK  # other weights for each chunk, or chunks could swap unseen
        sketch.addmv_(_weights()[:, start : start + len(chunk)], chunk)
    finite_count = count - nan - posinf - neginf
    if not finite_count:
        return Statistics(nan, posinf, neginf, nonfinite_at, 0.0, 0.0, 0.0, 0.0, sketch.tolist())
    mean, rms = total / finite_count, math.sqrt(squares / finite_count)
    return Statistics(nan, posinf, neginf, nonfinite_at, low, high, mean, rms, (sketch / finite_count**0.5).tolist())

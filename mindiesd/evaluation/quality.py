"""Reads what a job returns as frames or as latents, and compares two such results."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ..utils import ParametersInvalid

_FIELDS = ("frames", "videos", "video", "images", "sample", "last_hidden_state")
_WINDOW = 7


class Quality(NamedTuple):
    error: float | None = None
    psnr: float | None = None
    worst_psnr: float | None = None
    worst_frame: int | None = None
    ssim: float | None = None


def as_tensor(result: Any) -> Tensor:
    """Returns a copy on the host, because the next run may write to the same buffer."""
    if isinstance(result, Tensor) and result.numel():
        return result.detach().to("cpu", copy=True)
    if hasattr(result, "convert") and hasattr(result, "getbands"):  # a PIL image
        return as_tensor(numpy.asarray(result.convert("RGB")))
    if isinstance(result, numpy.ndarray) and result.dtype.kind in "fiu":
        return as_tensor(torch.from_numpy(result.copy()))
    if isinstance(result, (list, tuple)) and result:
        # A tuple is a pipeline's result with return_dict=False, unless it holds PIL frames.
        is_record = isinstance(result, tuple) and not hasattr(result[0], "getbands")
        parts = [as_tensor(x) for x in (result[:1] if is_record else result)]
        if len({x.shape for x in parts}) > 1:
            raise ParametersInvalid(f"job must return frames of one size, got {sorted({(*x.shape,) for x in parts})}")
        return parts[0] if is_record else torch.stack(parts)
    for name in _FIELDS:
        if (field := result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)) is not None:
            return as_tensor(field)
    raise ParametersInvalid(
        f"job must return a tensor, an array, PIL frames or a diffusers output that is not empty, got {result!r:.80}"
    )


def _channel_axis(x: Tensor) -> int | None:
    places = ((-1, 3), (-1, 4), (-1, 1), (-3, 3), (-4, 3))
    return next((axis for axis, size in places if x.dim() >= max(3, -axis) and x.shape[axis] == size), None)


def pixel_range(dense: Tensor) -> tuple[int, int] | None:
    """Returns None for latents. Small latents may lie within the wider ranges, so those need three channels too."""
    if dense.dim() < 2:
        return None
    if dense.dtype == torch.uint8:
        return 0, 255
    axis, least, most = _channel_axis(dense), float(dense.min()), float(dense.max())
    ranges = [(0, 1), (-1, 1), (0, 255)] if axis is not None and dense.shape[axis] == 3 else [(0, 1)]
    # Frames that overshoot 0 or 1 a little are not bright ones of -1 to 1, or very dark ones of 0 to 255.
    ranges = ranges if least <= -0.1 or most >= 15 else ranges[:1]
    return next(((low, high) for low, high in ranges if low <= least and most <= high), None)


def as_frames(x: Tensor, bounds: tuple[int, int]) -> Tensor:
    """Returns float32 `[frames, height, width, channels]` from 0 to 1. A batch's videos follow one another."""
    axis, (low, high) = _channel_axis(x), bounds
    x = x[..., None] if axis is None else x.movedim(axis, -1)
    return (x.reshape(-1, *x.shape[-3:]).float() - low).div_(high - low)


def _ssim(a: Tensor, b: Tensor) -> float:
    """Follows Wang et al. (2004) with a uniform window and sample covariances, as scikit-image does by default."""
    window = [min(_WINDOW, side) for side in a.shape[:2]]
    count, moments = window[0] * window[1], torch.stack([a, b, a * a + b * b, a * b]).movedim(3, 1)
    mean_a, mean_b, squares, products = avg_pool2d(moments, window, stride=1)
    both, each, unbiased = mean_a * mean_b, mean_a**2 + mean_b**2, count / max(count - 1, 1)
    structure = (2 * unbiased * (products - both) + 0.03**2) / (unbiased * (squares - each) + 0.03**2)
    return float(((2 * both + 0.01**2) / (each + 0.01**2) * structure).mean())


def compare(result: Tensor, dense: Tensor, are_frames: bool) -> Quality:
    if result.shape != dense.shape:
        raise ParametersInvalid(f"job must return one shape in every run, got {(*dense.shape,)}, {(*result.shape,)}")
    # A frame at a time, to bound the memory.
    pairs = list(zip(result, dense, strict=True)) if are_frames else [(result, dense)]
    errors, norms = torch.stack(
        [torch.stack([(a.double() - b).square().mean(), b.double().square().mean()]) for a, b in pairs], 1
    )
    error = 0.0 if errors.sum() == 0 else float((errors.sum() / norms.sum()).sqrt())
    if not are_frames:
        return Quality(error)
    psnr, worst = (float(-10 * x.log10()) for x in (errors.mean(), errors.max()))
    return Quality(error, psnr, worst, int(errors.argmax()), sum(_ssim(a, b) for a, b in pairs) / len(pairs))

"""One record for each family of models that we know: its layers over the image or video, its text and its grid."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ...utils import ParametersInvalid
from ._image_ids import leading_grids
from ._layout import ANY, Grid, Layout

Arguments = dict[str, Any]
Clues = tuple[list[int], list[Tensor]]  # empty if the arguments are not the usual ones

NO_TEXT, TEXT_BEFORE, TEXT_AFTER = (0, 0), (ANY, 0), (0, ANY)


def _layout_from_sizes(text: tuple[int, int], clues: Clues, needs_grid: bool) -> Layout:
    sizes = clues[0]
    grids = tuple(zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True))
    return Layout(text[0], sum(map(math.prod, grids)), text[1], grids)


class Family(NamedTuple):
    """`gather` may be traced by torch.compile, so it reads no tensor's values. `layout` runs on the host."""

    classes: tuple[str, ...]  # of diffusers
    layers: tuple[str, ...]  # patterns, in running order
    text: tuple[int, int]  # how many other tokens come before and after
    gather: Callable[[Arguments, Grid], Clues]  # from forward's arguments and the patch size
    layout: Callable[[tuple[int, int], Clues, bool], Layout] = _layout_from_sizes
    timesteps_rise: bool = False


def _has_rank(x: Any, *ranks: int) -> bool:
    return isinstance(x, Tensor) and x.dim() in ranks


def _latents(arguments: Arguments, patch: Grid, frame_axis: int = 2) -> Clues:
    x = arguments.get("hidden_states")
    if not isinstance(x, Tensor) or x.dim() not in (4, 5):
        return [], []
    frames = x.shape[frame_axis] // patch[0] if x.dim() == 5 else 1
    return [frames, x.shape[-2] // patch[1], x.shape[-1] // patch[2]], []


def _latents_with_frames_first(arguments: Arguments, patch: Grid) -> Clues:
    return _latents(arguments, patch, frame_axis=1)


def _stated_sizes(arguments: Arguments, patch: Grid) -> Clues:
    sizes: list[Any] = [arguments.get(name) for name in ("num_frames", "height", "width")]
    if any(size is None for size in sizes):
        return [], []
    return [size // step for size, step in zip(sizes, patch, strict=True)], []


def _image_shapes(arguments: Arguments, patch: Grid) -> Clues:
    """A grid, or each sample's grid, or each sample's list of grids. The model too reads only the first sample's."""
    shapes = arguments.get("img_shapes")
    if not shapes:
        return [], []
    first = shapes[0] if isinstance(shapes, list) else shapes
    return [size for grid in (first if isinstance(first, list) else [first]) for size in grid], []


def _image_ids(arguments: Arguments, patch: Grid) -> Clues:
    ids, image = arguments.get("img_ids"), arguments.get("hidden_states")
    if not isinstance(ids, Tensor) or not isinstance(image, Tensor) or not _has_rank(ids, 2, 3):
        return [], []
    ids = ids[0] if ids.dim() == 3 else ids
    return ([], [ids[:, :3]]) if ids.shape[0] == image.shape[1] else ([], [])


def _layout_from_ids(text: tuple[int, int], clues: Clues, needs_grid: bool) -> Layout:
    (ids,) = clues[1]
    grids = leading_grids(ids.tolist()) if needs_grid else []
    if needs_grid and not grids:
        raise ParametersInvalid(
            "img_ids must begin with a row-major grid of (image, y, x) for RainFusion, "
            f"but begin with {ids[:4].tolist()}"
        )
    return Layout(text[0], len(ids), text[1], tuple(grids))


def _packed_positions(arguments: Arguments, patch: Grid) -> Clues:
    ids: Any = arguments.get("position_ids")
    video: Any = arguments.get("video_indices")
    return ([], [ids, video]) if _has_rank(ids, 2) and _has_rank(video, 1) and video.shape[0] > 0 else ([], [])


def _longest_run(items: list[Any]) -> tuple[int, int]:
    """Where the longest stretch of equal items starts, and its length."""
    lengths = [len(list(run)) for _, run in itertools.groupby(items)]
    return sum(lengths[: lengths.index(max(lengths))]), max(lengths)


def _layout_from_positions(text: tuple[int, int], clues: Clues, needs_grid: bool) -> Layout:
    """The longest clip. Text, audio and any conditioning frames that lie apart from it stay exact."""
    ids, video = clues[1]
    rows = video.tolist()
    first, tokens = _longest_run([row - index for index, row in enumerate(rows)])
    start = rows[first]
    frames = leading_grids(ids[start : start + tokens].tolist()) if needs_grid else []
    if not frames:
        return Layout(start, tokens, len(ids) - start - tokens)
    first, count = _longest_run(frames)
    grid, start = (count, *frames[first][1:]), start + sum(map(math.prod, frames[:first]))
    return Layout(start, math.prod(grid), len(ids) - start - math.prod(grid), (grid,))


_WAN = ("Wan", "WanVACE", "WanAnimate", "ChronoEdit", "SkyReelsV2")
_JOINT, _OWN = ("transformer_blocks.*.attn", "single_transformer_blocks.*.attn"), ("transformer_blocks.*.attn1",)

FAMILIES = {
    "Wan": Family(
        tuple(f"{name}Transformer3DModel" for name in _WAN),
        ("vace_blocks.*.attn1", "blocks.*.attn1"),
        NO_TEXT,
        _latents,
    ),
    "HunyuanVideo": Family(
        ("HunyuanVideoTransformer3DModel", "HunyuanVideo15Transformer3DModel"), _JOINT, TEXT_AFTER, _latents
    ),
    "CogVideoX": Family(("CogVideoXTransformer3DModel",), _OWN, TEXT_BEFORE, _latents_with_frames_first),
    "Mochi": Family(("MochiTransformer3DModel",), _OWN, TEXT_AFTER, _latents),
    "LTX": Family(("LTXVideoTransformer3DModel", "LTX2VideoTransformer3DModel"), _OWN, NO_TEXT, _stated_sizes),
    "MiniMax-H3": Family(
        ("MiniMaxH3Transformer3DModel",), _JOINT, NO_TEXT, _packed_positions, _layout_from_positions, True
    ),
    "FLUX": Family(
        ("FluxTransformer2DModel", "Flux2Transformer2DModel"), _JOINT, TEXT_BEFORE, _image_ids, _layout_from_ids
    ),
    "Qwen-Image": Family(("QwenImageTransformer2DModel",), _JOINT, TEXT_BEFORE, _image_shapes),
    "SD3": Family(("SD3Transformer2DModel",), ("transformer_blocks.*.attn*",), TEXT_AFTER, _latents),
}
_FAMILY_BY_CLASS = {name: key for key, family in FAMILIES.items() for name in family.classes}
FAMILY_NAMES = ", ".join(_FAMILY_BY_CLASS)


def family_of(model: object) -> str | None:
    known = (cls for cls in type(model).__mro__ if cls.__module__.startswith("diffusers."))
    return next((_FAMILY_BY_CLASS[cls.__name__] for cls in known if cls.__name__ in _FAMILY_BY_CLASS), None)


def patch_size_of(model: Any) -> Grid:
    patch = model.config.get("patch_size") or 1
    if isinstance(patch, int):
        return model.config.get("patch_size_t") or 1, patch, patch
    frames, height, width = patch
    return frames, height, width


def read_layout(family: str | None, clues: Clues, needs_grid: bool) -> Layout | None:
    if family is None:
        return None
    if any(clues):
        return FAMILIES[family].layout(FAMILIES[family].text, clues, needs_grid)
    if needs_grid:
        raise ParametersInvalid(
            f"RainFusion needs the grid of the tokens, which the arguments of this {family} call do not give. "
            "Depending on the model it reads hidden_states, img_ids with a row for each token, img_shapes, or "
            "num_frames, height and width"
        )
    return None

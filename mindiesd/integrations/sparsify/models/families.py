"""One record for each family of models that we know: its layers over the image or video, its text and its grid."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._arguments import as_choice
from ....utils import ParametersInvalid
from ..layout import ANY, Grid, Layout
from .image_ids import leading_grids

Arguments = dict[str, Any]
Gathered = tuple[list[int], list[Tensor]]  # empty if the arguments are not the usual ones

_SIDES = {"none": (0, 0), "before": (ANY, 0), "after": (0, ANY), "either": (ANY, ANY)}


@dataclasses.dataclass(frozen=True)
class Family:
    """`gather` may be traced by torch.compile, so it reads no tensor's values. `reader` then runs on the host."""

    name: str
    text: str  # one of _SIDES
    classes: tuple[str | type, ...] = ()  # diffusers' by their names
    layers: tuple[str, ...] = ()  # patterns, in running order; without them the layers are found by running
    gather: Callable[[Arguments, Grid], Gathered] | None = None  # from forward's arguments and the patch size
    reader: str = "grids"  # one of _READERS
    timesteps_rise: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _family_named, (self.name,)  # a user's function may be a lambda


def _has_rank(x: Any, *ranks: int) -> bool:
    return isinstance(x, Tensor) and x.dim() in ranks


def _latents(arguments: Arguments, patch: Grid, frame_axis: int = 2) -> Gathered:
    x = arguments.get("hidden_states")
    if not isinstance(x, Tensor) or x.dim() not in (4, 5):
        return [], []
    frames = x.shape[frame_axis] // patch[0] if x.dim() == 5 else 1
    return [frames, x.shape[-2] // patch[1], x.shape[-1] // patch[2]], []


def _stated_sizes(arguments: Arguments, patch: Grid) -> Gathered:
    sizes: list[Any] = [arguments.get(name) for name in ("num_frames", "height", "width")]
    if any(size is None for size in sizes):
        return [], []
    return [size // step for size, step in zip(sizes, patch, strict=True)], []


def _smallest_image(arguments: Arguments, patch: Grid) -> Gathered:
    """Text lies between the images, each of which attends to all that comes before it."""
    return [min([math.prod(grid) for grid in arguments["img_shapes"][0]]), ANY], []


def _image_shapes(arguments: Arguments, patch: Grid) -> Gathered:
    """Takes a grid, or each sample's grid, or each sample's list of grids. The model too reads only the first."""
    shapes = arguments.get("img_shapes")
    if not shapes:
        return [], []
    first = shapes[0] if isinstance(shapes, list) else shapes
    return [size for grid in (first if isinstance(first, list) else [first]) for size in grid], []


def _image_ids(arguments: Arguments, patch: Grid) -> Gathered:
    ids, image = arguments.get("img_ids"), arguments.get("hidden_states")
    if not isinstance(ids, Tensor) or not isinstance(image, Tensor) or not _has_rank(ids, 2, 3):
        return [], []
    ids = ids[0] if ids.dim() == 3 else ids
    # The references that fill FLUX.2's KV cache come first, and have no queries beside the text's.
    start = arguments.get("num_ref_tokens", 0) if arguments.get("kv_cache_mode") == "extract" else 0
    return ([], [ids[start:, :3]]) if ids.shape[0] == image.shape[1] else ([], [])


def _layout_from_count(text: tuple[int, int], gathered: Gathered, needs_grid: bool) -> Layout:
    tokens, most_text = gathered[0]
    return Layout(text[0], tokens, text[1], most_text)


def _layout_from_grids(text: tuple[int, int], gathered: Gathered, needs_grid: bool) -> Layout:
    sizes = gathered[0]
    grids = tuple(zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True))
    return Layout(text[0], sum(map(math.prod, grids)), text[1], grids=grids)


def _layout_from_ids(text: tuple[int, int], gathered: Gathered, needs_grid: bool) -> Layout:
    (ids,) = gathered[1]
    grids = leading_grids(ids.tolist()) if needs_grid else []
    if needs_grid and not grids:
        raise ParametersInvalid(
            "img_ids must begin with a row-major grid of (image, y, x) for RainFusion, "
            f"but begin with {ids[:4].tolist()}"
        )
    return Layout(text[0], len(ids), text[1], grids=tuple(grids))


def _packed_positions(arguments: Arguments, patch: Grid) -> Gathered:
    ids: Any = arguments.get("position_ids")
    video: Any = arguments.get("video_indices", arguments.get("image_indices"))
    return ([], [ids, video]) if _has_rank(ids, 2) and _has_rank(video, 1) and video.shape[0] > 0 else ([], [])


def _marked_positions(arguments: Arguments, patch: Grid) -> Gathered:
    roles: Any = arguments.get("indicator")
    if not _has_rank(roles, 2):
        return [], []
    positions = torch.arange(roles.shape[1], device=roles.device)
    return [], [arguments["position_ids"][0], torch.where((roles == 2).all(0), positions, -1)]  # 2 marks the image


def _longest_run(items: list[Any]) -> tuple[int, int]:
    """Returns where the longest stretch of equal items starts, and its length."""
    lengths = [len(list(run)) for _, run in itertools.groupby(items)]
    return sum(lengths[: lengths.index(max(lengths))]), max(lengths)


def _layout_from_positions(text: tuple[int, int], gathered: Gathered, needs_grid: bool) -> Layout:
    """Finds the longest clip. Text, audio and any conditioning frames that lie apart from it stay exact."""
    ids, video = gathered[1]
    rows = video.tolist()
    first, tokens = _longest_run([row - index for index, row in enumerate(rows)])
    start = rows[first]
    frames = leading_grids(ids[start : start + tokens].tolist()) if needs_grid else []
    if not frames:
        return Layout(start, tokens, len(ids) - start - tokens)
    first, count = _longest_run(frames)
    grid, start = (count, *frames[first][1:]), start + sum(map(math.prod, frames[:first]))
    return Layout(start, math.prod(grid), len(ids) - start - math.prod(grid), grids=(grid,))


def _named(suffix: str, names: str) -> tuple[str, ...]:
    return tuple(name + suffix for name in names.split())


_READERS = {
    "count": _layout_from_count,
    "grids": _layout_from_grids,
    "ids": _layout_from_ids,
    "positions": _layout_from_positions,
}
_2D, _3D = "Transformer2DModel", "Transformer3DModel"
_JOINT, _OWN = ("transformer_blocks.*.attn", "single_transformer_blocks.*.attn"), ("transformer_blocks.*.attn1",)
_WAN = _named(_3D, "Wan WanVACE WanAnimate ChronoEdit SkyReelsV2"), ("vace_blocks.*.attn1", "blocks.*.attn1")
_TEXT_FIRST = "AuraFlow Bria BriaFibo Chroma CogView3Plus CogView4 Flux3 Krea2 LongCatImage Lumina2 OvisImage"
_TEXT_LAST = (*_named(_2D, "ErnieImage HiDreamImage HunyuanImage"), "SD3ControlNetModel")
_TEXT_LAST += _named(_3D, "HunyuanVideoFramepack JoyImageEdit JoyImageEditPlus MotifVideo PAN2")

UNKNOWN_FAMILY = Family("unknown", "either", reader="count")
_FAMILIES = [
    Family("Wan", "none", *_WAN, _latents),
    Family("HunyuanVideo", "after", _named(_3D, "HunyuanVideo HunyuanVideo15"), _JOINT, _latents),
    Family("CogVideoX", "before", _named(_3D, "CogVideoX"), _OWN, functools.partial(_latents, frame_axis=1)),
    Family("Mochi", "after", _named(_3D, "Mochi"), _OWN, _latents),
    Family("LTX", "none", _named(_3D, "LTXVideo LTX2Video"), _OWN, _stated_sizes),
    Family("MiniMax-H3", "none", _named(_3D, "MiniMaxH3"), _JOINT, _packed_positions, "positions", True),
    Family("MiniMax-H3 Image", "none", _named(_2D, "MiniMaxH3Image"), (), _packed_positions, "positions", True),
    Family("Ideogram", "none", _named(_2D, "Ideogram4"), (), _marked_positions, "positions"),
    Family("FLUX", "before", (*_named(_2D, "Flux Flux2"), "FluxControlNetModel"), _JOINT, _image_ids, "ids"),
    Family("Qwen-Image", "before", (*_named(_2D, "QwenImage"), "QwenImageControlNetModel"), _JOINT, _image_shapes),
    Family("SD3", "after", _named(_2D, "SD3"), ("transformer_blocks.*.attn*",), _latents),
    Family("Qwen-Image 2.1", "before", _named(_2D, "QwenImage21"), (), _smallest_image, "count"),
    Family("GLM-Image", "before", _named(_2D, "GlmImage"), (), _latents),  # its KV cache comes before the text
    # The rule for unknown models would keep these models' text exact too. Knowing its side spares the other end.
    Family("text first", "before", _named(_2D, _TEXT_FIRST) + _named(_3D, "ConsisID EasyAnimate"), reader="count"),
    Family("text last", "after", _TEXT_LAST, reader="count"),
    Family("text apart", "none", _named(_3D, "Helios"), reader="count"),
    UNKNOWN_FAMILY,
]
NAMES_WITH_GRIDS = ", ".join(str(name) for family in _FAMILIES if family.reader != "count" for name in family.classes)


def _family_named(name: str) -> Family:
    return next(family for family in _FAMILIES if family.name == name)


def family_of(model: object) -> Family:
    for cls in type(model).__mro__:
        for family in _FAMILIES:
            if cls in family.classes or (cls.__module__.startswith("diffusers.") and cls.__name__ in family.classes):
                return family
    return UNKNOWN_FAMILY


def register_family(
    model_class: type,
    *,
    text: str,
    grid: Callable[[Arguments], Sequence[int]] | None = None,
    layers: str | Iterable[str] = (),
) -> None:
    """Tells later calls of `sparsify` and `calibrate` where a class of model has its text and its grid.

    Args:
        model_class: A subclass of `torch.nn.Module`. Its own subclasses belong to the family too.
        text: Where the text lies in self-attention's sequence: `"before"` or `"after"` the image or video, at
            `"either"` end, or `"none"`.
        grid: Is given the arguments of `forward` as a dict, and returns `(frames, height, width)` in tokens. It should
            read shapes, not values. Without it, the tokens are counted from the latents, and RainFusion is refused.
        layers: Patterns for the names of the modules that attend over the image or video, in running order, such as
            `"blocks.*.attn"`. All others then stay exact.
    """
    if not isinstance(model_class, type) or not issubclass(model_class, torch.nn.Module):
        raise ParametersInvalid(f"model_class must be a subclass of torch.nn.Module, got {model_class!r}")
    if grid is not None and not callable(grid):
        raise ParametersInvalid(f"grid must be a function of the model's arguments, got {grid!r}")

    def gather(arguments: Arguments, patch: Grid) -> Gathered:
        sizes = list(grid(arguments)) if grid else []
        if len(sizes) != 3 or min(sizes) < 1:
            raise ParametersInvalid(f"grid must return (frames, height, width), got {sizes}")
        return sizes, []

    name = f"{model_class.__module__}.{model_class.__qualname__}"
    patterns = [layers] if isinstance(layers, str) else layers
    family = Family(name, as_choice(text, "text", tuple(_SIDES)), (model_class,), tuple(patterns), reader="count")
    _FAMILIES.insert(0, dataclasses.replace(family, gather=gather, reader="grids") if grid else family)


def read_layout(reader: str, text: str, gathered: Gathered, needs_grid: bool) -> Layout | None:
    if any(gathered):
        return _READERS[reader](_SIDES[text], gathered, needs_grid)
    if needs_grid:
        raise ParametersInvalid(
            "RainFusion needs the grid of the tokens, which the arguments of this call do not give. Depending on the "
            "model it reads hidden_states, img_ids with a row for each token, img_shapes, or num_frames, height "
            "and width"
        )
    return None

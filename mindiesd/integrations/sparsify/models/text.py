"""Reads from any model's arguments how many tokens its image has, and how much text may be joined to them."""

import math
import re
from typing import Any

from torch import Tensor

from ..layout import Grid

_TEXT = re.compile(r"(?!.*(mask|_ids))(.*(encoder|context|text|txt|cap|prompt|embeds|cond|feats).*|y)|input_ids")
_PATCH_NAMES = ("patch_size", "latent_patch_size", "all_patch_size")


def text_names(names: tuple[str, ...], has_text: bool) -> tuple[str, ...]:
    """In a model that is known to have text, and names none, anything after the latents may be text."""
    return tuple(name for name in names if _TEXT.fullmatch(name)) or (names[1:] if has_text else ())


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [x for part in value for x in tensors_in(part)]
    return [value] if isinstance(value, Tensor) and not value.is_nested else []


def _setting(model: Any, *names: str) -> Any:
    config = getattr(model, "config", None)
    found = (getattr(config, name, None) or vars(model).get(name) for name in names)
    return next(filter(None, found), None)


def patching_of(model: Any) -> tuple[Grid, int]:
    """Returns the size of a token in the latents, and their channels, or 0 if the model does not say."""
    patch, frames = _setting(model, *_PATCH_NAMES), _setting(model, "patch_size_t", "patch_temporal_size") or 1
    sizes = [*patch] if isinstance(patch, (list, tuple)) and patch else [patch if isinstance(patch, int) else 1]
    grid = sizes[-3] if len(sizes) > 2 else frames, sizes[-min(2, len(sizes))], sizes[-1]
    return grid, _setting(model, "in_channels") or 0


def count_tokens(shape: list[int], patch: Grid, channels: int = 0, is_one_sample: bool = False) -> int:
    shape = [1, *shape] if is_one_sample and len(shape) in (2, 4) else shape
    if len(shape) == 3:
        return max(shape[0], shape[1])  # the batch may come second
    if len(shape) > 5:  # each sample has several images or patches
        return shape[1] * count_tokens([shape[0], *shape[2:]], patch, channels)
    frames = 1 if len(shape) == 4 else shape[1] if shape[2] == channels else shape[2]
    return math.prod([max(1, size // step) for size, step in zip((frames, *shape[-2:]), patch, strict=True)])


def image_and_text(arguments: dict[str, Any], texts: tuple[str, ...], patch: Grid, channels: int) -> list[int]:
    """Returns the image's tokens and a bound on the text's, or nothing if the call lacks either.

    Too few tokens or too much text only keep more tokens exact, so every doubt is settled that way.
    """
    text = [x for name in texts for x in tensors_in(arguments.get(name)) if 0 < x.dim() < 5]
    lengths = [max(x.shape[:-1]) if x.is_floating_point() and x.dim() > 1 else x.shape[-1] for x in text]
    for name, value in arguments.items():
        is_list = not isinstance(value, Tensor)
        latents = [x for x in tensors_in(value) if x.is_floating_point() and x.dim() + is_list > 2]
        if lengths and latents and name not in texts:
            return [min([count_tokens([*x.shape], patch, channels, is_list) for x in latents]), 2 * sum(lengths)]
    return []

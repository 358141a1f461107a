"""The supported transformers: where their self-attention is, and how to read a layout from their arguments."""

import abc
import inspect
import math
import warnings
from typing import Any, ClassVar

import torch
from diffusers import FluxTransformer2DModel, HunyuanVideoTransformer3DModel, WanTransformer3DModel
from torch import Tensor

from ..._arguments import as_tensor
from ...utils import ParametersInvalid
from ._image_ids import leading_grids
from ._layout import Grid, Layout, as_shapes


class Model(abc.ABC):
    transformer_class: ClassVar[Any]

    def attention_layers(self, transformer: Any) -> list[Any]:
        """The modules that attend over the image tokens, in the order in which they run."""
        return [block.attn for block in (*transformer.transformer_blocks, *transformer.single_transformer_blocks)]

    def name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        _, *names = inspect.signature(self.transformer_class.forward).parameters
        return dict(zip(names, args, strict=False)) | kwargs

    def values_to_read(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        """What `layout` needs on the host. The caller fetches it all at once, as flat lists."""
        return {}

    @abc.abstractmethod
    def layout(self, config: Any, arguments: dict[str, Any], values: dict[str, list[float]], block: int) -> Layout:
        """Reads one call's layout without waiting for the device."""


def _patch_grid(arguments: dict[str, Any], patch: Grid) -> tuple[Tensor, ...]:
    latents = as_tensor(arguments.get("hidden_states"), "hidden_states")
    if latents.dim() != 5:
        raise ParametersInvalid(
            f"hidden_states must be [batch, channels, frames, height, width], got {list(latents.shape)}"
        )
    frames, height, width = (size // step for size, step in zip(latents.shape[2:], patch, strict=True))
    return as_shapes([(frames, height, width)], latents.device)


def _one_per_sample(positions: list[Tensor], arguments: dict[str, Any]) -> tuple[Tensor, ...]:
    batch = len(arguments["hidden_states"])
    if len(positions) not in (1, batch):
        raise ParametersInvalid(f"the attention mask must have 1 or {batch} samples, got {len(positions)}")
    return tuple(positions * (batch // len(positions)))


class Wan(Model):
    transformer_class = WanTransformer3DModel

    def attention_layers(self, transformer: Any) -> list[Any]:
        return [block.attn1 for block in transformer.blocks]

    def layout(self, config: Any, arguments: dict[str, Any], values: dict[str, list[float]], block: int) -> Layout:
        return Layout(_patch_grid(arguments, config.patch_size))


class HunyuanVideo(Model):
    transformer_class = HunyuanVideoTransformer3DModel

    def values_to_read(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        # The model too only counts the mask, and attends to that many text tokens from the front.
        mask = as_tensor(arguments.get("encoder_attention_mask"), "encoder_attention_mask")
        return {"text_lengths": mask.sum(1, dtype=torch.int32)}

    def layout(self, config: Any, arguments: dict[str, Any], values: dict[str, list[float]], block: int) -> Layout:
        grids = _patch_grid(arguments, (config.patch_size_t, config.patch_size, config.patch_size))
        text = as_tensor(arguments.get("encoder_hidden_states"), "encoder_hidden_states").shape[1]
        lengths = [min(int(length), text) for length in values["text_lengths"]]
        if all(length == text for length in lengths):
            return Layout(grids, accounts_for_mask=True)
        video = math.prod(grids[0].shape[:3])
        positions = [torch.arange(video + length, device=grids[0].device) for length in lengths]
        return Layout(grids, unpadded=_one_per_sample(positions, arguments), accounts_for_mask=True)


class Flux(Model):
    transformer_class = FluxTransformer2DModel

    def values_to_read(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        ids = as_tensor(arguments.get("img_ids"), "img_ids")
        ids = ids[0] if ids.dim() == 3 else ids
        text, image = self._token_counts(arguments)
        if ids.shape != (image, 3):
            raise ParametersInvalid(f"img_ids must have shape {[image, 3]}, got {list(ids.shape)}")
        mask = self._padding_mask(arguments)
        if mask is None:
            return {"ids": ids}
        return {"ids": ids, "text_lengths": mask[:, :text].sum(1), "hidden_image_tokens": (~mask[:, text:]).sum()}

    def layout(self, config: Any, arguments: dict[str, Any], values: dict[str, list[float]], block: int) -> Layout:
        text, image = self._token_counts(arguments)
        mask, unpadded = self._padding_mask(arguments), None
        lengths = [int(length) for length in values.get("text_lengths", [text])]
        if mask is not None and values["hidden_image_tokens"][0]:
            raise ParametersInvalid("attention_mask may hide only text tokens from RainFusion, but hides image tokens")
        if mask is not None and min(lengths) < text:
            # Unlike nonzero, sorting does not wait for the device. The NPU is slow to sort integers.
            real_first = (~mask).float().argsort(dim=1, stable=True)
            positions = [row[: length + image].clone() for row, length in zip(real_first, lengths, strict=True)]
            unpadded = _one_per_sample(positions, arguments)
        grids = self._sparse_grids(values["ids"], min(lengths), block)
        loose = image - sum(map(math.prod, grids))
        if loose:
            warnings.warn(
                f"RainFusion keeps the last {loose} image tokens dense: their img_ids are no grid, or there is too "
                "little text to fill the blocks between the images",
                stacklevel=1,
            )
        shapes = as_shapes(grids, arguments["hidden_states"].device)
        return Layout(
            shapes, text_first=True, loose_tokens=loose, unpadded=unpadded, accounts_for_mask=mask is not None
        )

    @staticmethod
    def _sparse_grids(flat_ids: list[float], text: int, block: int) -> list[Grid]:
        grids = leading_grids([flat_ids[i : i + 3] for i in range(0, len(flat_ids), 3)])
        if not grids:
            raise ParametersInvalid(
                "img_ids must begin with a row-major grid of (image, y, x) for RainFusion, "
                f"but begin with {flat_ids[:12]}"
            )
        # Every grid but the last is filled up to a block boundary with tokens that belong to none.
        tokens = text + len(flat_ids) // 3
        while sum(-math.prod(grid) % block for grid in grids[:-1]) > tokens - sum(map(math.prod, grids)):
            grids.pop()
        return grids

    @staticmethod
    def _token_counts(arguments: dict[str, Any]) -> tuple[int, int]:
        text, image = (as_tensor(arguments.get(name), name) for name in ("encoder_hidden_states", "hidden_states"))
        return text.shape[1], image.shape[1]

    def _padding_mask(self, arguments: dict[str, Any]) -> Tensor | None:
        """As `[batch, tokens]`."""
        given = (arguments.get("joint_attention_kwargs") or {}).get("attention_mask")
        if given is None:
            return None
        mask, tokens = as_tensor(given, "attention_mask"), sum(self._token_counts(arguments))
        if mask.dtype != torch.bool or mask.shape[1:] not in ((tokens,), (1, 1, tokens)):
            raise ParametersInvalid(
                f"attention_mask must be a boolean padding mask for RainFusion, [batch, {tokens}] or "
                f"[batch, 1, 1, {tokens}], got {mask.dtype} {list(mask.shape)}"
            )
        return mask.flatten(1)


_MODELS = (Wan(), HunyuanVideo(), Flux())


def find_model(transformer: object) -> Model:
    for model in _MODELS:
        if isinstance(transformer, model.transformer_class):
            return model
    names = ", ".join(model.transformer_class.__name__ for model in _MODELS)
    hint = "; pass the pipeline's .transformer" if hasattr(transformer, "transformer") else ""
    raise ParametersInvalid(f"transformer must be one of {names}, got {type(transformer).__name__}{hint}")

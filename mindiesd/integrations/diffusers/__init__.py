"""RainFusion in diffusers' transformers: `mindiesd.sparsify` with other defaults."""

from collections.abc import Iterable

import torch

from ..._arguments import as_flag, as_int, as_ints, as_share
from ...utils import ParametersInvalid
from ..sparsify._denoiser import sparsified_in
from ..sparsify._families import FAMILY_NAMES, family_of
from ..sparsify._modules import unwrapped
from ..sparsify._settings import Settings
from ..sparsify._sparsify import Sparsified

__all__ = ["disable_rainfusion", "enable_rainfusion"]


def enable_rainfusion(
    transformer: torch.nn.Module,
    sparsity: float = 0.8,
    *,
    dense_steps: int = 0,
    dense_layers: Iterable[int] = (),
    block_size: int = 128,
    compensate: bool = False,
) -> None:
    """Makes a diffusers transformer's self-attention block-sparse, in place. A second call replaces the settings.

    Args:
        transformer: One whose grid `mindiesd.sparsify` knows, compiled or not.
        sparsity: The share of key blocks to drop, from 0 to 1.
        dense_steps: How many of each generation's first distinct timesteps stay dense. A timestep above the one before
            starts a new generation, and so do latents of another size.
        dense_layers: The blocks that stay dense, counted in the order in which they run, or from the end if negative.
        block_size: Tokens per block.
        compensate: Let the dropped keys take part through their means, as in `sparse_attention`.

    Raises:
        ParametersInvalid: An argument is wrong, or the model is not supported. The model is then left as it was.
    """
    _check_family(transformer)
    settings = Settings(
        method="rainfusion",
        block_size=as_int(block_size, "block_size", minimum=1),
        min_tokens=0,
        dense_layers=tuple(as_ints(dense_layers, "dense_layers", minimum=-(2**63))),
        dense_steps=(as_int(dense_steps, "dense_steps"), 0),
        compensate=as_flag(compensate, "compensate"),
    )
    Sparsified(transformer, settings, as_share(sparsity, "sparsity"))


def disable_rainfusion(transformer: torch.nn.Module) -> None:
    """Undoes `enable_rainfusion`. Does nothing to a supported model that is dense already."""
    _check_family(transformer)
    for denoiser in sparsified_in(transformer):
        denoiser.uninstall()


def _check_family(transformer: object) -> None:
    if family_of(unwrapped(transformer)) is None:
        hint = "; pass the pipeline's .transformer" if hasattr(transformer, "transformer") else ""
        raise ParametersInvalid(
            f"transformer must be one of {FAMILY_NAMES}, got {type(transformer).__name__}{hint}. "
            "mindiesd.sparsify takes any model or pipeline"
        )

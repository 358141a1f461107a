"""Turns RainFusion on and off in a transformer."""

from collections.abc import Iterable
from typing import Any

import torch

from ..._arguments import as_flag, as_float, as_int, as_ints
from ...utils import ParametersInvalid
from ._hooks import ForwardHooks
from ._models import find_model
from ._processors import Forward, SparseProcessor, check_processor, make_dense, make_sparse

_HOOKS = "_rainfusion_hooks"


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
        transformer: A `WanTransformer3DModel`, `HunyuanVideoTransformer3DModel` or `FluxTransformer2DModel`, compiled
            or not.
        sparsity: The share of key blocks to drop, from 0 to 1.
        dense_steps: How many of each generation's first distinct timesteps stay dense. A timestep above the one before
            starts a new generation.
        dense_layers: The blocks that stay dense, counted in the order in which they run, or from the end if negative.
        block_size: Tokens per block.
        compensate: Let the dropped keys take part through their means, as in `sparse_attention`.

    Raises:
        ParametersInvalid: An argument is wrong, or the model is not supported. The model is then left as it was.
    """
    module = _uncompiled(transformer)
    model = find_model(module)
    layers = model.attention_layers(module)
    options: dict[str, Any] = {
        "sparsity": as_float(sparsity, "sparsity"),
        "block_size": as_int(block_size, "block_size", minimum=1),
        "compensate": as_flag(compensate, "compensate"),
    }
    if not 0 <= sparsity <= 1:
        raise ParametersInvalid(f"sparsity must be between 0 and 1, got {sparsity}")
    dense_steps = as_int(dense_steps, "dense_steps")
    dense = as_ints(dense_layers, "dense_layers", minimum=-len(layers))
    if any(index >= len(layers) for index in dense):
        raise ParametersInvalid(f"dense_layers must be below the model's {len(layers)} layers, got {dense}")
    sparse = [index for index in range(len(layers)) if index not in dense and index - len(layers) not in dense]
    for index in sparse:
        check_processor(layers[index].processor, index)

    disable_rainfusion(module)
    state = Forward(options)
    for index in sparse:
        layers[index].set_processor(make_sparse(layers[index].processor, state))
    setattr(module, _HOOKS, ForwardHooks(module, model, state, sparse, dense_steps))


def disable_rainfusion(transformer: torch.nn.Module) -> None:
    """Undoes `enable_rainfusion`. Does nothing to a supported model that is dense already."""
    module = _uncompiled(transformer)
    for layer in find_model(module).attention_layers(module):
        if isinstance(layer.processor, SparseProcessor):
            layer.set_processor(make_dense(layer.processor))
    if _HOOKS in vars(module):
        vars(module).pop(_HOOKS).remove()


def _uncompiled(transformer: torch.nn.Module) -> torch.nn.Module:
    return getattr(transformer, "_orig_mod", transformer)

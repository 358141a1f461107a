"""Reaches the weights that an offloader has taken away."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..utils import ParametersInvalid


def accelerate_hook(module: nn.Module) -> Any:
    """The hook that brings the module's weights from its `weights_map` at each call, if there is one."""
    hook = getattr(module, "_hf_hook", None)
    return next(
        (each for each in getattr(hook, "hooks", [hook]) if hasattr(each, "weights_map") and each.offload), None
    )


def _keeps_another_copy(module: nn.Module) -> bool:
    if hook := accelerate_hook(module):
        return not isinstance(getattr(hook.weights_map, "dataset", hook.weights_map), dict)
    registry = getattr(module, "_diffusers_hook", None)
    hook = registry.get_hook("group_offloading") if registry else None
    return hook is not None and (hook.group.stream is not None or hook.group.offload_to_disk_path is not None)


@contextlib.contextmanager
def onloaded(model: nn.Module) -> Iterator[None]:
    """Within this the modules hold their weights, and afterwards accelerate offloads whatever they hold then."""
    if any(map(_keeps_another_copy, model.modules())):
        raise ParametersInvalid(
            "the model is offloaded to disk, by a device_map or with a stream, and the offloader would go on using "
            "its own copy of the float weights. Quantise first, and then turn offloading on"
        )
    hooks = {module: hook for module in model.modules() if (hook := accelerate_hook(module))}
    for module, hook in hooks.items():
        hook.original_devices = dict.fromkeys(hook.original_devices, "cpu")  # the device may not hold them all
        hook.detach_hook(module)
        hook.weights_map = None
    try:
        yield
    finally:
        for module, hook in hooks.items():
            hook.init_hook(module)

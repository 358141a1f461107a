"""The entry points for vllm-omni and SGLang, which load every plugin that is installed in each of their processes.

This module lies outside the package so that a server that has not opted in imports nothing else of ours.
"""

import os
from collections.abc import Callable
from typing import Any

_VARIABLE = "MINDIESD_SERVER_ATTENTION"


def _is_wanted() -> bool:
    value = os.environ.get(_VARIABLE, "")
    if value not in ("", "clustered"):
        raise ValueError(f"{_VARIABLE} must be 'clustered' or empty, got {value!r}")
    return bool(value)


def vllm_omni() -> None:
    if not _is_wanted():
        return
    from vllm_omni.diffusion.attention.backends import registry

    backend = registry.DiffusionAttentionBackendEnum.RAINFUSION_ATTN
    registry.register_diffusion_backend(backend, "mindiesd.integrations.vllm_omni.ClusteredBackend")


def sglang() -> None:
    if not _is_wanted():
        return
    from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum, current_platform, plugins

    def choose(original: Callable[..., str], platform: type, selected_backend: Any, *args: Any, **kwargs: Any) -> str:
        if selected_backend is AttentionBackendEnum.ASCEND_SPARSE_ATTN:
            return "mindiesd.integrations.sglang:ClusteredBackend"
        return original(platform, selected_backend, *args, **kwargs)

    # A class method can be hooked only in the class that defines it.
    method = "get_attn_backend_cls_str"
    owner = next(cls for cls in type(current_platform).__mro__ if method in vars(cls))
    plugins.HookRegistry.register(f"{owner.__module__}.{owner.__name__}.{method}", choose, plugins.HookType.AROUND)

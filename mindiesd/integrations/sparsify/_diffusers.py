"""diffusers' attention back ends and context parallelism. All of this is idle until the user has imported diffusers."""

import sys
from typing import Any

from torch import Tensor
from torch.nn import Module

from ...utils import ModelExecError, ParametersInvalid

NATIVE = "native"  # the only back end that is sure to call SDPA


def _dispatch() -> Any:
    return sys.modules.get("diffusers.models.attention_dispatch")


def backend_table() -> dict[Any, Any]:
    return _dispatch()._AttentionBackendRegistry._backends


def chosen_backend(module: Module) -> str:
    processor = getattr(module, "processor", None)
    if not hasattr(processor, "_attention_backend") or _dispatch() is None:
        return NATIVE
    backend = processor._attention_backend or _dispatch()._AttentionBackendRegistry._active_backend  # type: ignore[union-attr]
    return getattr(backend, "value", backend)


def call_backend(name: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """Takes SDPA's arguments."""
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    tokens_first = (x.transpose(1, 2) for x in (q, k, v))
    return dispatch_attention_fn(*tokens_first, *rest, backend=name).transpose(1, 2)


def ulysses_ranks(module: Module) -> int:
    """How many processes share this attention module's sequence."""
    parallel = getattr(getattr(module, "processor", None), "_parallel_config", None)
    context = getattr(parallel, "context_parallel_config", None)
    if context is None:
        return 1
    if context.ring_degree > 1:
        raise ParametersInvalid(
            "sparse attention does not work with ring attention, whose ranks see only a part of the keys: "
            "use ulysses_degree alone"
        )
    return context.ulysses_degree


def refuse_backward(*_: Any) -> None:
    raise ModelExecError(
        "sparse attention has no backward pass through diffusers' Ulysses, which would give dense attention's gradient"
    )


def whole_image_ids(model: Module, ids: Tensor) -> Tensor:
    """Context parallelism hands FLUX only this rank's part of them."""
    hook = getattr(vars(model).get("_diffusers_hook"), "hooks", {}).get("cp_input---")
    if hook is None or "img_ids" not in hook.metadata:
        return ids
    from diffusers.hooks.context_parallel import PartitionAnythingSharder

    return PartitionAnythingSharder.unshard_anything(ids, 0, hook.parallel_config._flattened_mesh)

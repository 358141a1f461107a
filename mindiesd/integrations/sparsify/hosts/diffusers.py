"""diffusers' attention back ends and context parallelism. All of this is idle until the user has imported diffusers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ...._torch import has_forward_hooks, sdpa
from ....utils import ModelExecError, ParametersInvalid
from .host import Arguments, Host, Reading, tokens_first_like
from .sdpa import PARAMETERS
from .sdpa import read as read_sdpa

_DISPATCH = "diffusers.models.attention_dispatch"
_NATIVE = "native"  # the only back end that is sure to call SDPA


def _read(arguments: Arguments) -> Reading:
    given = {name: x for name, x in arguments.items() if name not in ("backend", "attention_kwargs", "parallel_config")}
    given |= {name: arguments[name].transpose(1, 2) for name in PARAMETERS[:3]}
    given |= arguments.get("attention_kwargs") or {}
    mask, keys = given.get("attn_mask"), arguments["key"]
    if isinstance(mask, Tensor) and mask.shape == keys.shape[:2]:
        given["attn_mask"] = mask[:, None, None]
    return Reading(read_sdpa(given).call, tokens_first_like(keys))


class _BackToBackend(TorchFunctionMode):
    """Only the native back end shows a rank's whole sequences. From there, dense calls go to the chosen one."""

    def __init__(self, backend: Any, mask: Tensor | None) -> None:
        super().__init__()
        self.backend, self.has_flat_mask = backend, mask is not None and mask.dim() == 2

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not sdpa:
            return func(*args, **(kwargs or {}))
        given = dict(zip(PARAMETERS, args, strict=False)) | (kwargs or {})
        given |= {name: given[name].transpose(1, 2) for name in PARAMETERS[:3]}
        given |= {"attn_mask": given["attn_mask"].flatten(1)} if self.has_flat_mask else {}
        return sys.modules[_DISPATCH].dispatch_attention_fn(**given, backend=self.backend).transpose(1, 2)


def _detour(dispatch: Callable[..., Any], arguments: Arguments) -> Callable[[], Any] | None:
    backend = arguments.get("backend") or sys.modules[_DISPATCH]._AttentionBackendRegistry._active_backend
    if getattr(backend, "value", backend) == _NATIVE:  # other function modes then see SDPA, as they expect
        return functools.partial(dispatch, **arguments)
    if arguments.get("parallel_config") is None:
        return None

    def through_native() -> Any:
        with _BackToBackend(backend, arguments.get("attn_mask")):
            return dispatch(**arguments | {"backend": _NATIVE})

    return through_native


HOSTS = [Host(f"{_DISPATCH}:dispatch_attention_fn", _read, detour=_detour)]


def context_parallelism(module: Module) -> Any:
    """Returns the configuration under which processes share this attention module's sequence, if they do."""
    parallel = getattr(getattr(module, "processor", None), "_parallel_config", None)
    context = getattr(parallel, "context_parallel_config", None)
    if context is not None and context.ring_degree > 1:
        raise ParametersInvalid(
            "sparse attention does not work with ring attention, whose ranks see only a part of the keys: "
            "use ulysses_degree alone"
        )
    return context


def ulysses_group(module: Module) -> Any:
    return (context := context_parallelism(module)) and context._ulysses_mesh.get_group()


def refuse_backward(*_: Any) -> None:
    raise ModelExecError(
        "sparse attention has no backward pass through diffusers' Ulysses, which would give dense attention's gradient"
    )


def whole_sequence(model: Module, name: str, part: Tensor, axis: int) -> Tensor:
    """Context parallelism hands some models only this rank's part of an argument."""
    hook = getattr(vars(model).get("_diffusers_hook"), "hooks", {}).get("cp_input---")
    if hook is None or name not in hook.metadata:
        return part
    from diffusers.hooks.context_parallel import PartitionAnythingSharder

    return PartitionAnythingSharder.unshard_anything(part, axis, hook.parallel_config._flattened_mesh)


def is_unmodified(model: Module) -> bool:
    """Whether only diffusers' own code lies between the model's arguments and its attention."""
    inner = [x for x in model.modules() if x is not model and next(x.children(), None) is not None]
    kinds = {type(x) for module in (model, *inner) for x in (module, getattr(module, "processor", module))}
    is_known = all(kind.__module__.startswith(("diffusers.", "torch.", "peft.")) for kind in kinds)
    return is_known and not any(map(has_forward_hooks, inner))

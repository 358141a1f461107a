"""What a host is: a way into attention, and how to read its calls."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor

from ..call import AttentionCall

Arguments = dict[str, Any]  # by name, and only those that were given


class Reading(NamedTuple):
    call: AttentionCall
    restore: Callable[[Tensor], Tensor] = lambda out: out  # from BNSD to the kernel's layout
    others: int = 0  # further results, such as statistics for the kernel's own backward pass, which become None


class Host(NamedTuple):
    """`read` may be traced by torch.compile, so it reads no tensor's values."""

    path: str  # "module:attribute", of a Python function or an operator
    read: Callable[[Arguments], Reading]
    parameters: tuple[str, ...] = ()  # where no signature tells them
    # Returns another function to call, in which the attention will be seen at a lower level.
    detour: Callable[[Callable[..., Any], Arguments], Callable[[], Any] | None] | None = None


def _is_off(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(x is None or x == -1 for x in value)
    return not isinstance(value, Tensor) and not value


def unsupported_option(arguments: Arguments, understood: Collection[str]) -> str | None:
    """Any other option that is turned on keeps the call dense, so one that a later release adds is never ignored."""
    for name, value in arguments.items():
        if name not in understood and not _is_off(value):
            is_causal, is_dropout = name in ("causal", "is_causal"), name == "dropout_p"
            return "causal attention" if is_causal else "dropout" if is_dropout else f"the option {name}"
    return None


def heads_first(x: Tensor) -> Tensor:
    """Takes BSND, or packed tokens as TND."""
    return (x[None] if x.dim() == 3 else x).transpose(1, 2)


def tokens_first_like(query: Tensor) -> Callable[[Tensor], Tensor]:
    """Undoes `heads_first`. Kernels that take tokens first return contiguous results, which callers view."""
    return lambda out: (out.transpose(1, 2)[0] if query.dim() == 3 else out.transpose(1, 2)).contiguous()

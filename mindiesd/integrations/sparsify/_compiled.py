"""The operators that stand for a layer in a compiled or exported graph.

Steps, padding, sparsities and counts are all settled when the operator runs, so none of them compiles anything again.
A compiled graph finds its layer by a ticket. An exported one must stand alone, and carries the settings as text.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch import DispatchKey, setting_key_excluded
from ._attention import Attention
from ._families import read_layout
from ._layer import Call, Ticketed, plain_result
from ._layout import Layout
from ._pieces import attend_in_pieces, cut
from ._settings import Settings
from ._steps import Step

_MOST_GRIDS = 32  # any further images stay exact
_NOTE_SIZE = 6 + 3 * _MOST_GRIDS


def write_note(call: Call) -> Tensor:
    """A call as a tensor on the host."""
    *place, grids = call.layout or Layout(0, -1, 0)
    numbers = [*call.step, *place, len(grids[:_MOST_GRIDS]), *(size for grid in grids[:_MOST_GRIDS] for size in grid)]
    return torch.tensor(numbers + [0] * (_NOTE_SIZE - len(numbers)), device="cpu")


def _read_note(note: Tensor | None) -> Call:
    if note is None:
        return Call()
    number, total, before, tokens, after, count, *sizes = note.tolist()
    grids = tuple(zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True))[:count]
    return Call(Step(number, total), None if tokens < 0 else Layout(before, tokens, after, grids))


def freeze(settings: Settings, sparsity: float) -> str:
    return json.dumps({"sparsity": sparsity, **settings._asdict()})


def _operator(name: str) -> Any:
    # A CUDA graph would replay the first call's decisions.
    return torch.library.custom_op(f"mindiesd_models::{name}", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


def _begin_call(
    ticket: Tensor, sizes: list[int], tensors: list[Tensor], timestep: Tensor | None, request: list[int], trains: bool
) -> Tensor:
    return write_note(Ticketed.holder_of(ticket).begin((sizes, tensors), timestep, request, trains))


def _enter_directly(ticket: Tensor, trains: bool) -> Tensor:
    return write_note(Call(Ticketed.holder_of(ticket).read_step(None, [], trains)))


def _describe_call(family: str, sizes: list[int], tensors: list[Tensor], needs_grid: bool) -> Tensor:
    return write_note(Call(layout=read_layout(family, (sizes, tensors), needs_grid)))


def _count_dense(ticket: Tensor, query_shape: list[int], keys: int, reason: str) -> Tensor:
    """Returns 1. The graph multiplies by it, or the compiler would drop the call."""
    Ticketed.holder_of(ticket).count_dense(query_shape, keys, reason)
    return torch.ones((), device="cpu")


def _run(operands: tuple[Tensor, Tensor, Tensor], rest: tuple[Any, ...], counts: bool) -> Tensor:
    mask, note, ticket, frozen, scale, route, ranks = rest
    q, k, _ = operands
    attention, call = Attention(*operands, mask, scale=scale, enable_gqa=q.shape != k.shape), _read_note(note)
    if ticket is not None:
        return Ticketed.holder_of(ticket).attend(attention, route, call, ranks, counts)
    fields, with_heads = json.loads(frozen), attention.with_heads()
    sparsity, settings = fields.pop("sparsity"), Settings(**fields)
    if q.shape[-2] < settings.min_tokens or isinstance(pieces := cut(with_heads, call.layout, ranks, settings), str):
        return attention.densely(route)
    return attend_in_pieces(with_heads, pieces, settings, sparsity, plain_result).reshape(q.shape)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    axis: int,
    mask: Tensor | None,
    note: Tensor | None,
    ticket: Tensor | None,
    frozen: str,
    scale: float | None,
    route: str,
    ranks: int,
) -> Tensor:
    """The result is contiguous, and has the tokens on `axis`."""
    out = _run((query, key, value), (mask, note, ticket, frozen, scale, route, ranks), counts=True)
    return out.transpose(axis, -2).contiguous()


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """An operator's body runs beneath it."""
    with contextlib.ExitStack() as stack:
        for key in (DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.ADInplaceOrView):
            stack.enter_context(setting_key_excluded(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def _attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    axis: int,
    mask: Tensor | None,
    note: Tensor | None,
    ticket: Tensor | None,
    frozen: str,
    scale: float | None,
    route: str,
    ranks: int,
) -> list[Tensor]:
    """Runs the forward pass again, because what it would have to save has no shape that the compiler could know."""
    with _with_autograd():
        q, k, v = (x.detach().requires_grad_() for x in (query, key, value))
        out = _run((q, k, v), (mask, note, ticket, frozen, scale, route, ranks), counts=False)
        found = torch.autograd.grad(out, (q, k, v), grad.transpose(axis, -2))
    return [x.clone(memory_format=torch.contiguous_format) for x in found]


begin_call, describe_call = _operator("begin_call")(_begin_call), _operator("describe_call")(_describe_call)
count_dense, attend = _operator("count_dense")(_count_dense), _operator("attend")(_attend)
attend_backward = _operator("attend_backward")(_attend_backward)
enter_directly = _operator("enter_directly")(_enter_directly)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, ctx.axis, mask, note, ticket, *ctx.rest = inputs
    ctx.save_for_backward(q, k, v, mask, note, ticket)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return (*attend_backward(grad, *saved[:3], ctx.axis, *saved[3:], *ctx.rest), *(None,) * 8)


for _writer in (begin_call, enter_directly, describe_call):
    _writer.register_fake(lambda *_: torch.empty(_NOTE_SIZE, dtype=torch.int64, device="cpu"))
count_dense.register_fake(lambda *_: torch.empty((), device="cpu"))
attend.register_fake(lambda q, k, v, axis, *_: q.new_empty(q.transpose(axis, -2).shape))
attend_backward.register_fake(lambda grad, *rest: [x.new_empty(x.shape) for x in rest[:3]])
attend.register_autograd(_backward, setup_context=_save)

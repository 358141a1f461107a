"""The operators that stand for a layer in a compiled or exported graph.

Steps, padding, sparsities and counts are all settled when the operator runs, so none of them compiles anything again.
A compiled graph finds its layer by a handle. An exported one must stand alone, and carries the settings as text.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...._torch import DispatchKey, current_autograd_node, runs_while_tracing, setting_key_excluded
from ..hosts.host import Reading
from ..hosts.intercept import HOSTS, KernelCall, kernel_of
from ..layer import Context, SparseLayer
from ..layout import Layout
from ..policy import UNKNOWN, Dense, Policy, Settings, Sizes, Step
from . import attending
from .denoiser import ForwardCall, Inputs, context_for
from .families import read_layout
from .handles import owner_of
from .thread import thread

_MOST_GRIDS = 32  # any further images stay exact
_ENCODED_SIZE = 9 + 3 * _MOST_GRIDS


def _encode(context: Context, denoiser: int = UNKNOWN, serial: int = UNKNOWN) -> Tensor:
    *place, grids = context.layout or Layout(0, UNKNOWN, 0)
    sizes = [size for grid in grids[:_MOST_GRIDS] for size in grid]
    numbers = [denoiser, serial, *context.step, *place, len(sizes) // 3, *sizes]
    return torch.tensor(numbers + [0] * (_ENCODED_SIZE - len(numbers)), device="cpu")


def encode(call: ForwardCall) -> Tensor:
    """Returns the call as a tensor on the host, which a graph can take and save for its backward pass."""
    return _encode(call.context, call.denoiser.number, call.serial)


def _decode(encoded: Tensor, counts: bool) -> tuple[int, Context]:
    denoiser, serial, number, total, before, tokens, after, most_text, count, *sizes = encoded.tolist()
    if denoiser != UNKNOWN and counts:
        for call in (thread.call, owner_of(denoiser).requests.current().call):
            if call is not None and call.serial == serial:
                return denoiser, call.context
    grids = tuple(zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True))[:count]
    layout = None if tokens == UNKNOWN else Layout(before, tokens, after, most_text, grids)
    return denoiser, Context(Step(number, total), layout, counts=counts)


def _layer_of(handle: Tensor, denoiser: int) -> SparseLayer:
    watcher = owner_of(handle)
    return owner_of(denoiser).layers.get(watcher.module) or watcher.denoiser.layers[watcher.module]


def _begin_call(
    handle: Tensor,
    sizes: list[int],
    tensors: list[Tensor],
    timestep: Tensor | None,
    shape: list[int],
    continued: list[Tensor],
    trains: bool,
) -> Tensor:
    watcher, inputs = owner_of(handle), Inputs(sizes, tensors, timestep, shape, continued, trains)
    return encode(watcher.denoiser.begin(inputs, None if watcher.is_root else watcher.module))


def _describe_call(reader: str, text: str, sizes: list[int], tensors: list[Tensor], needs_grid: bool) -> Tensor:
    return _encode(Context(layout=read_layout(reader, text, (sizes, tensors), needs_grid)))


def _count_dense(handle: Tensor, encoded: Tensor, query_shape: list[int], keys: int, reason: str) -> Tensor:
    """Returns 1. The graph multiplies by it, or the compiler would drop the call."""
    if current_autograd_node() is None:
        _layer_of(handle, int(encoded[0])).tally.count_dense(query_shape, keys, reason)
    return torch.ones((), device="cpu")


def _run(tensors: list[Tensor], rest: tuple[Any, ...], counts: bool) -> Tensor:
    ints, floats, description, encoded, handle, frozen, joined_text = rest
    path, names, constants = json.loads(description)
    arguments, host = dict(constants) | dict(zip(names, [*tensors, *ints, *floats], strict=True)), HOSTS[path]
    denoiser, context = _decode(encoded, counts)
    if handle is None:
        fields, sparsity, sizes = json.loads(frozen)
        layer = SparseLayer("", Policy(Settings(**fields), (sparsity,), sizes=sizes and Sizes(*sizes)))
    else:
        layer, context = _layer_of(handle, denoiser), context_for(owner_of(handle).module, context)
    kernel, reading = KernelCall(host, arguments, lambda: kernel_of(host)(**arguments)), host.read(arguments)
    result = attending.attend(layer, kernel, reading, context, joined_text)
    return result[0] if reading.others else result


def _attend(
    tensors: list[Tensor],
    shape: list[int],
    swaps_axes: bool,
    ints: list[int],
    floats: list[float],
    description: str,
    encoded: Tensor,
    handle: Tensor | None,
    frozen: str,
    joined_text: int,
) -> Tensor:
    """The result is contiguous, with axes 1 and 2 exchanged if `swaps_axes`, and then has `shape`."""
    rest = (ints, floats, description, encoded, handle, frozen, joined_text)
    out = _run(tensors, rest, counts=current_autograd_node() is None)
    return (out.transpose(1, 2) if swaps_axes else out).contiguous()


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
    tensors: list[Tensor],
    wanted: list[int],
    ints: list[int],
    floats: list[float],
    description: str,
    encoded: Tensor,
    handle: Tensor | None,
    frozen: str,
    joined_text: int,
) -> list[Tensor]:
    """Runs the forward pass again, because what it would have to save has no shape that the compiler could know."""
    with _with_autograd():
        leaves = [x.detach().requires_grad_(index in wanted) for index, x in enumerate(tensors)]
        out = _run(leaves, (ints, floats, description, encoded, handle, frozen, joined_text), counts=False)
        found = torch.autograd.grad(out, [leaves[index] for index in wanted], grad)
    return [x.clone(memory_format=torch.contiguous_format) for x in found]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, _, ctx.swaps_axes, *ctx.numbers, encoded, handle, ctx.frozen, ctx.joined_text = inputs
    ctx.wanted = [index for index, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(encoded, handle, *tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    encoded, handle, *tensors = ctx.saved_tensors
    rest = (*ctx.numbers, encoded, handle, ctx.frozen, ctx.joined_text)
    found = iter(_backward_operator(grad.transpose(1, 2) if ctx.swaps_axes else grad, tensors, ctx.wanted, *rest))
    grads = [next(found) if index in ctx.wanted else None for index in range(len(tensors))]
    # An empty list counts as one of tensors.
    return grads, None, None, *(None if numbers else [] for numbers in ctx.numbers[:2]), *[None] * 5


def _operator(function: Any, fake: Any) -> Any:
    # A CUDA graph would replay the first call's decisions. Torch 2.7 has no way to say so.
    options: Any = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
    name = f"mindiesd_models::{function.__name__[1:]}"
    operator = torch.library.custom_op(name, function, mutates_args=(), **options)
    operator.register_fake(fake)
    return operator


def _fake_encoded(*_: Any) -> Tensor:
    return torch.empty(_ENCODED_SIZE, dtype=torch.int64, device="cpu")


begin_call, describe_call = _operator(_begin_call, _fake_encoded), _operator(_describe_call, _fake_encoded)
count_dense = _operator(_count_dense, lambda *_: torch.empty((), device="cpu"))
_attend_operator = _operator(_attend, lambda tensors, shape, *_: tensors[0].new_empty(shape))
_backward_operator = _operator(
    _attend_backward, lambda _, xs, wanted, *rest: [xs[i].new_empty(xs[i].shape) for i in wanted]
)
_attend_operator.register_autograd(_backward, setup_context=_save)


@runs_while_tracing
def freeze(denoiser: int, watcher: int) -> str:
    """Returns the settings that an exported layer keeps, or nothing if it is dense."""
    layer = owner_of(denoiser).layers[owner_of(watcher).module]  # torch 2.11 passes only constants to such a function
    decision = layer.decide(max(layer.policy.settings.min_tokens, 1), thread.stated or Step())
    settings = layer.policy.settings._replace(dense_layers=(), dense_steps=(0, 0))
    return (
        "" if isinstance(decision, Dense) else json.dumps([settings._asdict(), decision.sparsity, layer.policy.sizes])
    )


@runs_while_tracing
def _as_text(*constants: Any) -> str:
    return json.dumps(constants)


def attend(kernel: KernelCall, reading: Reading, encoded: Tensor, handle: Tensor | None, frozen: str, text: int) -> Any:
    """Puts the whole call into the graph, so that the operator can make it as it was when it must stay dense."""
    tensors, ints, floats, constants = {}, {}, {}, []
    for name, x in sorted(kernel.arguments.items(), key=lambda item: not item[0].startswith("q")):  # the query first
        if isinstance(x, Tensor):
            tensors[name] = x.to(reading.call.query.dtype) if name in ("query", "key", "value") else x  # autocast
        elif isinstance(x, (int, torch.SymInt)) and not isinstance(x, bool):
            ints[name] = x
        elif isinstance(x, (float, torch.SymFloat)):
            floats[name] = x
        else:
            constants.append((name, x))
    like = reading.restore(reading.call.query)  # only its shape and strides are used
    swaps_axes = like.dim() == 4 and like.stride(1) < like.stride(2)
    shape = list((like.transpose(1, 2) if swaps_axes else like).shape)
    description = _as_text(kernel.host.path, (*tensors, *ints, *floats), tuple(constants))
    numbers = [*ints.values()], [*floats.values()], description
    out = _attend_operator([*tensors.values()], shape, swaps_axes, *numbers, encoded, handle, frozen, text)
    return attending.with_others(out.transpose(1, 2) if swaps_axes else out, reading)

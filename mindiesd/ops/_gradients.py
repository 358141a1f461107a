"""The Python side of csrc/autograd.cpp, which sends the calls that need gradients to `mindiesd_autograd`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import schema_of, without_autocast

# (all arguments by name, the outputs' gradients) -> gradients by argument name. Saved outputs come as "outputs".
Backward = Callable[[dict[str, Any], Sequence[Tensor]], dict[str, Tensor | None]]

_library = torch.library.Library("mindiesd_autograd", "DEF")


def register_backward(op: Any, backward: Backward, saves_outputs: bool = False) -> None:
    schema = schema_of(op)
    names = [argument.name for argument in schema.arguments]

    def forward(ctx: Any, *args: Any) -> Any:
        result = op(*args)
        # Copies, so that callers may change the results in place.
        outputs = [output.clone() for output in result] if saves_outputs else []
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in args), *outputs)
        ctx.settings = [None if isinstance(value, Tensor) else value for value in args]
        return result

    def gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        values = [setting if tensor is None else tensor for tensor, setting in zip(saved, ctx.settings, strict=False)]
        arguments = dict(zip(names, values, strict=True))
        if saves_outputs:
            arguments["outputs"] = saved[len(names) :]
        # backward() may be called inside an autocast region, and the formulas rely on float32.
        with without_autocast():
            found = backward(arguments, grads)
        return tuple(found.get(name) for name in names)

    twin = schema.name.replace("::", "_")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(twin, (torch.autograd.Function,), methods)
    # Without defaults, so that the dispatcher passes every argument.
    _library.define(twin + re.sub(r"=(\[.*?\]|[^,)]*)", "", str(schema).removeprefix(schema.name)))
    _library.impl(twin, function.apply, "CompositeImplicitAutograd")


def by_recomputation(formula: Callable[..., Any]) -> Backward:
    """Differentiates `formula`, the operator in plain PyTorch, so that the forward pass saves only its inputs.

    The formula gets its tensors in float32, and gives None for outputs that depend on nothing.
    """

    def backward(arguments: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
        second_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that a tensor passed twice gets a gradient for each use.
            inputs = {n: v.view_as(v) for n, v in arguments.items() if isinstance(v, Tensor) and v.requires_grad}
            results = formula(*(v.float() if isinstance(v, Tensor) else v for v in (arguments | inputs).values()))
            results = (results,) if isinstance(results, Tensor) else results
            pairs = [(y, g.float()) for y, g in zip(results, grads, strict=False) if y is not None and y.requires_grad]
        if not pairs:
            return {}
        outputs, cotangents = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, list(inputs.values()), cotangents, create_graph=second_order, allow_unused=True
        )
        return dict(zip(inputs, found, strict=True))

    return backward

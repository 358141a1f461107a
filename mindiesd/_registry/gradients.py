"""The Python side of csrc/autograd.cpp, which sends the calls that need derivatives to `mindiesd_autograd`.

Under torch.func such a call arrives once for each transform that needs it, innermost first.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._torch import (
    SingleLevelFunction,
    allowing_single_level_functions,
    below_autograd,
    forward_grad_enabled,
    schema_of,
    setting_forward_grad,
    transforms_are_active,
    without_autocast,
)

# (all arguments by name, the outputs' gradients) -> gradients by argument name. Saved outputs come as "outputs".
Backward = Callable[[dict[str, Any], Sequence[Tensor]], dict[str, Tensor | None]]

_library = torch.library.Library("mindiesd_autograd", "DEF")


def register_backward(op: Any, backward: Backward, saves_outputs: bool = False) -> None:
    """Saved outputs are constants, so an operator that saves them has no second derivative."""
    schema = schema_of(op)
    twin = schema.name.replace("::", "_")
    function = _function(twin, op, backward, saves_outputs)

    def differentiate(*args: Any) -> Any:
        if isinstance(backward, _Recomputation) and transforms_are_active():
            return backward.in_place_of(op, args)
        with allowing_single_level_functions():
            return function.apply((torch.is_grad_enabled(), forward_grad_enabled()), *args)

    # Without defaults, so that the dispatcher passes every argument.
    _library.define(twin + re.sub(r"=(\[.*?\]|[^,)]*)", "", str(schema).removeprefix(schema.name)))
    _library.impl(twin, differentiate, "CompositeImplicitAutograd")


def _function(name: str, op: Any, backward: Backward, saves_outputs: bool) -> Any:
    """A node for one level of autograd. An ordinary Function would try to handle the outer transforms too."""
    names = [argument.name for argument in schema_of(op).arguments]

    def forward(ctx: Any, modes: tuple[bool, bool], *args: Any) -> Any:
        # torch has turned both modes off, and the outer transforms need them as the caller had them.
        with torch.set_grad_enabled(modes[0]), setting_forward_grad(modes[1]), below_autograd():
            result = op(*args)
        # Copies, so that callers may change the results in place.
        outputs = [output.clone() for output in _as_sequence(result)] if saves_outputs else []
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in args), *outputs)
        ctx.settings = [None if isinstance(value, Tensor) else value for value in args]
        ctx.is_transformed = transforms_are_active()
        # Zeros for an unused output would carry its NaNs into the gradients.
        ctx.set_materialize_grads(not isinstance(backward, _Recomputation))
        return tuple(result) if isinstance(result, list) else result

    def gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        values = [setting if tensor is None else tensor for tensor, setting in zip(saved, ctx.settings, strict=False)]
        arguments = dict(zip(names, values, strict=True))
        # backward() may be called inside an autocast region, and the formulas rely on float32.
        with without_autocast():
            if saves_outputs:
                found = _first_order(backward, arguments | {"outputs": saved[len(names) :]}, grads, ctx.is_transformed)
            else:
                found = backward(arguments, grads)
        return None, *(found.get(name) for name in names)

    def refuse_tangents(ctx: Any, *tangents: Tensor) -> NoReturn:
        if isinstance(backward, _Recomputation):
            raise NotImplementedError(f"{op.name()} has forward-mode derivatives only through torch.func.jvp")
        raise NotImplementedError("this attention has no forward-mode derivative (jvp); use grad or vjp")

    methods: dict[str, Any] = {"forward": forward, "backward": gradients, "jvp": refuse_tangents}
    return type(name, (SingleLevelFunction,), {key: staticmethod(method) for key, method in methods.items()})


def _first_order(
    backward: Backward, arguments: dict[str, Any], grads: Sequence[Tensor], is_transformed: bool
) -> dict[str, Tensor | None]:
    # torch.func asks for a graph of every gradient, so there the refusal must wait until that graph is used.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_transformed):
        found = {name: grad for name, grad in backward(arguments, grads).items() if grad is not None}
    if not (torch.is_grad_enabled() or transforms_are_active() or any(map(_has_tangent, grads))):
        return dict(found)
    sources = [value for value in (*arguments.values(), *grads) if isinstance(value, Tensor)]
    return dict(zip(found, _LastDerivative.apply(len(found), *found.values(), *sources), strict=True))


def _has_tangent(x: Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


class _LastDerivative(torch.autograd.Function):
    """Passes its first `count` tensors on, as functions of the others that must not be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError("block-sparse attention has no second derivative")

    jvp = backward


def by_recomputation(formula: Callable[..., Any]) -> Backward:
    """Differentiates `formula`, the operator in plain PyTorch, so that the forward pass saves only its inputs.

    The formula gets its floating-point tensors in float32, and gives None for outputs that depend on nothing.
    """
    return _Recomputation(formula)


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _as_sequence(results: Any) -> Sequence[Any]:
    return (results,) if isinstance(results, Tensor) else results


@dataclass(frozen=True)
class _Recomputation:
    formula: Callable[..., Any]

    def _evaluate(self, arguments: Sequence[Any]) -> Sequence[Tensor | None]:
        return _as_sequence(self.formula(*(v.float() if _is_real(v) else v for v in arguments)))

    def __call__(self, arguments: dict[str, Any], grads: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
        second_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that a tensor passed twice gets a gradient for each use.
            inputs = {n: v.view_as(v) for n, v in arguments.items() if isinstance(v, Tensor) and v.requires_grad}
            pairs = [
                (y, grad.float())
                for y, grad in zip(self._evaluate(list((arguments | inputs).values())), grads, strict=False)
                if y is not None and grad is not None and y.requires_grad
            ]
        if not pairs:
            return {}
        outputs, cotangents = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, list(inputs.values()), cotangents, create_graph=second_order, allow_unused=True
        )
        return dict(zip(inputs, found, strict=True))

    def in_place_of(self, op: Any, arguments: Sequence[Any]) -> Any:
        """Every transform sees through the formula. The operator still checks the call, and gives the dtypes."""
        constants = op(*(v.detach() if isinstance(v, Tensor) else v for v in arguments))
        with without_autocast():
            results = [
                constant if y is None else y.to(constant.dtype).contiguous()
                for constant, y in zip(_as_sequence(constants), self._evaluate(arguments), strict=False)
            ]
        return results[0] if isinstance(constants, Tensor) else tuple(results)

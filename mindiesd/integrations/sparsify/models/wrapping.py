"""Puts a function around a module's `forward`, and takes it off again.

Offloading and diffusers' caches wrap `forward` too. They change its arguments, and on leaving they put back the
function that they found. So ours goes beneath them, where it sees what the module sees and outlasts them.
"""

import functools
import types
from typing import Any, ClassVar

import torch
from torch.nn import Module

_ATTRIBUTE = "_mindiesd_wrapping"


def _places(module: Module) -> list[tuple[Any, str]]:
    """Lists where PyTorch, accelerate and diffusers keep a `forward`."""
    links = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    places = [(module, "forward"), *((link, name) for link in links for name in ("forward", "original_forward"))]
    return [*places, (module, "_old_forward")] if "_old_forward" in vars(module) else places


def _is_plain(forward: Any, module: Module) -> bool:
    return getattr(forward, "__self__", None) is module and forward.__func__ is type(module).forward


def wrapping_of(module: Module) -> Any:
    return getattr(module, _ATTRIBUTE, None)


@functools.cache
def _copy_for(around: Any, kind: Any) -> Any:
    """The copy has the class's signature, and code of its own because torch.compile limits recompilations by code."""
    copy = types.FunctionType(around.__code__.replace(co_name=f"{kind.__name__}_forward"), around.__globals__)
    functools.update_wrapper(copy, kind.forward, assigned=("__doc__",), updated=())
    copy.__name__ = "forward"  # by which pickle finds a method
    return copy


def _blank(cls: Any, kind: type) -> Any:
    blank = cls.__new__(cls)
    blank.kind = kind
    return blank


class Wrapping:
    """A subclass's method `around` takes the place of `forward`, and goes on through `call`.

    It has to be a bound method: torch.compile would tell any other kind of callable apart for each layer.
    """

    around: ClassVar[Any]
    kind: Any  # the module's class

    def __init__(self, module: Module) -> None:
        places = [place for place in _places(module) if _is_plain(getattr(*place), module)]
        self.module, self.kind, self.plain = module, type(module), type(module).forward
        self.foreign = None if places else module.forward
        for owner, name in places or [(module, "forward")]:
            setattr(owner, name, self.forward)
        vars(module)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self), self.kind), vars(self)  # `forward` is asked for before the state is back

    @property
    def forward(self) -> Any:
        return types.MethodType(_copy_for(type(self).around, self.kind), self)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.foreign is not None:
            return self.foreign(*args, **kwargs)
        # Caches such as TeaCache replace the class's method. torch.compile cannot look it up on every class.
        if not torch.compiler.is_dynamo_compiling():
            self.plain = type(self.module).forward
        return self.plain(self.module, *args, **kwargs)

    def remove(self) -> None:
        """A wrapper of some other kind may have taken hold of ours since, and will go on calling it."""
        module = self.module
        for owner, name in _places(module):
            if getattr(getattr(owner, name), "__self__", None) is self:
                setattr(owner, name, self.foreign or types.MethodType(type(module).forward, module))
        if _is_plain(vars(module).get("forward"), module):
            del module.forward
        vars(module).pop(_ATTRIBUTE, None)

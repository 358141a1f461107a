"""A compiled graph refers to a Python object by a tensor, so that one graph serves all of a model's layers."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from ....utils import ModelExecError

_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class HasHandle:
    def __init__(self) -> None:
        number = self.number = next(_numbers)
        with torch.inference_mode(False):  # a backward pass may save it
            _owners[number], self.handle = self, torch.tensor([number], device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        HasHandle.__init__(self)


def owner_of(handle: Tensor | int) -> Any:
    if (owner := _owners.get(int(handle))) is None:
        raise ModelExecError("this compiled graph has outlived its sparse model: call remove() after backward()")
    return owner

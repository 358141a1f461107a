"""Works out which step and block a call belongs to."""

from typing import Any

from torch.nn import Module

from .._torch import tree_leaves

Form = list[tuple[Any, ...]]


def form_of(arguments: Any) -> Form:
    """The shape, dtype and device of each tensor or array."""
    return [(tuple(x.shape), x.dtype, getattr(x, "device", None)) for x in tree_leaves(arguments) if is_array(x)]


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _module_of(function: Any) -> int | None:
    owner = getattr(function, "__self__", function)
    return id(owner) if isinstance(owner, Module) else None


class _Count:
    def __init__(self, block: int = 0) -> None:
        self.step, self.block = 0, block
        self.forms: dict[int, Form] = {}  # of each block's arguments

    def expects(self, form: Form) -> bool:
        return self.forms.setdefault(self.block, form) == form


class Position:
    """Counts calls. A block whose arguments change their form starts a new run.

    Some pipelines change the form for a few steps of one run, by switching guidance on and off. So the count that was
    left keeps going, and is taken up again if its form returns before its last step.
    """

    def __init__(self, blocks: int, steps: int) -> None:
        self._blocks, self._steps = blocks, steps
        self._modules: dict[int, int | None] = {}  # of each block, over all runs
        self.restart()

    def restart(self) -> None:
        self.count = _Count()
        self._left: _Count | None = None

    def note(self, function: Any) -> None:
        if self.count.block == 0 and _module_of(function) != self._modules.get(0):  # another expert, say
            self._modules.clear()
        self._modules[self.count.block] = _module_of(function)

    def is_first_block_again(self, function: Any) -> bool:
        """Whether the first block's module comes out of turn, as it does after a run that was left within a step."""
        module, block = _module_of(function), self.count.block
        if module is None or module != self._modules.get(0):
            return False
        if block in self._modules:
            return module != self._modules[block]
        one_pass = next((index for index, other in self._modules.items() if index and other == module), block)
        return bool(self._blocks % one_pass or block % one_pass)  # a step may be several passes

    def continues_with(self, form: Form) -> bool:
        """If not, it moves to the count that the call belongs to."""
        if self.count.expects(form):
            return True
        if self._left is not None and self._left.forms.get(self._left.block) == form:
            self.count, self._left = self._left, None
        else:
            # A new run begins with the first block, which this call cannot be if it has another number of tensors.
            is_first = len(form) == len(self.count.forms.get(0, form))
            self.count, self._left = _Count(0 if is_first else self.count.block), self._left or self.count
            self.count.expects(form)
        return False

    def advance(self) -> bool:
        """Returns whether the run has ended."""
        if self._left is not None and self._ends(self._left):
            self._left = None
        return self._ends(self.count)

    def _ends(self, count: _Count) -> bool:
        count.block += 1
        if count.block == self._blocks:
            count.step, count.block = count.step + 1, 0
        return count.step == self._steps

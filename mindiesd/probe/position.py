"""Where in the model, and in which step, the program is."""

import bisect
import contextlib
from collections import Counter
from collections.abc import Iterator

import torch

from .._torch import current_autograd_node, next_node_number, number_of, plain_name

Frame = tuple[str | None, int]  # a module's path, and how often this step had called it before
_OUTSIDE: Frame = (None, 0)


def in_backward() -> bool:
    return current_autograd_node() is not None


class Position:
    def __init__(self, model: torch.nn.Module) -> None:
        # Wrappers drop out, so that a compiled or checkpointed model has the paths of a plain one.
        self.paths = {
            id(module): plain_name(path)
            for path, module in model.named_modules()
            if all(plain_name(name) for name, _ in module.named_children())
        }
        self._model = model  # keeps those ids taken
        self.step = 0
        self._repeats: Counter[str] = Counter()
        self._stack = [_OUTSIDE]
        # Autograd numbers its nodes as it makes them, which tells the module that a backward operator belongs to.
        self._owners = [(0, _OUTSIDE)]

    @property
    def frame(self) -> Frame:
        if len(self._stack) > 1 or not in_backward():
            return self._stack[-1]
        node = number_of(current_autograd_node())
        return self._owners[bisect.bisect_right(self._owners, node, key=lambda owner: owner[0]) - 1][1]

    def _note_owner(self) -> None:
        if not in_backward():
            self._owners.append((next_node_number(), self._stack[-1]))

    @contextlib.contextmanager
    def inside(self, path: str) -> Iterator[None]:
        if path == "" and self._repeats[path] and len(self._stack) == 1 and not in_backward():
            self.step += 1
            self._repeats.clear()
        self._stack.append((path, self._repeats[path]))
        self._repeats[path] += 1
        self._note_owner()
        try:
            yield
        finally:
            self._stack.pop()
            self._note_owner()

"""What one thread is in the middle of."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...._arguments import as_int
from ..policy import UNKNOWN, Step


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stated: Step | None = None
        self.call: Any = None  # the ForwardCall that is running
        self.encoded: Tensor | None = None  # the same, for compiled blocks
        self.resumed: Any = None  # a weak reference to the call whose backward pass is running


thread = _Thread()


@contextlib.contextmanager
def step(index: int, total: int | None = None) -> Iterator[None]:
    """States that this thread's calls within the `with` block are step `index`, counted from 0, of `total`."""
    index = as_int(index, "index")
    outer, thread.stated = thread.stated, Step(index, UNKNOWN if total is None else as_int(total, "total", index + 1))
    try:
        yield
    finally:
        thread.stated = outer

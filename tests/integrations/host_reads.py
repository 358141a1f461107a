import contextlib
from unittest import mock

from torch import Tensor

NAMES = ("tolist", "item", "cpu", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__")


class HostReads(contextlib.ExitStack):
    """Counts the calls that would wait for an accelerator, and does so on any device."""

    count = 0

    def __enter__(self):
        for name in NAMES:
            self.enter_context(mock.patch.object(Tensor, name, self._counting(getattr(Tensor, name))))
        return self

    def _counting(self, method):
        def counted(*args, **kwargs):
            self.count += 1
            return method(*args, **kwargs)

        return counted

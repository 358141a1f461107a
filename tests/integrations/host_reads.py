from torch.overrides import TorchFunctionMode


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for an accelerator, and does so on any device."""

    NAMES = ("tolist", "item", "cpu", "numpy", "equal", "nonzero", "unique", "masked_select")
    CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__")
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", None) in self.NAMES + self.CONVERSIONS
        return func(*args, **(kwargs or {}))

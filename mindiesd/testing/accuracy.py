"""How a result is judged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .record import Arguments, Record, find_operator, to_device


class Accuracy(NamedTuple):
    """The largest errors against float64, as shares of the largest exact magnitude."""

    error: float
    plain_error: float  # of PyTorch in the same dtype
    allowed: float

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed < torch.inf

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.passes, self.error

    def check(self) -> None:
        if not self.passes:
            raise AssertionError(f"the error against float64 is {self.error:.3g}, and {self.allowed:.3g} is allowed")


def largest_error(result: Tensor, exact: Tensor) -> float:
    """Equal infinities count as no error, and a NaN as an infinite one."""
    result = result.cpu().double()
    errors = torch.where(result == exact, 0, (result - exact).abs()).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return errors.max().item() if errors.numel() else 0.0


def measure_accuracy(result: Tensor, exact: Tensor, plain: Tensor, precision: torch.dtype | None = None) -> Accuracy:
    """The error may be twice plain PyTorch's, plus a few roundings."""
    _expect("shape", list(exact.shape), list(result.shape))
    magnitude = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0.0
    precision = precision or result.dtype
    roundings = 8 if precision == torch.float32 else 1
    error, plain_error = largest_error(result, exact), largest_error(plain, exact)
    allowed = 2 * plain_error + roundings * torch.finfo(precision).eps * magnitude
    return Accuracy(*(number / (magnitude or 1) for number in (error, plain_error, allowed)))


def assert_accurate(result: Tensor, exact: Tensor, plain: Tensor, precision: torch.dtype | None = None) -> None:
    measure_accuracy(result, exact, plain, precision).check()


def _expect(what: str, wanted: object, found: object) -> None:
    if found != wanted:
        raise AssertionError(f"expected {what} {wanted}, got {found}")


def _on_host(tensor: Tensor) -> Tensor:
    return to_device({"": tensor.detach()}, "cpu")[""]


def judge(
    record: Record, arguments: Arguments, device: torch.device | str, call: Callable[..., Any] | None = None
) -> Accuracy:
    """Runs the record's operator, or `call`, on a copy of the CPU arguments, and returns its worst output's accuracy.

    Raises AssertionError for an output of the wrong form.
    """
    dtype = next(value.dtype for value in arguments.values() if isinstance(value, Tensor))
    given = to_device(arguments, device)
    results = (call or find_operator(record.operators[0]))(**given)
    results = (results,) if isinstance(results, Tensor) else tuple(results)
    exact, plain = (record.reference(arguments, precision) for precision in (torch.float64, dtype))
    _expect("output count", len(exact), len(results))
    found = []
    for index, result in enumerate(results):
        _expect("contiguity", True, result.is_contiguous())
        _expect("dtype", plain[index].dtype, result.dtype)
        _expect("device", torch.device(device).type, result.device.type)
        if result.device.type == "npu" and index in record.nan_on_npu:
            _expect("shape", exact[index].shape, result.shape)
            _expect(f"output {index} to be all NaN:", True, bool(result.cpu().isnan().all()))
        else:
            precision = dtype if record.rounds_as_input else None
            found.append(measure_accuracy(result, exact[index], plain[index], precision))
    for name, before in arguments.items():
        if isinstance(before, Tensor) and not torch.allclose(_on_host(given[name]), before, 0, 0, equal_nan=True):
            raise AssertionError(f"the operator changed its input {name}")
    return max(found, key=lambda accuracy: accuracy.severity)

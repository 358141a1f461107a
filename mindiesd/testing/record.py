"""What a record holds, and how a result is judged."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    """A valid call. `make(dtype)` returns seeded keyword arguments on the CPU."""

    name: str
    make: Callable[[torch.dtype], Arguments]
    runs_on_npu: bool = True


@dataclass(frozen=True)
class Invalid:
    """A call that must raise an error matching `message`: the record's first sample with `change` applied."""

    name: str
    change: Callable[[Arguments], Arguments]
    message: str


@dataclass(frozen=True)
class Record:
    name: str
    operators: tuple[str, ...]  # qualified names that share one implementation
    reference: Callable[[Arguments, torch.dtype], tuple[Tensor, ...]]  # plain PyTorch, computing in the given dtype
    samples: tuple[Sample, ...]
    invalid: tuple[Invalid, ...]
    wrapper: Callable[..., Any]
    summary: str
    npu: str  # what runs there
    nan_on_npu: tuple[int, ...] = ()  # outputs that CANN does not compute
    npu_takes_float32: bool = True
    rounds_as_input: bool = False  # a wider output has only the input's precision


def with_arguments(name: str, message: str, **changes: Any) -> Invalid:
    return Invalid(name, lambda arguments: arguments | changes, message)


def with_edit(name: str, message: str, edit: Callable[[Tensor], Tensor], *targets: str) -> Invalid:
    return Invalid(name, lambda arguments: arguments | {t: edit(arguments[t]) for t in targets}, message)


def sample(name: str, make: Callable[["Draw"], Arguments]) -> Sample:
    return Sample(name, lambda dtype: make(Draw(dtype)))


class Draw:
    """Seeded normal tensors, in the dtype under test unless another is asked for."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype or self.dtype)


def both_names(name: str) -> tuple[str, str]:
    return f"mindie::{name}_mindie_sd", f"mindiesd::{name}"


def find_operator(qualified_name: str) -> Any:
    namespace, name = qualified_name.split("::")
    return getattr(getattr(torch.ops, namespace), name).default


def to_device(arguments: Mapping[str, Any], device: torch.device | str) -> Arguments:
    """Moves the tensors with their strides and offsets, so that views stay views."""

    def move(tensor: Tensor) -> Tensor:
        storage = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
        return storage.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return {name: move(value) if isinstance(value, Tensor) else value for name, value in arguments.items()}


def largest_error(result: Tensor, exact: Tensor) -> float:
    """Equal infinities count as no error, and a NaN as an infinite one."""
    result = result.cpu().double()
    errors = torch.where(result == exact, 0, (result - exact).abs()).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return errors.max().item() if errors.numel() else 0.0


def assert_accurate(result: Tensor, exact: Tensor, plain: Tensor, precision: torch.dtype | None = None) -> None:
    """The error against float64 may be twice plain PyTorch's in the same dtype, plus a few roundings."""
    if result.shape != exact.shape:
        raise AssertionError(f"expected shape {list(exact.shape)}, got {list(result.shape)}")
    magnitude = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0.0
    precision = precision or result.dtype
    roundings = 8 if precision == torch.float32 else 1
    allowed = 2 * largest_error(plain, exact) + roundings * torch.finfo(precision).eps * magnitude
    error = largest_error(result, exact)
    if not error <= allowed < torch.inf:
        raise AssertionError(f"the error against float64 is {error:.3g}, and {allowed:.3g} is allowed")


def widened(
    formula: Callable[[Arguments], tuple[Tensor, ...]],
) -> Callable[[Arguments, torch.dtype], tuple[Tensor, ...]]:
    """A reference that computes in at least float32, and rounds once."""

    def reference(arguments: Arguments, dtype: torch.dtype) -> tuple[Tensor, ...]:
        wide = torch.promote_types(dtype, torch.float32)
        results = formula({name: v.to(wide) if isinstance(v, Tensor) else v for name, v in arguments.items()})
        return tuple(result.to(dtype) for result in results)

    return reference

"""What a record holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = dict[str, Any]
NPU_REFUSAL = r"invalid argument: .* on (the NPU|Ascend)"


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


class ModelSize(NamedTuple):
    tokens: int
    heads: int  # of 128 channels
    text_tokens: int

    @property
    def width(self) -> int:
        return self.heads * 128


@dataclass(frozen=True)
class Workload:
    """A call as models make it, for `mindiesd bench`."""

    make: Callable[["Draw", ModelSize], Arguments]
    plain: Callable[..., Any]  # as users would write it, from those arguments in order; None skips an output
    flops: Callable[[Arguments], float] | None = None  # None if memory is the limit


class Implementation(NamedTuple):
    cpu: str
    cuda: str
    gradient: str


ATTENTION_KERNELS = Implementation("SIMD, AMX", "Hopper, Triton", "SIMD, Triton")
ROW_KERNELS = Implementation("SIMD", "Triton", "recomputed")
COMPOSED = Implementation("ATen", "ATen", "autograd")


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
    implementation: Implementation  # what runs elsewhere
    workload: Workload | None  # None for block-sparse attention, whose peers need setting up
    nan_on_npu: tuple[int, ...] = ()  # outputs that CANN does not compute
    npu_takes_float32: bool = True
    rounds_as_input: bool = False  # a wider output has only the input's precision

    def is_refused(self, sample: Sample, dtype: torch.dtype, device_type: str) -> bool:
        """The call is past CANN's limits, and must raise an error that matches `NPU_REFUSAL`."""
        return device_type == "npu" and not (sample.runs_on_npu and (self.npu_takes_float32 or dtype != torch.float32))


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
    """Copies the tensors with their strides and offsets, so that views stay views."""

    def move(tensor: Tensor) -> Tensor:
        storage = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
        return storage.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return {name: move(value) if isinstance(value, Tensor) else value for name, value in arguments.items()}


def widened(
    formula: Callable[[Arguments], tuple[Tensor, ...]],
) -> Callable[[Arguments, torch.dtype], tuple[Tensor, ...]]:
    """A reference that computes in at least float32, and rounds once."""

    def reference(arguments: Arguments, dtype: torch.dtype) -> tuple[Tensor, ...]:
        wide = torch.promote_types(dtype, torch.float32)
        results = formula({name: v.to(wide) if isinstance(v, Tensor) else v for name, v in arguments.items()})
        return tuple(result.to(dtype) for result in results)

    return reference

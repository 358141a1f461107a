"""`record`, and what it writes for each call."""

import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import os
import re
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._arguments import as_flag
from .._torch import OpOverload, schema_of, was_compiled_in_place, wraps_a_compiled_module
from ..utils import ParametersInvalid, logger
from ..utils.log import current_rank
from .dump import Call, Summary, Writer
from .inplace import written_arguments
from .intercept import (
    OperatorInterceptor,
    has_own_dispatch,
    intercept_modules,
    intercept_waits,
    run_operator,
    unobserved,
)
from .memory import InFlight, Uninitialised, byte_range, has_memory
from .position import Position, in_backward
from .statistics import host_copy, measure

_BOOKKEEPING = re.compile(r"(prim|profiler)::|aten::detach")  # these come and go with the grad mode
_ALLOCATES = re.compile(r"aten::(_|new_)?empty")
_COPIES = re.compile(r"aten::(_to_copy|clone|_unsafe_view)$")
_IGNORES_VALUES = re.compile(r"aten::(new_|.*_like$)|.*(barrier_?|wait_tensor|_wrap_tensor_autograd)$")
_WRITES_SOME = re.compile(r"aten::_?(index|scatter|masked|put).*_$")
_SCRATCH = re.compile(r"(workspace|reserve|philox_seed|philox_offset|rng_state|unused)$")
_PLAIN = (bool, int, float, complex, str, type(None))
_one_at_a_time: dict[int, threading.Lock] = {}  # by process, so that a forked worker can make a dump of its own


def _tensors(value: Any, name: str = "", parents: tuple[int, ...] = ()) -> dict[str, Tensor]:
    """Every tensor in a nest of containers, named by the way to it."""
    items: Any
    if isinstance(value, Tensor):
        if not (has_own_dispatch(type(value)) and hasattr(value, "__tensor_flatten__")):
            return {name or "0": value}
        items = ((key, getattr(value, key)) for key in value.__tensor_flatten__()[0])
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value):
        items = ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    else:
        return {}
    found: dict[str, Tensor] = {}
    for key, item in items if id(value) not in parents else ():
        found |= _tensors(item, f"{name}.{key}" if name else str(key), (*parents, id(value)))
    return found


def _is_plain(value: Any) -> bool:
    return all(isinstance(item, _PLAIN) for item in (value if isinstance(value, list | tuple) else [value]))


@functools.cache
def _scratch_outputs(op: OpOverload, on_npu: bool) -> list[str]:
    """The results that a kernel leaves wholly or partly uncomputed."""
    name = schema_of(op).name
    if on_npu and op.namespace in ("mindie", "mindiesd"):
        from ..testing import RECORDS

        return [str(index) for each in RECORDS if name in each.operators for index in each.nan_on_npu]
    if name in ("aten::mkldnn_rnn_layer", "aten::_cudnn_rnn"):  # their schemas do not name the workspace
        return ["3"]
    return [str(index) for index, each in enumerate(schema_of(op).returns) if _SCRATCH.match(each.name)]


@dataclasses.dataclass
class _Draft:
    call: Call
    kept: dict[str, Tensor] = dataclasses.field(default_factory=dict)


class _Recorder:
    def __init__(
        self, position: Position, writer: Writer, operators: bool, saved: Sequence[str], steps: Container[int] | None
    ) -> None:
        self._position, self._writer = position, writer
        self._operators, self._saved, self._steps = operators, saved, steps
        self._uninitialised, self.in_flight = Uninitialised(), InFlight()
        self._indices = itertools.count()
        self._warn_once = functools.cache(logger.warning)
        self.interceptor = OperatorInterceptor(self._on_operator)

    def _describe(self, tensor: Tensor) -> tuple[Summary, Tensor | None]:
        shape = [] if tensor.is_nested else list(tensor.shape)
        summary = functools.partial(Summary, shape, str(tensor.dtype).removeprefix("torch."), tensor.device.type)
        try:
            if tensor.is_meta or tensor.is_nested or has_own_dispatch(type(tensor)):
                return summary(unread="opaque"), None
            if has_memory(tensor) and byte_range(tensor).stop > tensor.untyped_storage().nbytes():
                return summary(unread="freed"), None  # as FSDP leaves its parameters
            if tensor in self.in_flight:
                return summary(unread="in flight"), None
            if tensor in self._uninitialised:
                return summary(unread="uninitialised"), None
            values = host_copy(tensor)
            return summary(measure(values)), values
        except RuntimeError as error:
            self._warn_once("the probe cannot read a %s tensor: %.200s", tensor.dtype, str(error))
            return summary(unread="opaque"), None

    def _read(self, draft: _Draft, side: str, tensors: dict[str, Tensor]) -> None:
        keep = any(fnmatch.fnmatch(draft.call.module or "", pattern) for pattern in self._saved)
        for name, tensor in tensors.items():
            getattr(draft.call, side)[name], values = self._describe(tensor)
            if keep and values is not None:
                draft.kept[f"{side}.{name}"] = values

    def _begin(self, kind: str, name: str, arguments: dict[str, Any]) -> _Draft | None:
        """Reads the inputs before the call can write to them. None means that the call is not wanted."""
        step = self._position.step
        if not (self._operators or kind == "module") or not (self._steps is None or step in self._steps):
            return None
        call = Call(0, kind, name, step, *self._position.frame, in_backward(), torch.is_inference_mode_enabled())
        call.arguments = {key: f"{value!r:.200}" for key, value in arguments.items() if _is_plain(value)}
        draft = _Draft(call)
        self._read(draft, "inputs", _tensors(arguments))
        return draft

    def _finish(self, draft: _Draft | None, outputs: dict[str, Tensor]) -> None:
        if draft:
            self._read(draft, "outputs", outputs)
            self._writer.write(draft.call, draft.kept)

    def _returned(self, draft: _Draft | None) -> None:
        if draft:
            draft.call.index = next(self._indices)

    def on_module(self, run: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = self._position.paths.get(id(module))
        if wraps_a_compiled_module(module) or was_compiled_in_place(module):
            self._warn_once("compiled modules run eagerly while the probe records")
        if path is None or self._writer.is_inherited:
            return run(module, *args, **kwargs)
        if not self.interceptor.watches_this_thread():
            self._warn_once("the probe skips calls that come from another thread or from inside an operator")
            return run(module, *args, **kwargs)
        with self._position.inside(path):
            with unobserved():
                self.in_flight.settle()
                draft = self._begin("module", type(module).__name__, {str(i): x for i, x in enumerate(args)} | kwargs)
            result = run(module, *args, **kwargs)
            with unobserved():
                self.in_flight.settle()
                self._returned(draft)
                self._finish(draft, _tensors(result))
        return result

    def _on_operator(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = schema_of(op).name
        if _BOOKKEEPING.match(name) or self._writer.is_inherited:
            return run_operator(op, args, kwargs)
        moves = op.is_view or torch.Tag.inplace_view in op.tags or _COPIES.match(name)
        kind = "move" if moves else "collective" if "c10d" in op.namespace else "operator"
        arguments = dict(zip((each.name for each in schema_of(op).arguments), args, strict=False)) | kwargs
        with unobserved():
            inputs = _tensors(arguments)
            written = _tensors({key: arguments.get(key) for key in written_arguments(op)})
            read = {} if moves or _IGNORES_VALUES.match(name) else inputs
            # On an accelerator wait() only orders the streams, so use is the one sign of a wait made in C++.
            self.in_flight.settle(*(tensor for tensor in read.values() if not tensor.is_cpu))
            # What is computed with counts as filled: a kernel that torch does not see, such as Triton's, may have.
            self._uninitialised.fill(
                *(tensor for key, tensor in read.items() if not (key in written or _SCRATCH.match(key)))
            )
            draft = self._begin(kind, op.name(), arguments)
            size_before = args[0].numel() if name.startswith("aten::resize") else None
        result = run_operator(op, args, kwargs)
        with unobserved():
            self._returned(draft)
            new = {key: x for key, x in _tensors(result).items() if not any(x is old for old in written.values())}
            outputs = new | written
            if _ALLOCATES.match(name) or (size_before is not None and args[0].numel() > size_before):
                self._uninitialised.add(*outputs.values())
            elif moves and inputs:
                self._uninitialised.pass_on(next(iter(inputs.values())), *new.values())
            elif _WRITES_SOME.match(name):
                self._uninitialised.fill_where_written(op, arguments)
            else:
                self._uninitialised.fill(*written.values())
            scratch = _scratch_outputs(op, any(tensor.device.type == "npu" for tensor in new.values()))
            self._uninitialised.add(*(tensor for key, tensor in new.items() if key in scratch))
            if name.endswith("wait_tensor"):
                self.in_flight.settle(args[0])
            if kind == "collective" and read and outputs:
                self.in_flight.add(list(outputs.values()), result, lambda: self._finish(draft, outputs))
            else:
                self._finish(draft, outputs)
        return result


@contextlib.contextmanager
def record(
    model: torch.nn.Module,
    directory: str | os.PathLike[str],
    *,
    operators: bool = True,
    tensors: bool | str | Sequence[str] = False,
    steps: Container[int] | None = None,
    overwrite: bool = False,
) -> Iterator[None]:
    """Logs the inputs and outputs of the model's modules, and of every operator that this thread runs in the block.

    `operators=False` logs modules only. `tensors` also saves whole tensors: all, or those of the modules whose paths
    match a pattern such as "blocks.3.*". Each call of the model starts a step, and `steps` picks those to log.
    `overwrite` replaces this rank's earlier dump. Whatever `torch.compile` has wrapped runs eagerly in the block.
    """
    if not isinstance(model, torch.nn.Module):
        raise ParametersInvalid(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(directory, str | os.PathLike):
        raise ParametersInvalid(f"directory must be a path, got {directory!r}")
    if steps is not None and (isinstance(steps, str) or not isinstance(steps, Container)):
        raise ParametersInvalid(f"steps must be a collection of step numbers, such as range(2), got {steps!r}")
    operators, overwrite = as_flag(operators, "operators"), as_flag(overwrite, "overwrite")
    position = Position(model)
    patterns = ["*"] * tensors if isinstance(tensors, bool) else [tensors] if isinstance(tensors, str) else tensors
    if not isinstance(patterns, Sequence) or not all(
        isinstance(pattern, str) and fnmatch.filter(position.paths.values(), pattern) for pattern in patterns
    ):
        raise ParametersInvalid(f"tensors must be a bool, or patterns that each match a module's path, got {tensors!r}")
    lock = _one_at_a_time.setdefault(os.getpid(), threading.Lock())
    if not lock.acquire(blocking=False):
        raise ParametersInvalid("record cannot start while another recording is open in this process")
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        # Left to itself, dynamo would meet the dispatch mode and give those functions up for good.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        writer = stack.enter_context(Writer(Path(directory), current_rank(), operators, overwrite))
        recorder = _Recorder(position, writer, operators, patterns, steps)
        stack.callback(unobserved()(recorder.in_flight.abandon))
        with intercept_modules(recorder.on_module), intercept_waits(recorder.in_flight.waited), recorder.interceptor:
            yield

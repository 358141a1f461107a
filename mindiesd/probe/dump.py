"""The files of a dump. docs/probe.md describes them, and every version ever written must stay readable."""

import contextlib
import fcntl
import json
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Discriminator, Field, Tag
from torch import Tensor

from .._files import parse_json
from ..utils import ParametersInvalid

FORMAT, VERSION = "mindiesd-probe", 1
_CALLS = "calls.jsonl"
SKETCH_SIZE = 8
_MOST_BYTES, _MOST_LINE_BYTES = 2**34, 2**28  # of one rank's calls, and of one call


def _bounded(value: float) -> float:
    if not abs(value) < 1e200:
        raise ValueError("should be within ±1e200")
    return value


_Bounded = Annotated[float, AfterValidator(_bounded)]


@dataclass(frozen=True)
class _Header:
    format: Literal["mindiesd-probe"]
    version: Annotated[int, Field(le=VERSION)]
    operators: bool


@dataclass(frozen=True)
class _End:
    error: str | None = None


@dataclass(frozen=True)
class Statistics:
    nan: int
    posinf: int
    neginf: int
    nonfinite_at: int  # the sum of their flat indices
    min: _Bounded
    max: _Bounded
    mean: _Bounded
    rms: _Bounded
    sketch: Annotated[list[_Bounded], Field(min_length=SKETCH_SIZE, max_length=SKETCH_SIZE)]


@dataclass(frozen=True)
class Summary:
    shape: list[int]
    dtype: str
    device: str
    statistics: Statistics | None = None
    unread: str | None = None  # why there are no statistics


@dataclass
class Call:
    index: int
    kind: str  # "module", "operator", "move" or "collective"
    name: str
    step: int
    module: str | None  # None outside the model
    repeat: int  # how often this step had called that module before
    backward: bool = False
    inference: bool = False
    saved: bool = False
    arguments: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, Summary] = field(default_factory=dict)
    outputs: dict[str, Summary] = field(default_factory=dict)


_Line = Annotated[
    Annotated[Call, Tag("call")] | Annotated[_End, Tag("end")],
    Discriminator(lambda line: "end" if isinstance(line, dict) and line.get("kind") == "end" else "call"),
]


def _tensor_file(folder: Path, call: Call) -> Path:
    # A dump holds no file names, so it cannot point at any other file.
    return folder / f"{call.index:d}.safetensors"


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Keeps other writers out. The system ends the claim if this process dies."""
    owner, descriptor = os.getpid(), os.open(folder, os.O_RDONLY)
    try:
        _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        if os.getpid() == owner:  # forked workers share the lock, and may outlive the recording
            _lock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _lock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if isinstance(error, BlockingIOError):  # the others mean a cluster file system that has no locks
            raise


class Writer:
    def __init__(self, directory: Path, rank: int, operators: bool, overwrite: bool) -> None:
        self._folder = directory / f"rank{rank}"
        self._lock = threading.Lock()  # autograd has a thread per device
        self._process, self._held = os.getpid(), contextlib.ExitStack()
        calls = self._folder / _CALLS
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._held.enter_context(_claimed(self._folder))
            if overwrite:
                saved = (path for path in self._folder.glob("*.safetensors") if path.stem.isdecimal())
                for path in (*saved, calls):
                    path.unlink(missing_ok=True)
            self._file = calls.open("x", encoding="utf-8", buffering=1)  # by line, so that a crash loses one at most
        except BlockingIOError:
            raise ParametersInvalid(f"cannot record into {self._folder}: another process is recording there") from None
        except OSError as error:
            self._held.close()
            problem = "it has a dump; pass overwrite=True to replace it" if calls.is_file() and not overwrite else error
            raise ParametersInvalid(f"cannot record into {self._folder}: {problem}") from None
        self._line(format=FORMAT, version=VERSION, rank=rank, operators=operators, torch=str(torch.__version__))

    @property
    def is_inherited(self) -> bool:
        """This process was forked from the one that is recording, as a data loader's workers are."""
        return os.getpid() != self._process

    def _line(self, **fields: Any) -> None:
        with self._lock:
            self._file.write(json.dumps(fields, default=vars, allow_nan=False, separators=(",", ":")) + "\n")

    def write(self, call: Call, tensors: dict[str, Tensor]) -> None:
        if self.is_inherited:
            return
        if tensors:
            from safetensors.torch import save_file

            save_file(tensors, _tensor_file(self._folder, call))
        self._line(**vars(call) | {"saved": bool(tensors)})

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._held, self._file:
            if not self.is_inherited:
                self._line(kind="end", error=error and error.__name__)


class UnreadableDump(Exception):
    pass


@dataclass
class Run:
    """One rank's part of a dump."""

    folder: Path
    calls: list[Call] = field(default_factory=list)
    operators: bool = True
    cut: str | None = "it has no last line"  # why the run is incomplete

    def tensor(self, call: Call, key: str) -> Tensor | None:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(_tensor_file(self.folder, call), "pt") as file:
                return file.get_tensor(key)
        except (OSError, SafetensorError):
            return None


def _lines(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yields where each line is, and its text."""
    if path.stat().st_size > _MOST_BYTES:
        raise UnreadableDump(f"{path} is larger than the limit of {_MOST_BYTES >> 30} GiB")
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MOST_LINE_BYTES + 1), b""), 1):
            if len(line) > _MOST_LINE_BYTES:
                raise UnreadableDump(f"{path}, line {number} is longer than the limit of {_MOST_LINE_BYTES >> 20} MiB")
            if text := line.rstrip(b"\0").strip():  # a power cut can leave zeros at the end
                yield f"{path}, line {number}", text


def _read_run(path: Path) -> Run:
    run, lines = Run(path.parent), _lines(path)
    for index, (source, line) in enumerate(lines):
        try:
            entry = parse_json(line, _Line if index else _Header, source)
        except ParametersInvalid as error:
            if isinstance(error.__cause__, json.JSONDecodeError) and line.startswith(b"{") and not next(lines, None):
                break  # a crash cut the last line short
            raise UnreadableDump(error.args[0]) from None
        if isinstance(entry, _Header):
            run.operators = entry.operators
        elif isinstance(entry, _End):
            run.cut = f"it raised {entry.error}" if entry.error else None
        else:
            run.calls.append(entry)
    run.calls.sort(key=lambda call: call.index)  # an asynchronous collective is written late
    return run


def read(directory: Path) -> dict[int, Run]:
    try:
        files = {path: re.fullmatch(r"rank(\d+)", path.parent.name) for path in directory.glob(f"rank*/{_CALLS}")}
        runs = {int(match[1]): _read_run(path) for path, match in files.items() if match}
        if runs and not any(path.stat().st_size for path in files):
            raise UnreadableDump(f"nothing to compare: the files of {directory} are empty")
    except OSError as error:
        raise UnreadableDump(str(error)) from None
    if not runs:
        raise UnreadableDump(f"{directory} is not a dump: it has no rank<N>/{_CALLS}")
    return runs

"""The files of a dump. docs/probe.md describes them, and every version ever written must stay readable."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args, get_origin

import torch
from torch import Tensor

from ..utils import ParametersInvalid

FORMAT, VERSION = "mindiesd-probe", 1
_CALLS = "calls.jsonl"
SKETCH_SIZE = 8


@dataclass(frozen=True)
class Statistics:
    nan: int
    posinf: int
    neginf: int
    nonfinite_at: int  # the sum of their flat indices
    min: float
    max: float
    mean: float
    rms: float
    sketch: list[float]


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


def _parse(value: Any, expected: Any, name: str) -> Any:
    """Builds the dataclasses above from JSON, checking every type. Unknown fields are skipped."""
    origin, parts = get_origin(expected) or expected, get_args(expected)
    if type(None) in parts:
        return None if value is None else _parse(value, parts[0], name)
    if isinstance(origin, type) and dataclasses.is_dataclass(origin) and isinstance(value, dict):
        fields = (each for each in dataclasses.fields(origin) if each.name in value)
        return origin(**{each.name: _parse(value[each.name], each.type, each.name) for each in fields})
    if type(value) is not origin and not (origin is float and type(value) is int):
        raise TypeError(f"{name} cannot be {value!r:.40}")
    if origin is dict:
        return {key: _parse(item, parts[1], key) for key, item in value.items()}
    if origin is list:
        if name == "sketch" and len(value) != SKETCH_SIZE:
            raise ValueError(f"a sketch has {SKETCH_SIZE} numbers")
        return [_parse(item, parts[0], name) for item in value]
    if origin is float and not abs(value) < 1e200:
        raise ValueError(f"{name} cannot be {value!r:.40}")
    return value


def _read_run(path: Path) -> Run:
    run = Run(path.parent)
    # A power cut can leave zeros at the end.
    lines = [
        (number, line) for number, line in enumerate(path.read_bytes().rstrip(b"\0").splitlines(), 1) if line.strip()
    ]
    for number, line in lines:
        try:
            entry = json.loads(line)
            if not isinstance(entry, dict):
                raise TypeError("expected an object")
            if number == lines[0][0]:
                if entry.get("format") != FORMAT:
                    raise ValueError("this is not a dump of mindiesd.probe")
                if (version := _parse(entry.get("version"), int, "version")) > VERSION:
                    raise ValueError(f"format version {version} is newer than {VERSION}; upgrade mindiesd to read it")
                run.operators = _parse(entry.get("operators"), bool, "operators")
            elif entry.get("kind") == "end":
                run.cut = f"it raised {entry['error']}" if entry.get("error") else None
            else:
                run.calls.append(_parse(entry, Call, "a call"))
        except (ValueError, TypeError, RecursionError) as error:
            if not (number == lines[-1][0] and isinstance(error, json.JSONDecodeError) and line.startswith(b"{")):
                raise UnreadableDump(f"{path}, line {number}: {error}") from None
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

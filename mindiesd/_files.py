"""Writes a file whole or not at all, and reads JSON against a schema."""

import contextlib
import functools
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .utils import ParametersInvalid

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, whose file takes the place of `path` if the block succeeds.

    As with `open`, links are followed, permissions stay, a missing folder or a read-only file raises `OSError`, and a
    pipe or a device is written directly.
    """
    path = Path(path)
    earlier = path.stat() if path.exists() else None
    if earlier and (not stat.S_ISREG(earlier.st_mode) or os.path.abspath(path).startswith(_DESCRIPTORS)):
        yield path
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".partial-{os.urandom(8).hex()}{path.suffix}")
    try:
        if earlier:
            os.close(os.open(path, os.O_WRONLY))  # renaming would ignore that the file is read-only
        partial.touch(0o600 if earlier else 0o666, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        like = earlier or partial.stat()
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # only root can give a file away, and some file systems have no modes
            partial.chmod(stat.S_IMODE(like.st_mode))
            os.chown(partial, like.st_uid, like.st_gid)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: str | os.PathLike[str], schema: Any, what: str, max_bytes: int) -> Any:
    """Reads a file with `parse_json`. In messages, `what` stands before the path, as in "the plan"."""
    try:
        with open(path, "rb") as file:
            # A pipe has no size to ask for.
            if os.fstat(file.fileno()).st_size > max_bytes or len(data := file.read(max_bytes + 1)) > max_bytes:
                raise ValueError(f"it is larger than the limit of {max_bytes / 2**20:g} MiB")
    except (OSError, ValueError) as error:
        raise ParametersInvalid(f"cannot read {what} {path}: {getattr(error, 'strerror', None) or error}") from None
    return parse_json(data, schema, f"{what} {path}")


def parse_json(data: bytes, schema: Any, source: str) -> Any:
    """Builds `schema`, which is any type that pydantic takes, or raises `ParametersInvalid` for the first bad field.

    Types are strict, except that 1 and 1.0 are the same. The text may be UTF-8, UTF-16 or UTF-32, with or without a
    byte order mark. A schema should begin with its format and its version, since they explain any later mismatch.
    """
    from pydantic import ValidationError

    try:
        content = json.loads(data, object_pairs_hook=_without_repeats, parse_float=_number)
        return _adapter(schema).validate_json(json.dumps(content), strict=True)
    except ValidationError as error:
        raise ParametersInvalid(f"cannot read {source}: {_explain(error.errors()[0])}") from None
    except (ValueError, RecursionError) as error:
        raise ParametersInvalid(f"cannot read {source}: it is not valid JSON: {error}") from error


@functools.cache
def _adapter(schema: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(schema)


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} appears twice")
        fields[name] = value
    return fields


def _explain(error: Any) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).removeprefix(".")
    if error["type"].startswith("missing"):
        return f"{field!r:.200} is missing"
    if field == "version" and error["type"] == "less_than_equal":
        return f"its version {error['input']} is newer than the {error['ctx']['le']} that we read; upgrade mindiesd"
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{f'{field!r:.200}' if field else 'its content'}: {cause}, got {error['input']!r:.80}"

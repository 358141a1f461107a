"""The JSON that `check` and `bench` print and save, and each operator's latest results, which `ops` shows."""

import json
import os
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from .._files import read_json, replacing
from .._native.locate import cache_root
from ..utils import ParametersInvalid, logger

VERSION = 1
Row = dict[str, Any]
Document = dict[str, Any]
_MOST_BYTES = 2**26
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Version = Annotated[int, Field(ge=1, le=VERSION)]


@with_config(ConfigDict(extra="allow"))
class _Fields(TypedDict):
    """The subclasses name only the fields that are read back."""


class _CheckRow(_Fields):
    operator: str
    dtype: str
    status: str
    error: float | None


class _BenchRow(_Fields):
    operator: str
    case: str
    dtype: str
    seconds: _Positive
    speed_up: _Positive | None


class _Check(_Fields):
    format: Literal["mindiesd-check"]
    version: _Version
    device: str
    results: list[_CheckRow]


class _Bench(_Fields):
    format: Literal["mindiesd-bench"]
    version: _Version
    device: str
    results: list[_BenchRow]


def document(
    kind: str, device_type: str, environment: Row, results: Sequence[Row], failures: Sequence[Row]
) -> Document:
    return {
        "format": f"mindiesd-{kind}",
        "version": VERSION,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": device_type,
        "environment": environment,
        "results": list(results),
        "failures": list(failures),
    }


def as_text(content: Document) -> str:
    # Strict JSON has no NaN or infinity.
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=2)


def write(content: Document, path: Path) -> None:
    with replacing(path) as partial:
        partial.write_text(as_text(content) + "\n", encoding="utf-8")


def read(kind: str, path: Path) -> Document:
    return read_json(
        path, {"check": _Check, "bench": _Bench}[kind], f"the results of `mindiesd {kind}` in", _MOST_BYTES
    )


def _latest_path(kind: str, device_type: str, operator: str) -> Path:
    return cache_root() / f"results-v{VERSION}" / f"{kind}-{device_type}-{operator}.json"


def remember(kind: str, content: Document) -> None:
    try:
        for operator in {row["operator"] for row in content["results"]}:
            rows = [*latest(kind, content["device"], operator), *content["results"]]
            # Dtypes and cases that did not run this time keep their last result.
            newest = {
                (r["dtype"], r.get("case")): r
                for r in rows
                if r["operator"] == operator and r.get("status") != "not run"
            }
            path = _latest_path(kind, content["device"], operator)
            path.parent.mkdir(parents=True, exist_ok=True)
            write(content | {"results": list(newest.values()), "failures": []}, path)
    except OSError as error:
        logger.warning("the results are not kept for `mindiesd ops`: %s", error)


def latest(kind: str, device_type: str, operator: str) -> list[Row]:
    path = _latest_path(kind, device_type, operator)
    try:
        return read(kind, path)["results"] if os.path.exists(path) else []
    except ParametersInvalid as error:
        logger.warning("%s", error.args[0])
        return []

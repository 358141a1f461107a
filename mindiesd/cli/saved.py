"""The JSON that `check` and `bench` print and save, and each operator's latest results, which `ops` shows."""

import json
import math
import os
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .._native.locate import cache_root
from ..utils import logger

VERSION = 1
Row = dict[str, Any]
Document = dict[str, Any]
_NUMBER, _NOTHING = (int, float), type(None)
_FIELDS: dict[str, dict[str, Any]] = {  # those that are read back
    "check": {"operator": str, "dtype": str, "status": str, "error": (*_NUMBER, _NOTHING)},
    "bench": {"operator": str, "case": str, "dtype": str, "seconds": _NUMBER, "speed_up": (*_NUMBER, _NOTHING)},
}


class UnreadableResults(Exception):
    pass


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
    """All or nothing, so that a full disk does not cost the earlier file."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(as_text(content) + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(kind: str, path: Path) -> Document:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableResults(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict) or content.get("format") != f"mindiesd-{kind}":
        raise UnreadableResults(f"{path} does not hold results of `mindiesd {kind}`")
    if content.get("version") != VERSION:
        raise UnreadableResults(f"{path} has version {content.get('version')!r}, and this mindiesd reads {VERSION}")
    if not isinstance(content.get("results"), list) or not isinstance(content.get("device"), str):
        raise UnreadableResults(f"{path} lacks its results or its device")
    for number, row in enumerate(content["results"], 1):
        for name, types in _FIELDS[kind].items():
            value = row.get(name, ...) if isinstance(row, dict) else ...
            is_bad_ratio = name in ("seconds", "speed_up") and isinstance(value, _NUMBER) and not 0 < value < math.inf
            if not isinstance(value, types) or is_bad_ratio:
                raise UnreadableResults(f"{path}: result {number} has no valid {name!r}")
    return content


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
    except UnreadableResults as error:
        logger.warning("%s", error)
        return []

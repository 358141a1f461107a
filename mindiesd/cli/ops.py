"""`mindiesd ops`."""

import json
import math
import statistics
from typing import Any

from rich.table import Table

from ..testing import RECORDS, Record
from . import saved
from .options import AsJson, plain_console

_DEVICES = ("cpu", "cuda", "npu")


def _latest(record: Record) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for device in _DEVICES:
        if checks := saved.latest("check", device, record.name):
            errors = {row["dtype"]: row["error"] for row in checks if row["status"] in ("ok", "failed")}
            found[device] = {"failed": any(row["status"] == "failed" for row in checks), "errors": errors}
        if speed_ups := [row["speed_up"] for row in saved.latest("bench", device, record.name) if row["speed_up"]]:
            found.setdefault(device, {})["speed_up"] = statistics.geometric_mean(speed_ups)
    return found


def _error_cell(device: str, latest: dict[str, Any]) -> str:
    if latest["failed"] or not latest["errors"]:
        return f"{device} {'FAILED' if latest['failed'] else 'not run'}"
    dtype, error = max(latest["errors"].items(), key=lambda item: math.inf if item[1] is None else item[1])
    return f"{device} {math.inf if error is None else error:.1e} {dtype}"


def ops(as_json: AsJson = False) -> None:
    """List the operators, what runs on each device, and the latest results of check and bench."""
    rows: list[dict[str, Any]] = [
        {
            "number": number,
            "name": record.name,
            "operators": record.operators,
            **record.implementation._asdict(),
            "npu": record.npu.replace("`", ""),
            "latest": _latest(record),
        }
        for number, record in enumerate(RECORDS, 1)
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = Table("#", "operator", "CPU", "CUDA", "NPU", "gradient", "last error", "speed-up", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow, column.no_wrap = "fold", column.header in ("#", "operator")
    for row in rows:
        errors = [_error_cell(device, latest) for device, latest in row["latest"].items() if "errors" in latest]
        speed_ups = [f"{device} {x['speed_up']:.2f}x" for device, x in row["latest"].items() if "speed_up" in x]
        cells = (str(row[name]).replace("; ", "\n") for name in ("number", "name", *_DEVICES, "gradient"))
        table.add_row(*cells, "\n".join(errors) or "-", "\n".join(speed_ups) or "-")
    plain_console().print(table)

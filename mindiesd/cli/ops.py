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


def _error_cell(latest: dict[str, Any]) -> str:
    if latest["failed"] or not latest["errors"]:
        return "FAILED" if latest["failed"] else "unsupported"
    dtype, error = max(latest["errors"].items(), key=lambda item: math.inf if item[1] is None else item[1])
    return f"{math.inf if error is None else error:.1e} {dtype}"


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
    console = plain_console()
    table = Table("#", "operator", "CPU", "CUDA", "gradient", box=None, pad_edge=False)
    results = Table("operator", "device", "last error", "last speed-up", box=None, pad_edge=False)
    npu = Table("operator", "NPU", box=None, pad_edge=False)
    is_wide = console.width >= 140
    for name in ("NPU", "last error", "last speed-up") * is_wide:
        table.add_column(name)
    for row in rows:
        kernels, latest = row["npu"].replace("; ", "\n"), row["latest"]
        errors = {device: _error_cell(each) for device, each in latest.items() if "errors" in each}
        speed_ups = {device: f"{each['speed_up']:.2f}x" for device, each in latest.items() if "speed_up" in each}
        lists = ("\n".join(map(" ".join, cells.items())) or "-" for cells in (errors, speed_ups))
        own = (str(row[name]) for name in ("number", "name", "cpu", "cuda", "gradient"))
        table.add_row(*own, *(kernels, *lists) * is_wide)
        npu.add_row(row["name"], kernels)
        for device in latest:
            results.add_row(row["name"], device, errors.get(device, "-"), speed_ups.get(device, "-"))
    console.print(table)
    if not is_wide:  # one table would have to break the names
        console.print("", npu, "", results if results.rows else "No check or bench has run yet.", sep="\n")

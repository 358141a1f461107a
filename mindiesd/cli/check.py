"""`mindiesd check`."""

import re
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer
from rich.table import Table

from ..testing import RECORDS, Record
from ..testing.accuracy import Accuracy, judge
from ..testing.record import NPU_REFUSAL, Sample
from ..testing.routes import ROUTES, SLACK
from ..utils.log import printable
from . import options, saved
from .environment import describe
from .options import DTYPES
from .saved import Row

_FAILURES_SHOWN = 3  # for each operator and dtype
_COLOURS = {"failed": "red", "not run": "yellow"}


def _still_computes(device: torch.device) -> bool:
    """After a failed launch CUDA raises for everything, and torch_npu silently launches nothing more."""
    values = torch.rand(8, generator=torch.Generator().manual_seed(torch.Generator().seed()))
    try:
        return torch.equal((values.to(device) * 2).cpu(), values * 2)
    except Exception:
        return False


class _Checker:
    def __init__(self, device: torch.device) -> None:
        self.device, self.is_usable = device, True
        self.failures: list[Row] = []

    def _run(self, record: Record, sample: Sample, dtype: str) -> Accuracy | None:
        """None if the call is rightly refused."""
        is_refused = record.is_refused(sample, DTYPES[dtype], self.device.type)
        try:
            if record.operators:
                return judge(record, sample.make(DTYPES[dtype]), self.device)
            accuracy = judge(record, sample.make(DTYPES[dtype]), self.device, record.wrapper)
            return accuracy._replace(allowed=SLACK * accuracy.allowed)
        except (RuntimeError, ValueError) as error:
            if is_refused and re.search(NPU_REFUSAL, str(error)):
                return None
            raise

    def check(self, record: Record, samples: Sequence[Sample], dtype: str) -> Row:
        measured, refused, earlier_failures = [], 0, len(self.failures)
        for sample in samples:
            if not self.is_usable:
                break
            try:
                if (accuracy := self._run(record, sample, dtype)) is None:
                    refused += 1
                else:
                    measured.append(accuracy)
                    accuracy.check()
            except Exception as error:
                self._note_failure(record, sample, dtype, error)
        failed = len(self.failures) - earlier_failures
        status = "failed" if failed else "not run" if not self.is_usable else "ok" if measured else "unsupported"
        worst = max(measured, key=lambda x: x.severity)._asdict() if measured else dict.fromkeys(Accuracy._fields)
        counts = {
            "samples": len(samples),
            "passed": sum(x.passes for x in measured),
            "failed": failed,
            "refused": refused,
        }
        return {"operator": record.name, "dtype": dtype, "status": status, **counts, **worst}

    def _note_failure(self, record: Record, sample: Sample, dtype: str, error: Exception) -> None:
        message = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        command = f"mindiesd check {record.name} --device {self.device} --dtype {dtype} --sample {sample.name}"
        self.failures.append(
            {
                "operator": record.name,
                "dtype": dtype,
                "sample": sample.name,
                "message": message.split("\nException raised from")[0].strip(),
                "inputs": {name: _summary(value) for name, value in sample.make(DTYPES[dtype]).items()},
                "command": command,
            }
        )
        self.is_usable = _still_computes(self.device)


def _summary(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    strides = "" if value.is_contiguous() else f" strides {list(value.stride())}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"


def _show(report: saved.Document) -> None:
    console, rows, failures = options.plain_console(), report["results"] + report["routes"], report["failures"]
    table = Table(
        "operator", "dtype", "passed", "error", "PyTorch", "allowed", "result", box=None, padding=(0, 1, 0, 0)
    )
    for row in rows:
        errors = ("-" if row[name] is None else f"{row[name]:.1e}" for name in Accuracy._fields)
        ran = row["samples"] - row["refused"]
        passed = f"{row['passed']}/{ran}{'*' * bool(row['refused'])}"
        verdict = f"FAILED {row['failed']}" if row["failed"] else row["status"]
        table.add_row(row["operator"], row["dtype"], passed, *errors, verdict, style=_COLOURS.get(row["status"]))
    console.print(table)
    if any(row["refused"] for row in rows):
        console.print("* More samples are past CANN's limits, and were rightly refused.")
    for warning in report["warnings"]:
        console.print(f"warning: {printable(warning)}", style="yellow", soft_wrap=True)
    for row in rows:
        own = [each for each in failures if (each["operator"], each["dtype"]) == (row["operator"], row["dtype"])]
        for failure in own[:_FAILURES_SHOWN]:
            console.print(f"\n{failure['operator']}, {failure['dtype']}, {failure['sample']}", style="bold red")
            inputs = ", ".join(f"{name}={value}" for name, value in failure["inputs"].items())
            for line in (*failure["message"].splitlines(), f"inputs: {inputs}", f"reproduce: {failure['command']}"):
                console.print(f"  {printable(line)}", soft_wrap=True)
        if own[_FAILURES_SHOWN:]:
            console.print(f"  and {len(own) - _FAILURES_SHOWN} more like it, which --json lists")
    if report["resume"]:
        console.print(f"\nThe device stopped working. Check the rest with: {report['resume']}", soft_wrap=True)
    verdict = f"Samples that failed: {len(failures)}." if failures else "Every sample passed."
    console.print(f"\n{verdict} Errors are the largest against float64, relative to the largest value.", soft_wrap=True)


def check(
    names: options.Names = None,
    file: options.NamesFile = None,
    device: options.Device = None,
    dtype: options.Dtypes = None,
    sample: Annotated[str | None, typer.Option(help="Only the sample of this name.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare operators with a float64 reference. Exits 0 if all pass, 1 if any fails, 2 if nothing could be run."""
    by_name, routes = {record.name: record for record in (*RECORDS, *ROUTES)}, [route.name for route in ROUTES]
    chosen_names = options.choose(names, file, routes)
    if all(record.name in chosen_names for record in RECORDS):
        chosen_names = list(dict.fromkeys([*chosen_names, *routes]))
    records = [by_name[name] for name in chosen_names]
    target, dtypes = options.choose_device(device), options.choose_dtypes(dtype, list(DTYPES))
    work = [
        (r, chosen, d)
        for r in records
        if (chosen := [s for s in r.samples if sample in (None, s.name)])
        for d in dtypes
    ]
    if not work:
        options.fail_unknown("sample", sample or "", list(dict.fromkeys(s.name for r in records for s in r.samples)))
    environment, checker = describe(target), _Checker(target)
    rows: list[Row] = []
    if not as_json:  # first, so that it is there even if the process crashes
        for name, value in environment.items():
            print(f"{name}: {printable(str(value))}")
        print(flush=True)
    with options.progress_bar() as progress, warnings.catch_warnings(record=True) as caught:
        task = progress.add_task("", total=len(work))
        for record, samples, dtype_name in work:
            progress.update(task, description=f"{record.name} {dtype_name}", completed=len(rows), refresh=True)
            rows.append(checker.check(record, samples, dtype_name))
    of_operators = [row for row in rows if row["operator"] not in routes]
    report = saved.document("check", target.type, environment, of_operators, checker.failures)
    report["routes"] = [row for row in rows if row["operator"] in routes]
    report["warnings"] = list(dict.fromkeys(str(warning.message).split(" (Triggered")[0] for warning in caught))
    broken = {row["operator"] for row in rows if row["status"] == "failed"}
    rest = dict.fromkeys(
        row["operator"] for row in rows if row["status"] == "not run" and row["operator"] not in broken
    )
    report["resume"] = f"mindiesd check {' '.join(rest)} --device {target}" if rest else None
    if all(row["status"] == "unsupported" for row in rows):
        options.fail("every chosen sample is past CANN's limits, so nothing was checked")
    if sample is None:
        saved.remember("check", report)
    if as_json:
        print(saved.as_text(report))
    else:
        _show(report)
    raise typer.Exit(1 if checker.failures else 0)

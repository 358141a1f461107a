"""`mindiesd compare`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from ..probe import comparison
from ..probe.comparison import Finding, Report
from ..probe.dump import UnreadableDump
from ..utils.log import printable
from .options import AsJson, fail

_ROWS = 10


def _place(finding: Finding) -> str:
    module = "outside the model" if finding.module is None else finding.module or "the model"
    repeat = f", call {finding.repeat + 1}" if finding.repeat else ""
    return printable(module + repeat + (", backward" if finding.backward else ""))


def _show(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if report.differences:
        table = Table("rank", "step", "module", "call", "difference", box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for each in report.differences[:_ROWS]:
            cells = str(each.rank), str(each.step), _place(each), each.name, each.problems[0]
            table.add_row(*(Text(printable(cell)) for cell in cells))
        console.print(table)
        if len(report.differences) > _ROWS:
            console.print(f"and {len(report.differences) - _ROWS} more, which --json lists")
        console.print()
    for title, finding in (
        ("First place where inputs agree and outputs do not", report.first_divergence),
        ("First new NaN", report.first_new_nan),
    ):
        if finding:
            where = f"{printable(finding.name)} ({_place(finding)}), step {finding.step}, rank {finding.rank}"
            console.print(f"{title}: {where}", style="bold", soft_wrap=True)
            for problem in finding.problems:
                console.print(f"  {printable(problem)}", soft_wrap=True)
    for note in report.notes:
        console.print(printable(note), style="yellow", soft_wrap=True)
    passed = f"The largest relative RMS error that passed is {report.largest_accepted:.2g}."
    console.print(f"The loosest rtol was {report.rtol:g}. {passed}", soft_wrap=True)
    counts = f"{report.compared} calls lined up"
    if report.differences:
        console.print(f"The runs differ: {counts}, differences: {len(report.differences)}.", style="red")
    else:
        console.print(f"The runs agree{'' if report.complete else ' as far as they go'}: {counts}.", style="green")


def _tolerance(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter(f"must be a finite number of at least 0, got {value}")
    return value


def compare(
    a: Annotated[Path, typer.Argument(help="A directory that mindiesd.probe.record wrote.")],
    b: Annotated[Path, typer.Argument(help="Another.")],
    rtol: Annotated[
        float | None, typer.Option(callback=_tolerance, help="Relative tolerance.", show_default="by dtype")
    ] = None,
    atol: Annotated[float, typer.Option(callback=_tolerance, help="Absolute tolerance.")] = 0.0,
    modules_only: Annotated[bool, typer.Option("--modules-only", help="Leave the operators out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find where two recorded runs part. Exits 0 if they agree, 1 if they differ, 2 if they cannot be compared."""
    console = Console(stderr=True)
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            report = comparison.compare(
                a,
                b,
                rtol,
                atol,
                not modules_only,
                lambda pairs, rank: progress.track(pairs, description=f"rank {rank}"),
            )
    except UnreadableDump as error:
        fail(str(error))
    if as_json:
        print(json.dumps({"agree": not report.differences, **dataclasses.asdict(report)}, indent=2))
    else:
        _show(report)
    raise typer.Exit(1 if report.differences else 0)

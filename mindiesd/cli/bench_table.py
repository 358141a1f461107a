"""Prints the results of `mindiesd bench`."""

from rich.table import Table

from ..bench.timing import OURS
from ..utils.log import printable
from .options import plain_console
from .saved import Document, Row


def _remarks(row: Row) -> list[str]:
    remarks = [f"{row['rate']:.3g} {row['unit']}, {row['share']:.2f} of the ceiling"] if row["rate"] else []
    remarks += [f"{name} {value:.2f}" for name, value in row["facts"].items()]
    if against := row["baseline"]:
        remarks.append(f"{against['time_ratio']:.2f} of the baseline's time{': SLOWER' * against['regressed']}")
    return remarks


def show(report: Document) -> None:
    console, environment = plain_console(), report["environment"]
    threads = (
        f", {environment['instruction set']}, {environment['threads']} threads" if "threads" in environment else ""
    )
    console.print(f"{environment['device']}{threads}, torch {environment['torch']}", soft_wrap=True)
    table = Table("benchmark", "candidate", "ms", "speed-up", "", box=None, pad_edge=False)
    table.columns[2].justify = table.columns[3].justify = "right"
    for row in report["results"]:
        for name, seconds in {OURS: row["seconds"], **row["peers"], **row["variants"]}.items():
            error = [f"error {row['errors'][name]:.3f}"] if name in row["errors"] else []
            milliseconds = f"{seconds * 1e3:.{1 if seconds > 0.1 else 3 if seconds > 1e-4 else 4}f}"
            if name == OURS:
                title, spread = f"{row['operator']} {row['case']} {row['dtype']}", f"±{row['spread'] / 2:.0%}"
                style = "bold red" if row["baseline"] and row["baseline"]["regressed"] else "bold"
                table.add_row(title, name, milliseconds, "", ", ".join([*error, *_remarks(row), spread]), style=style)
            else:
                table.add_row("", name, milliseconds, f"{seconds / row['seconds']:.2f}x", *error)
    console.print(table)
    for note in dict.fromkeys(note for row in report["results"] for note in row["notes"]):
        console.print(printable(note), style="yellow", soft_wrap=True)
    for failure in report["failures"]:
        console.print(f"\n{failure['operator']} {failure['case']} {failure['dtype']} failed", style="bold red")
        for line in (*failure["message"].splitlines()[:20], f"reproduce: {failure['command']}"):
            console.print(f"  {printable(line)}", soft_wrap=True)

"""Prints the results of `mindiesd bench`."""

from rich.table import Table

from ..bench.attention import WAN
from ..bench.launches import count_launches
from ..bench.timing import OURS
from ..utils.log import printable
from .options import plain_console
from .saved import Document, Row


def _remarks(row: Row) -> list[str]:
    remarks = [f"{row['rate']:.3g} {row['unit']}, {row['share']:.2f} of the ceiling"] if row["rate"] else []
    remarks += [f"{name} {value:.2f}" for name, value in row["facts"].items()]
    if against := row["baseline"]:
        verdict = ": SLOWER" if against["regressed"] else ", and its peers slowed too" * against["peers_slowed"]
        remarks.append(f"{against['time_ratio']:.2f} of the baseline's time{verdict}")
    return remarks


def show(report: Document) -> None:
    console, environment = plain_console(), report["environment"]
    threads = (
        f", {environment['instruction set']}, {environment['threads']} threads" if "threads" in environment else ""
    )
    console.print(f"{environment['device']}{threads}, torch {environment['torch']}", soft_wrap=True)
    for row in report["results"]:
        regressed = row["baseline"] and row["baseline"]["regressed"]
        console.print(
            f"\n{row['operator']} {printable(row['case'])} {row['dtype']}", style="bold red" if regressed else "bold"
        )
        table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
        table.add_column(min_width=21)
        table.add_column(justify="right", min_width=11)
        table.add_column(min_width=18)
        for name, seconds in {OURS: row["seconds"], **row["peers"], **row["variants"]}.items():
            ratio = f"±{row['spread'] / 2:.0%}" if name == OURS else f"speed-up {seconds / row['seconds']:.2f}x"
            error = f"error {row['errors'][name]:.3f}" if name in row["errors"] else ""
            table.add_row(
                name, f"{seconds * 1e3:.{1 if seconds > 0.1 else 3 if seconds > 1e-4 else 4}f} ms", ratio, error
            )
        console.print(table)
        if remarks := _remarks(row):
            console.print(f"  {', '.join(remarks)}", soft_wrap=True)
    for note in dict.fromkeys(note for row in report["results"] for note in row["notes"]):
        console.print(printable(note), style="yellow", soft_wrap=True)
    for failure in report["failures"]:
        console.print(
            f"\n{failure['operator']} {printable(failure['case'])} {failure['dtype']} failed", style="bold red"
        )
        for line in (*failure["message"].splitlines()[:20], f"reproduce: {failure['command']}"):
            console.print(f"  {printable(line)}", soft_wrap=True)


def show_launches() -> None:
    print("Clustered attention at sparsity 0.9 in bfloat16, counted for an H100. Nothing is run or timed.")
    for name, video in WAN.items():
        for call, launches in count_launches(video).items():
            print(f"{name}, {call}: {len(launches)} launches, {sum(size for _, size in launches) / 1e9:.1f} GB")

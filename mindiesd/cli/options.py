"""What the commands share: choosing operators, a device and dtypes, and reporting bad usage."""

import difflib
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer.core import TyperCommand

from .._native.loader import native
from ..testing import RECORDS
from ..utils.log import printable

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_MOST_CHARACTERS = 2**20
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OP]...", help="Names, or numbers from `mindiesd ops`.", show_default="all"),
]
NamesFile = Annotated[
    list[Path] | None, typer.Option("--file", "-f", help="A text file of more; # starts a comment. May be repeated.")
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or npu, with or without an index.", show_default="an accelerator, or cpu")
]
Dtypes = Annotated[list[str] | None, typer.Option("--dtype", help="float32, float16 or bfloat16. May be repeated.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Command(TyperCommand):
    """Says so when an option that takes one value is given several, since only the last one counts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        uses: Counter[Any] = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, count in uses.items():
            if count > 1 and not (option.multiple or option.is_flag):
                print(f"warning: {option.opts[0]} takes one value, so only its last is used", file=sys.stderr)
        return super().parse_args(ctx, args)


def fail(message: str) -> NoReturn:
    """For what keeps a command from giving a verdict. Exit code 1 is for a bad verdict."""
    print(f"error: {printable(message)}", file=sys.stderr)
    raise typer.Exit(2)


def fail_unknown(kind: str, name: str, known: Sequence[str]) -> NoReturn:
    near = difflib.get_close_matches(name.lower(), known) or [other for other in known if name.lower() in other]
    hint = f"Did you mean {' or '.join(near[:3])}?" if near else f"Choose from {', '.join(known)}."
    fail(f"there is no {kind} {name[:80]!r}. {hint}")


def _read_names(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        fail(f"cannot read {path} as UTF-8 text: {error}")
    if len(text) > _MOST_CHARACTERS:
        fail(f"a file of names may have at most {_MOST_CHARACTERS} characters, and {path} has more")
    return [line.partition("#")[0] for line in text.splitlines()]


def choose(given: Sequence[str] | None, files: Sequence[Path] | None, extras: Sequence[str] = ()) -> list[str]:
    """Short names, in the order given. "all" is every operator, and none of the `extras`."""
    operators = [record.name for record in RECORDS]
    meanings = {alias: [r.name] for r in RECORDS for name in r.operators for alias in (name, name.split("::")[1])}
    meanings |= {str(number): [name] for number, name in enumerate(operators, 1)}
    meanings |= {name: [name] for name in (*operators, *extras)} | {"all": operators}
    if not given and not files:
        return operators
    chosen = []
    lines = [line for file in files or () for line in _read_names(file)]
    for word in re.findall(r"[^\s,;]+", " ".join([*(given or ()), *lines])):
        key = word.lower().removeprefix("torch.ops.").replace(".", "::").replace("-", "_")
        key = key.lstrip("0") if key.isdecimal() else key
        if key in meanings:
            chosen += meanings[key]
        elif word.lstrip("-").isdecimal():
            fail(f"operators are numbered from 1 to {len(operators)}, got {word[:80]}")
        else:
            fail_unknown("operator", word, [*operators, *extras])
    where = f" in {' or '.join(map(str, files))}" if files else ""
    return list(dict.fromkeys(chosen)) or fail(f"no operator is named{where}")


def _why_unavailable(device_type: str) -> str | None:
    if device_type == "npu" and native.npu_problem:
        return native.npu_problem
    return None if torch.get_device_module(device_type).is_available() else "torch sees no such device"


def choose_device(given: str | None) -> torch.device:
    name = next(t for t in ("npu", "cuda", "cpu") if not _why_unavailable(t)) if given is None else given.lower()
    device_type, colon, index = name.partition(":")
    if device_type not in ("cpu", "cuda", "npu") or (colon and not re.fullmatch("[0-9]{1,3}", index)):
        fail_unknown("device", name, ("cpu", "cuda", "npu"))
    if reason := _why_unavailable(device_type):
        fail(f"{device_type} is unavailable: {reason}")
    runtime = torch.get_device_module(device_type)
    if index and int(index) >= runtime.device_count():
        fail(f"there is no {name}: torch sees {runtime.device_count()} of them")
    if index and device_type != "cpu":
        runtime.set_device(int(index))
        return torch.device(device_type, int(index))
    return torch.device(device_type)


def choose_dtypes(given: Sequence[str] | None, default: Sequence[str]) -> list[str]:
    names = [_SHORT_DTYPES.get(name, name) for name in (n.lower().removeprefix("torch.") for n in given or default)]
    return [name if name in DTYPES else fail_unknown("dtype", name, list(DTYPES)) for name in dict.fromkeys(names)]


def plain_console() -> Console:
    """In a pipe or a CI log, rows are not folded to 80 columns."""
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)


def progress_bar() -> Progress:
    """It is drawn only when told to, because a thread that refreshed it would disturb the timings."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)

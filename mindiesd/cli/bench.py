"""`mindiesd bench`."""

import dataclasses
import fnmatch
import glob
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer

from .._cuda.support import triton_problem
from ..bench import SUBJECTS
from ..bench.plot import file_types, save_plot
from ..bench.race import Case, Setting, Unavailable
from ..bench.timing import reuse_freed_memory, time_race
from ..testing import RECORDS
from ..utils import ParametersInvalid, logger
from . import options, saved
from .bench_table import show, show_launches
from .environment import describe
from .saved import Row


class _Job(NamedTuple):
    operator: str
    dtype: str
    case: Case
    setting: Setting

    @property
    def key(self) -> Row:
        return {"operator": self.operator, "case": self.case.name, "dtype": self.dtype}


def _jobs(names: Sequence[str], settings: dict[str, Setting], pattern: str | None) -> list[_Job]:
    jobs = [
        _Job(name, d, case, setting)
        for name in names
        for d, setting in settings.items()
        for case in SUBJECTS[name](setting)
    ]
    if pattern is None:
        return [job for job in jobs if job.case.by_default]
    chosen = [job for job in jobs if fnmatch.fnmatchcase(job.case.name.lower(), pattern.lower())]
    return chosen or options.fail_unknown("case", pattern, list(dict.fromkeys(job.case.name for job in jobs)))


def _check_writable(path: Path, option: str) -> None:
    """Before the timings, which would be lost."""
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        options.fail(f"{option} must name a file in a folder that exists and is writable, got {path}")


def _check_outputs(save: Path | None, plot: Path | None) -> None:
    if save:
        _check_writable(save, "--save")
        if os.path.exists(save) and not (save.is_file() and save.stat().st_size == 0):
            try:
                saved.read("bench", save) if save.is_file() else options.fail(f"--save must name a file, got {save}")
            except ParametersInvalid as error:
                options.fail(f"--save replaces only earlier results: {error.args[0]}")
    if plot:
        if save and os.path.realpath(plot) == os.path.realpath(save):
            options.fail(f"--save and --plot must name different files, got {plot} twice")
        _check_writable(plot, "--plot")
        if plot.suffix[1:].lower() not in file_types():
            options.fail(f"--plot must end in one of {', '.join(file_types())}, got {plot}")


def _earlier_rows(path: Path, jobs: Sequence[_Job], device: torch.device) -> list[Row | None]:
    content = saved.read("bench", path)
    if content["device"] != device.type:
        options.fail(f"{path} was measured on {content['device']}, not on {device.type}")
    rows = [next((row for row in content["results"] if job.key.items() <= row.items()), None) for job in jobs]
    if not any(rows):
        options.fail(f"{path} has none of the chosen cases")
    if missing := [" ".join(job.key.values()) for job, row in zip(jobs, rows, strict=True) if not row]:
        logger.warning("the baseline lacks these, so they are not judged: %s", "; ".join(missing))
    environment, name = content.get("environment"), describe(device)["device"]
    if isinstance(environment, dict) and environment.get("device") != name:
        logger.warning("the baseline was measured on %s, and this is %s", environment.get("device"), name)
    return rows


def _against(earlier: Row, row: Row, tolerance: float) -> Row:
    """A busy machine slows the peers too, so a regression must also show beside them."""
    change = row["seconds"] / earlier["seconds"]
    same_peers = isinstance(earlier.get("peers"), dict) and earlier["peers"].keys() == row["peers"].keys()
    beside_peers = (
        earlier["speed_up"] / row["speed_up"] if same_peers and earlier["speed_up"] and row["speed_up"] else change
    )
    is_slower, lost_ground = change > 1 + tolerance, beside_peers > 1 + tolerance
    return {"time_ratio": change, "regressed": is_slower and lost_ground, "peers_slowed": is_slower and not lost_ground}


def _run(
    jobs: Sequence[_Job], earlier: Sequence[Row | None], rounds: int, tolerance: float
) -> tuple[list[Row], list[Row]]:
    rows, failures = [], []
    with options.progress_bar() as progress, torch.no_grad():
        task = progress.add_task("", total=len(jobs))
        for done, (job, before) in enumerate(zip(jobs, earlier, strict=True)):
            progress.update(task, description=" ".join(job.key.values()), completed=done, refresh=True)
            torch.compiler.reset()  # or the peers would reach Dynamo's limit on recompiling, and run eagerly
            try:
                row = job.key | dataclasses.asdict(time_race(job.case.prepare(), job.setting, rounds))
            except (Exception, KeyboardInterrupt) as error:
                command = f"mindiesd bench {job.operator} --device {job.setting.device} --dtype {job.dtype}"
                command += f" --case {shlex.quote(glob.escape(job.case.name))}{' --quick' * job.setting.quick}"
                command += "".join(f" --clip {shlex.quote(str(path))}" for path in job.setting.clips)
                message = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
                failures.append(job.key | {"message": message.strip(), "command": command})
                if isinstance(error, KeyboardInterrupt):  # what has finished is still reported
                    break
            else:
                rows.append(row | {"baseline": before and _against(before, row, tolerance)})
    return rows, failures


def bench(
    names: options.Names = None,
    file: options.NamesFile = None,
    device: options.Device = None,
    dtype: options.Dtypes = None,
    case: Annotated[str | None, typer.Option(help="Only the cases that match, such as 'FLUX' or '480p-*'.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each candidate is timed.")] = 5,
    quick: Annotated[bool, typer.Option("--quick", help="Tiny sizes and no compiled peers: a smoke test.")] = False,
    save: Annotated[Path | None, typer.Option(help="Write the results here, as JSON.")] = None,
    baseline: Annotated[Path | None, typer.Option(help="Compare with saved results.")] = None,
    tolerance: Annotated[float, typer.Option(help="The slow-down against the baseline that still passes.")] = 0.2,
    plot: Annotated[Path | None, typer.Option(help="Draw the results here. It needs matplotlib.")] = None,
    as_json: options.AsJson = False,
    clip: Annotated[list[Path] | None, typer.Option(help="A video of your own, for accuracy. May be repeated.")] = None,
    launches: Annotated[bool, typer.Option("--launches", help="Only count a clustered call's CUDA kernels.")] = False,
) -> None:
    """Time operators beside their peers. Exits 1 if one fails or is slower than the baseline, 2 for bad usage.

    Besides operators it takes: sparse_attention, compensation, clustered, selection, backward, dense,
    quantized_linear, accuracy, wan_block, flux_block and tiny_calls.
    """
    if launches:
        if (
            names not in (None, [], ["clustered"])
            or file
            or device
            or dtype
            or case
            or save
            or baseline
            or plot
            or as_json
        ):
            options.fail("--launches counts clustered attention on an H100, and takes no other name or option")
        if problem := triton_problem():
            options.fail(f"--launches cannot load the CUDA kernels: {problem}")
        return show_launches()
    chosen = options.choose(names, file, list(SUBJECTS)[len(RECORDS) :])
    target = options.choose_device(device)
    dtypes = options.choose_dtypes(dtype, ("bfloat16", "float32") if target.type == "cpu" else ("bfloat16",))
    if not tolerance >= 0:
        options.fail(f"--tolerance must be at least 0, got {tolerance}")
    if clip and "accuracy" not in chosen:
        options.fail("--clip is for `mindiesd bench accuracy`")
    for path in clip or ():
        if not os.path.isfile(path):
            options.fail(f"--clip must name a video file, got {path}")
    jobs = _jobs(chosen, {d: Setting(target, options.DTYPES[d], quick, tuple(clip or ())) for d in dtypes}, case)
    try:
        _check_outputs(save, plot)
        earlier = _earlier_rows(baseline, jobs, target) if baseline else [None] * len(jobs)
    except (ParametersInvalid, Unavailable) as error:
        options.fail(error.args[0])
    if not quick:
        reuse_freed_memory()
    rows, failures = _run(jobs, earlier, rounds, tolerance)
    report = saved.document("bench", target.type, describe(target), rows, failures)
    if as_json:
        print(saved.as_text(report))
    else:
        show(report)
    if not quick:
        saved.remember("bench", report)
    is_bad = bool(failures) or any(row["baseline"] and row["baseline"]["regressed"] for row in rows)
    try:
        if is_bad and save and baseline and os.path.realpath(save) == os.path.realpath(baseline):
            logger.warning("%s is kept as it was, or the next run would pass", baseline)
        elif save and rows:
            saved.write(report, save)
        if plot and rows:
            save_plot(rows, f"{report['environment']['device']}, torch {torch.__version__}", plot)
    except (OSError, RuntimeError) as error:  # matplotlib raises the second for a missing program
        options.fail(f"cannot write the results: {error}")
    raise typer.Exit(1 if is_bad else 0)

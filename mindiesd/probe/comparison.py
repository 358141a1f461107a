"""Judges the lined-up calls of two dumps."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from . import dump
from .alignment import Pair, align
from .dump import Call, Run, Statistics, Summary, UnreadableDump
from .statistics import finite_part, widened

_RTOL = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4, "float16": 1e-2, "complex32": 1e-2}
_RTOL |= {"bfloat16": 5e-2}
_RTOL_OF_8_BITS = 0.25
_RTOL_OF_INTEGERS = 1e-13  # they must be equal, but their float64 statistics depend on the order of summation


@dataclass
class Finding:
    rank: int
    step: int
    module: str | None
    repeat: int
    backward: bool
    kind: str
    name: str
    only_in: str | None
    inputs_agree: bool
    problems: list[str]


@dataclass
class Report:
    compared: int = 0
    complete: bool = True
    rtol: float = 0.0  # the loosest that was used
    largest_accepted: float = 0.0  # of the relative errors
    first_divergence: Finding | None = None  # inputs agree and outputs do not
    first_new_nan: Finding | None = None
    differences: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _is_exact(summary: Summary) -> bool:
    return "float" not in summary.dtype and "complex" not in summary.dtype


def _default_rtol(pair: Pair) -> float:
    tensors = [each for call in (pair.a, pair.b) if call for each in (*call.inputs.values(), *call.outputs.values())]
    if pair.a and pair.b and pair.call.kind == "move":  # 8-bit weights that both runs only store round alike
        tensors = [each for each in tensors if each.dtype in _RTOL]
    return max((_RTOL.get(each.dtype, _RTOL_OF_8_BITS) for each in tensors if not _is_exact(each)), default=0.0)


def _errors_of_statistics(a: Statistics, b: Statistics) -> tuple[float, float]:
    """Estimates of the RMS error and the largest error."""
    rms = max(math.dist(a.sketch, b.sketch) / math.sqrt(dump.SKETCH_SIZE), abs(a.rms - b.rms), abs(a.mean - b.mean))
    return rms, max(abs(a.min - b.min), abs(a.max - b.max))


def _errors_of_tensors(a: Tensor, b: Tensor) -> tuple[float, float]:
    difference = finite_part(a) - finite_part(b)
    return float(difference.square().mean().sqrt()), float(difference.abs().max())


def _nonfinite(values: Tensor) -> Tensor:
    return widened(values).nan_to_num(1, 2, 3) - widened(values).nan_to_num(0, 0, 0)


def _nans(tensors: dict[str, Summary]) -> int:
    return sum(each.statistics.nan for each in tensors.values() if each.statistics)


def _makes_nan(call: Call) -> bool:
    return bool(_nans(call.outputs)) and not _nans(call.inputs)


class _Judge:
    """Goes through one rank's pairs in order."""

    def __init__(self, runs: tuple[Run, Run], rtol: float | None, atol: float, tally: Counter[str]) -> None:
        self._runs, self._chosen_rtol, self._atol, self._tally = runs, rtol, atol, tally
        self.rtol, self.largest_accepted = rtol or 0.0, 0.0
        self._nan_makers = [
            {(call.step, call.module, call.repeat) for call in run.calls if _makes_nan(call)} for run in runs
        ]

    def _tensor_problem(self, a: Summary, b: Summary, whole: list[Tensor]) -> str | None:
        x, y = a.statistics, b.statistics
        if a.shape != b.shape:
            return f"shape {a.shape} against {b.shape}"
        if x is None or y is None:
            return None
        for label, left, right in (("NaN", x.nan, y.nan), ("+Inf", x.posinf, y.posinf), ("-Inf", x.neginf, y.neginf)):
            if left != right:
                return f"{left} {label} against {right}"
        if x.nonfinite_at != y.nonfinite_at or (whole and not torch.equal(*map(_nonfinite, whole))):
            return "NaN or Inf in other places"
        errors = _errors_of_tensors(*whole) if whole else _errors_of_statistics(x, y)
        scales = max(x.rms, y.rms), max(map(abs, (x.min, x.max, y.min, y.max)))
        exact = _is_exact(a) and _is_exact(b)
        rtol, atol = (_RTOL_OF_INTEGERS, 0.0) if exact else (self.rtol, self._atol)
        if exact and whole and not torch.equal(*(each.long() for each in whole)):
            return "other values"
        for label, error, scale in zip(("RMS", "largest"), errors, scales, strict=True):
            if error > atol + rtol * scale:
                share = error / scale if scale else math.inf
                return "other values" if exact else f"{label} error {error:.2g}, relative {share:.2g} (rtol {rtol:g})"
        self.largest_accepted = max(self.largest_accepted, errors[0] / scales[0] if scales[0] else 0.0)
        return None

    def _whole(self, a: Call, b: Call, keys: tuple[str, str]) -> list[Tensor]:
        left, right = self._runs[0].tensor(a, keys[0]), self._runs[1].tensor(b, keys[1])
        if left is None or right is None:
            self._tally["Some saved tensors are missing or damaged, and were compared by their statistics."] += 1
            return []
        return [left, right] if left.shape == right.shape and left.numel() else []

    def _problems(self, a: Call, b: Call, side: str) -> dict[str, str]:
        left, right = getattr(a, side), getattr(b, side)
        if len(left) != len(right):
            return {"": f"{side}: {len(left)} tensors against {len(right)}"}
        problems = {}
        # By order where the names differ, as between a tuple and a dict, or a positional and a keyword argument.
        for x, y in zip(left, left if left.keys() == right.keys() else right, strict=True):
            # Operators meet unread buffers all the time; at a module's edge, a result may be going unchecked.
            if unread := a.kind == "module" and (left[x].unread or right[y].unread):
                self._tally[f"Some modules' tensors were {unread}, and are compared by shape only."] += 1
            saved = a.saved and b.saved and left[x].statistics and right[y].statistics
            whole = self._whole(a, b, (f"{side}.{x}", f"{side}.{y}")) if saved else []
            if problem := self._tensor_problem(left[x], right[y], whole):
                problems[x] = f"{side[:-1]} {x}: {problem}"
        return problems

    def judge(self, rank: int, pair: Pair) -> tuple[Finding | None, bool]:
        """Returns the pair's difference, if it has one, and whether that is a new NaN."""
        if self._chosen_rtol is None:  # rounding errors stay, even after a cast to a finer dtype
            self.rtol = max(self.rtol, _default_rtol(pair))
        a, b, call = pair.a, pair.b, pair.call

        def finding(only_in: str | None, inputs_agree: bool, problems: list[str]) -> Finding:
            place = rank, call.step, call.module, call.repeat, call.backward, call.kind, call.name
            return Finding(*place, only_in, inputs_agree, problems)

        if a is None or b is None:
            run = "A" if a else "B"
            if _makes_nan(call) and (call.step, call.module, call.repeat) not in self._nan_makers[run == "A"]:
                return finding(run, False, [f"only in {run}, and makes {_nans(call.outputs)} NaN"]), True
            return None if pair.loose else finding(run, False, [f"only in {run}"]), False
        if call.kind == "module" and not (a.outputs or b.outputs):
            self._tally["Some modules returned no tensors that the probe could find, so only their inputs count."] += 1
        inputs, outputs = self._problems(a, b, "inputs"), self._problems(a, b, "outputs")
        # What a buffer held before it was overwritten with the same values is of no account.
        differs = outputs or (inputs if call.kind == "module" else inputs.keys() - a.outputs.keys())
        if not differs or (pair.loose and inputs):
            return None, False
        problems = [*outputs.values(), *inputs.values()]
        changed = [key for key, value in a.arguments.items() if b.arguments.get(key, value) != value]
        problems += [f"argument {key}: {a.arguments[key]} against {b.arguments[key]}" for key in changed]
        return finding(None, not inputs, problems), bool(outputs) and _nans(a.outputs) != _nans(b.outputs)


def _other_ending(rank: int, runs: tuple[Run, Run], overrun: list[Pair]) -> Finding | None:
    if runs[0].cut == runs[1].cut and not overrun:
        return None
    problem = ", and ".join(
        f"{name} was cut short ({run.cut})" if run.cut else f"{name} finished"
        for name, run in zip("AB", runs, strict=True)
    )
    if not overrun:
        step = max((call.step for run in runs for call in run.calls), default=0)
        return Finding(rank, step, None, 0, False, "end", "end", None, False, [problem])
    call, further = overrun[0].call, "A" if overrun[0].a else "B"
    place = rank, call.step, call.module, call.repeat, call.backward, "end", call.name
    return Finding(*place, further, False, [f"{problem}; only {further} got this far"])


def compare(
    a: Path,
    b: Path,
    rtol: float | None,
    atol: float,
    operators: bool,
    track: Callable[[list[Pair], int], Iterable[Pair]],
) -> Report:
    """`track` wraps each rank's pairs, for a progress bar."""
    dumps = dump.read(a), dump.read(b)
    if dumps[0].keys().isdisjoint(dumps[1]):
        raise UnreadableDump(f"nothing to compare: {a} has ranks {sorted(dumps[0])}, and {b} has {sorted(dumps[1])}")
    report, notes = Report(), Counter[str]()
    found: list[tuple[tuple[int, ...], Finding, bool]] = []
    for rank in sorted(dumps[0].keys() | dumps[1].keys()):
        if not all(rank in each for each in dumps):
            name = "A" if rank in dumps[0] else "B"
            found.append(
                ((-1,), Finding(rank, 0, None, 0, False, "rank", "rank", name, False, [f"only in {name}"]), False)
            )
            continue
        runs = dumps[0][rank], dumps[1][rank]
        for name, run in zip("AB", runs, strict=True):
            if run.cut:
                report.complete = False
                notes[f"Rank {rank} of {name} was cut short ({run.cut}), and is compared as far as it goes."] += 1
        notes["Only one run has operators, so only modules are compared."] += runs[0].operators != runs[1].operators
        pairs, reasons, overrun = align(*runs, operators and all(run.operators for run in runs))
        notes.update(reasons)
        judge, collectives = _Judge(runs, rtol, atol, notes), 0
        for place, pair in enumerate(track(pairs, rank)):
            report.compared += bool(pair.a and pair.b)
            # Ranks are merged by the collectives behind them, so that a fault precedes its arrival on other ranks.
            collectives += pair.call.kind == "collective"
            difference, nan = judge.judge(rank, pair)
            if difference:
                found.append(((pair.call.step, collectives, place), difference, nan))
        if ending := _other_ending(rank, runs, overrun):
            found.append(((ending.step, collectives, len(pairs)), ending, False))
        report.rtol = max(report.rtol, judge.rtol)
        report.largest_accepted = max(report.largest_accepted, judge.largest_accepted)
    if not report.compared and not found:
        raise UnreadableDump(f"nothing to compare: {a} and {b} have no call in common")
    found.sort(key=lambda item: item[0])
    report.differences = [difference for _, difference, _ in found]
    report.first_divergence = next((each for each in report.differences if each.inputs_agree), None)
    report.first_new_nan = next((difference for _, difference, nan in found if nan), None)
    report.notes = list(+notes)
    return report

"""`evaluate`, which runs a job dense and with each setting, seeded alike."""

import contextlib
import inspect
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from .._arguments import as_int
from .._pipelines import models_in
from ..bench.memory import peak_growth
from ..integrations.sparsify import Plan, Report, sparsify
from ..integrations.sparsify.entry import left_as_it_was
from ..integrations.sparsify.report import progress_bar
from ..utils import ParametersInvalid
from .quality import Quality, as_frames, as_tensor, compare, pixel_range
from .result import Evaluation, Row

_SPARSITIES = (0.7, 0.8, 0.9)
_UNRELATED = 0.1  # the difference between two dense runs, over their spread, that rounding does not explain
_MARGIN = 3  # an error of this many times the difference between two dense runs owes it half a decibel
_RESEED = "make any torch.Generator within the job, and reset any state that one run leaves for the next"


class _Run(NamedTuple):
    output: Tensor
    seconds: float
    peak_memory: int | None


@contextlib.contextmanager
def _random_states_kept(accelerator: torch.device | None) -> Iterator[None]:
    states, devices = (random.getstate(), numpy.random.get_state()), range(torch.accelerator.device_count())
    with torch.random.fork_rng(devices if accelerator else [], device_type=(accelerator or torch.device("cpu")).type):
        try:
            yield
        finally:
            random.setstate(states[0])
            numpy.random.set_state(states[1])


class _Runner:
    def __init__(self, job: Callable[[], object], seed: int, runs: int, device: torch.device) -> None:
        self.job, self.seed, self.runs, self.done, self.device = job, seed, runs, 0, device

    def __call__(self, name: str) -> _Run:
        found: list[Any] = []

        def timed() -> None:
            # Nothing may come between the seeds and the job: even importing rich draws a random number.
            for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
                set_seed(self.seed)
            (synchronize := torch.get_device_module(self.device).synchronize)(self.device)
            start, result = time.perf_counter(), self.job()
            synchronize(self.device)
            found.extend([result, time.perf_counter() - start])

        with progress_bar() as progress:
            task = progress.add_task("Evaluating", total=self.runs, completed=self.done, detail=name)
            peak = peak_growth(timed, self.device)
            progress.advance(task)
        self.done += 1
        if not peak:  # an offloaded model's weights do not tell where it runs, but the allocator does
            self.device = torch.device("cpu")
        return _Run(as_tensor(found[0]), found[1], peak)


def _warm_ups(model: Any, settings: list[dict[str, Any]]) -> list[bool]:
    """Checks the settings, and tells which come first of their kind. Another sparsity compiles nothing again."""
    kinds, known = [], list(inspect.signature(sparsify).parameters)[1:]
    for setting in settings:
        if unknown := [name for name in setting if name not in known]:
            raise ParametersInvalid(f"a setting may have only {', '.join(known)}, got {unknown[0]!r}")
        with sparsify(model, **setting):
            # With no block dropped, fewer kernels run.
            drops = setting.get("sparsity") is None or setting["sparsity"] >= 0.3
        kinds.append(repr([drops or setting["sparsity"], sorted((setting | {"sparsity": None}).items())]))
    return [kinds.index(kind) == index for index, kind in enumerate(kinds)]


def _name(setting: dict[str, Any]) -> str:
    shown = {name: f"<{x.saved:.0%} saved>" if isinstance(x, Plan) else x for name, x in setting.items()}
    return ", ".join(f"{name}={value}" for name, value in shown.items()) or "the defaults"


def evaluate(model: Any, job: Callable[[], object], *settings: Mapping[str, Any], seed: int = 0) -> Evaluation:
    """Runs `job` dense and then with each setting, and compares the results, the times and the memory.

    The job runs twice dense, to warm up and to see that it repeats itself. Settings that differ in more than their
    sparsity each get a warm-up run too.

    Args:
        model: As for `sparsify`. It is left as it was, even if the job fails.
        job: Runs the model, and returns a tensor, an array, PIL frames or a diffusers output.
        *settings: Dicts of `sparsify`'s arguments. With none, the sparsities are 0.7, 0.8 and 0.9.
        seed: For torch, NumPy and `random` before each run. Their states are put back afterwards.

    Raises:
        ParametersInvalid: An argument is wrong, or two dense runs gave unrelated results.
    """
    if not callable(job) or job is model:
        raise ParametersInvalid(f"job must be a function, such as lambda: pipeline(prompt), got {type(job).__name__}")
    if (seed := as_int(seed, "seed")) >= 2**32:
        raise ParametersInvalid(f"seed must be less than 2**32, got {seed}")
    if wrong := [x for x in settings if not isinstance(x, Mapping)]:
        raise ParametersInvalid(f'each setting must be a dict, such as {{"sparsity": 0.8}}, got {wrong[0]!r:.80}')
    # A setting is used more than once, which an iterator would not survive.
    given: list[dict[str, Any]]
    given = [{name: list(x) if isinstance(x, Iterator) else x for name, x in each.items()} for each in settings]
    given = given or [{"sparsity": x} for x in _SPARSITIES]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    places = (x.device for part in models_in(model).values() for x in part.parameters())
    device = next((x for x in places if accelerator and x.type == accelerator.type), accelerator or torch.device("cpu"))
    with _random_states_kept(accelerator), left_as_it_was(model):
        warm_ups = _warm_ups(model, given)
        run = _Runner(job, seed, 2 + len(given) + sum(warm_ups), device)
        first = run("warm-up: dense").output
        if not first.isfinite().all():
            raise ParametersInvalid("job must return finite values, but gave NaN or infinity with dense attention")
        dense, bounds = run("dense"), pixel_range(first)
        first, reference = (x if bounds is None else as_frames(x, bounds) for x in (first, dense.output))
        dense, noise = dense._replace(output=reference), compare(first, reference, bounds is not None)
        note = f"Two dense runs differ by a relative error of {noise.error:.2g}" if noise.error else ""
        if note and not (first.float() - reference).square().mean().sqrt() <= _UNRELATED * reference.float().std():
            raise ParametersInvalid(f"job must repeat itself. {note}, so nothing can be compared: {_RESEED}")
        if note:
            note += f", so a setting gets no figure unless its own is {_MARGIN} times that."
            warnings.warn(f"{note} To make them equal, {_RESEED}.", stacklevel=2)
        del first

        def row(name: str, setting: dict[str, Any], own: _Run, quality: Quality, report: Report) -> Row:
            costs = own.seconds, dense.seconds / own.seconds, report.kept, own.peak_memory
            return Row(name, setting, *quality, *costs, report, own.output)

        rows = []
        for setting, warms_up in zip(given, warm_ups, strict=True):
            for label in ["warm-up: "] * warms_up + [""]:
                with sparsify(model, **setting) as sparse:
                    own = run(label + _name(setting))
            own = own if bounds is None else own._replace(output=as_frames(own.output, bounds))
            quality = compare(own.output, reference, bounds is not None)
            is_noise = (quality.error or 0) < _MARGIN * (noise.error or 0)
            rows.append(row(_name(setting), setting, own, Quality() if is_noise else quality, sparse.report()))
    return Evaluation(row("dense", {}, dense, noise, Report(())), tuple(rows), note)

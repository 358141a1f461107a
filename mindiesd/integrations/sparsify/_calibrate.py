"""`calibrate`, which watches one dense run and plans each layer's sparsity."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..._arguments import as_float
from ...utils import ParametersInvalid
from ._attention import Attention
from ._denoiser import sparsified_in
from ._errors import try_sparsities
from ._layer import Layer, count_pairs, pairs_in
from ._modules import has_scheduler, models_in
from ._pieces import Piece
from ._plan import LayerPlan, Plan
from ._report import LOCK
from ._settings import Steps, default_settings
from ._sparsify import Sparsified
from ._steps import UNKNOWN, Step

# Below the first, finding the blocks costs about as much as dropping them saves.
SPARSITIES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97)
_RANGES = 5  # equal parts of the schedule


class _Range:
    """One layer's calls in one part of the schedule. The tensors have an entry for each of SPARSITIES."""

    def __init__(self, worst_errors: Tensor, saved_pairs: Tensor) -> None:
        self.worst_errors, self.saved_pairs = worst_errors, saved_pairs

    def merged(self, other: "_Range") -> "_Range":
        device = other.worst_errors.device
        worst = torch.maximum(self.worst_errors.to(device), other.worst_errors)
        return _Range(worst, self.saved_pairs.to(device) + other.saved_pairs)

    def best(self, max_error: float) -> tuple[float | None, float, float]:
        """The sparsity, its error and the pairs of blocks that it saves."""
        trials = zip(SPARSITIES, self.worst_errors.tolist(), self.saved_pairs.tolist(), strict=True)
        return max((trial for trial in trials if trial[1] <= max_error and trial[2] > 0), default=(None, 0.0, 0.0))


class _Calibration:
    def __init__(self, progress: Any) -> None:
        self.ranges: dict[Layer, dict[int, _Range]] = {}
        self.progress, self.task = progress, progress.add_task("Calibrating", total=None, layer="")

    def observe(self, layer: Layer, step: Step, attention: Attention, pieces: list[Piece]) -> None:
        settings, q = layer.denoiser.settings, attention.query
        trials = (try_sparsities(*x.operands(attention), x.request(attention, settings, 0), SPARSITIES) for x in pieces)
        errors, norms, kept = torch.stack(list(trials)).sum(0).unbind(1)
        found = _Range(torch.where(errors == 0, 0, errors / norms).sqrt(), pairs_in(pieces, q) - kept)
        layer.tally.count_dense(q.shape[2], count_pairs(q.shape, q.shape[2], settings.block_size), "calibration")
        part = 0 if step.total == UNKNOWN else step.number * _RANGES // step.total
        with LOCK:
            ranges = self.ranges.setdefault(layer, {})
            ranges[part] = ranges[part].merged(found) if part in ranges else found
        depth = max(layer.denoiser.depth, len(layer.denoiser.counted))
        done = (layer.denoiser.counted.index(layer) + 1) / depth + (0 if step.total == UNKNOWN else step.number)
        self.progress.update(self.task, total=max(step.total, 1), completed=done, layer=layer.name)

    def plan_for(self, layer: Layer, max_error: float) -> tuple[LayerPlan, float]:
        """Also returns the pairs of blocks that it saves. A range that was not seen follows the nearest that was."""
        best = {part: found.best(max_error) for part, found in self.ranges[layer].items()}
        sparsities = tuple(best[min(best, key=lambda seen: abs(seen - part))][0] for part in range(_RANGES))
        error = math.floor(max(error for _, error, _ in best.values()) * 1e4) / 1e4
        plan = LayerPlan(layer.name, sparsities[:1] if len(set(sparsities)) == 1 else sparsities, error)
        return plan, sum(saved for *_, saved in best.values())


def _progress_bar() -> Any:
    from rich import progress
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[layer]}", markup=False))
    return progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)


def calibrate(
    model: Any,
    run: Callable[[], object],
    max_error: float = 0.1,
    *,
    method: str | None = None,
    block_size: int | None = None,
    min_tokens: int | None = None,
    dense_layers: Iterable[int | str] | None = None,
    dense_steps: Steps | tuple[Steps, Steps] | None = None,
) -> Plan:
    """Calls `run` once, with dense attention, and finds each layer's highest sparsity within an error budget.

    The budget is for each call of each layer. Errors add up through a model, so its output will be further off.

    Args:
        model: As for `sparsify`. It is left as it was.
        run: Does a typical job with the model.
        max_error: The largest `‖sparse - dense‖ / ‖dense‖` of one attention call. A layer that cannot meet it stays
            dense.
        method: This and the other keywords are those of `sparsify`. The plan keeps them.

    Raises:
        ParametersInvalid: An argument is wrong, or `run` called no attention that could be sparse.
    """
    if not callable(run):
        raise ParametersInvalid(f"run must be a function, such as lambda: pipeline(prompt), got {type(run).__name__}")
    max_error = as_float(max_error, "max_error")
    if not 0 <= max_error < math.inf:
        raise ParametersInvalid(f"max_error must be finite and not negative, got {max_error}")
    settings = default_settings(has_scheduler(model)).changed(
        method=method, block_size=block_size, min_tokens=min_tokens, dense_layers=dense_layers, dense_steps=dense_steps
    )
    earlier = [denoiser for part in models_in(model).values() for denoiser in sparsified_in(part)]
    sparse = Sparsified(model, settings, SPARSITIES[0])
    try:
        sparse._runs.warns = False
        with _progress_bar() as progress:
            calibration = _Calibration(progress)
            for denoiser in sparse._denoisers:
                denoiser.observer = calibration
            run()
            progress.update(calibration.task, total=1, completed=1, layer="")
    finally:
        sparse.remove()
        for denoiser in earlier:
            denoiser.install()

    if not calibration.ranges:
        reasons = "; ".join(sparse._reasons())
        cause = f"all of it was dense because of: {reasons}" if reasons else "it called none of this model's"
        raise ParametersInvalid(f"run left no attention to calibrate: {cause}")
    layers, saved = zip(*(calibration.plan_for(layer, max_error) for layer in calibration.ranges), strict=True)
    work = sum(layer.tally.pairs for layer in sparse._layers)
    return Plan(sparse._shapes, settings, max_error, round(sum(saved) / work, 4), layers)

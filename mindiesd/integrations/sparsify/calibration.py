"""`calibrate`, which watches one dense run and plans each layer's sparsity."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..._arguments import as_float
from ..._attention.ranks import of_all_ranks
from ...utils import ParametersInvalid
from .call import AttentionCall
from .entry import Sparsified, default_settings, left_as_it_was
from .estimates import try_sparsities
from .layer import Context, Peers, SparseLayer
from .pieces import Piece
from .plan import LayerPlan, Plan
from .policy import UNKNOWN, Policy, Sizes, Steps
from .report import LOCK, progress_bar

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
        """Returns the sparsity, its error and the pairs of blocks that it saves."""
        trials = zip(SPARSITIES, self.worst_errors.tolist(), self.saved_pairs.tolist(), strict=True)
        return max((trial for trial in trials if trial[1] <= max_error and trial[2] > 0), default=(None, 0.0, 0.0))


class _TrialLayer(SparseLayer):
    """It tries the sparsities on the calls that would be sparse, which then stay dense."""

    def __init__(self, progress: Any, name: str, policy: Policy, peers: Peers) -> None:
        super().__init__(name, policy, peers)
        self.progress, self.ranges = progress, dict[int, _Range]()
        self.sizes: set[tuple[int, int]] = set()

    def attend(
        self, call: AttentionCall, context: Context, pieces: list[Piece], sparsity: float, dense: Callable[[], Any]
    ) -> Any:
        if not context.counts:
            return dense()
        trials, step, sparse = [], context.step, [piece for piece in pieces if piece.is_sparse]
        for piece in sparse:
            (q, k, v), (method, problem) = piece.operands(call), self.problem(call, context, piece, sparsity)
            trials.append(
                try_sparsities(q, k, v, method, problem, self.order(q, k, method, problem, context), SPARSITIES)
            )
        # Ranks that planned apart would disagree on which calls are sparse, and so on their collectives.
        own = torch.nn.functional.pad(torch.stack(trials).sum(0), (0, 1), value=sum(x.pairs(call) for x in sparse))
        errors, norms, kept, pairs = of_all_ranks(own[None, None], context.group).sum((0, 1)).unbind(1)
        found = _Range(torch.where(errors == 0, 0, errors / norms).sqrt(), (pairs - kept) * (own[:, 3] / pairs))
        self.tally.count_dense(call.query.shape, call.key.shape[2], "calibration")
        part = 0 if step.total == UNKNOWN else step.number * _RANGES // step.total
        with LOCK:
            self.sizes.update(x.sizes for x in sparse)
            self.ranges[part] = self.ranges[part].merged(found) if part in self.ranges else found
        order = self.peers.running_order
        done = (order.index(self) + 1) / max(self.peers.depth, len(order)) + (
            0 if step.total == UNKNOWN else step.number
        )
        self.progress.update(self.progress.task_ids[0], total=max(step.total, 1), completed=done, detail=self.name)
        return dense()

    def plan(self, max_error: float) -> tuple[LayerPlan, float]:
        """Also returns the pairs of blocks that it saves. A range that was not seen follows the nearest that was."""
        best = {part: found.best(max_error) for part, found in self.ranges.items()}
        sparsities = tuple(best[min(best, key=lambda seen: abs(seen - part))][0] for part in range(_RANGES))
        error = math.floor(max(error for _, error, _ in best.values()) * 1e4) / 1e4
        sizes = Sizes(*((min(x), max(x)) for x in zip(*self.sizes, strict=True)))
        plan = LayerPlan(self.name, sparsities[:1] if len(set(sparsities)) == 1 else sparsities, error, sizes)
        return plan, sum(saved for *_, saved in best.values())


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
    compensate: bool | None = None,
    precision: str | None = None,
    order_lifetime: int | None = None,
) -> Plan:
    """Calls `run` once, with dense attention, and plans each layer's sparsity within an error budget.

    The budget is for each call of each layer. Errors add up through a model, so its output will be further off.
    The plan serves the sizes that `run` used.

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
    given: dict[str, Any] = {"method": method, "block_size": block_size, "min_tokens": min_tokens}
    given |= {"dense_layers": dense_layers, "dense_steps": dense_steps, "compensate": compensate}
    settings = default_settings(model).changed(**given, precision=precision, order_lifetime=order_lifetime)
    with left_as_it_was(model), progress_bar() as progress:
        # Two ranges make the steps matter, so that they are counted.
        sparse = Sparsified(model, settings, SPARSITIES[:2], functools.partial(_TrialLayer, progress))
        sparse._requests.warns = False
        task = progress.add_task("Calibrating", total=None, detail="")
        run()
        progress.update(task, total=1, completed=1, detail="")

    tried = [layer for layer in sparse._layers_that_ran() if isinstance(layer, _TrialLayer) and layer.ranges]
    if not tried:
        reasons = "; ".join(sparse._requests.reasons())
        cause = f"all of it was dense because of: {reasons}" if reasons else "it called none of this model's"
        raise ParametersInvalid(f"run left no attention to calibrate: {cause}")
    layers, saved = zip(*(layer.plan(max_error) for layer in tried), strict=True)
    work = sum(layer.tally.pairs for layer in sparse._requests.layers)
    return Plan(sparse._shapes, settings, max_error, round(sum(saved) / work, 4), layers)

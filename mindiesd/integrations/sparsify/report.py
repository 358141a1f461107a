"""What became of each layer's calls."""

import io
import itertools
import math
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._attention.tables import count_blocks

LOCK = threading.RLock()  # for all counts, which concurrent requests share
_first_calls = itertools.count()
_NUMBER = re.compile(r"(\d+)")


@dataclass(frozen=True)
class LayerReport:
    name: str
    tokens: int  # the queries of its latest call
    sparse_calls: int
    dense_calls: int
    kept: float  # the share of pairs of blocks that were computed, in sparse and dense calls together
    reason: str | None  # why calls were dense
    error: float | None  # with `measure=True`: the relative error of its sparse calls together
    pairs: int  # of blocks, which dense attention would have computed


@dataclass(frozen=True)
class Report:
    layers: tuple[LayerReport, ...]  # in running order

    @property
    def kept(self) -> float:
        """The share of all attention's pairs of blocks that were computed, with the dense steps and layers."""
        pairs = sum(x.pairs for x in self.layers)
        return sum(x.kept * x.pairs for x in self.layers) / pairs if pairs else 1.0

    @property
    def saved(self) -> float:
        return 1 - self.kept

    def __str__(self) -> str:
        if not self.layers:
            return "No attention has run."
        alike: dict[tuple[Any, ...], list[LayerReport]] = {}
        for x in self.layers:
            key = (x.tokens, x.sparse_calls, x.dense_calls, x.reason or "", *_NUMBER.split(x.name)[::2])
            alike.setdefault(key, []).append(x)
        rows = []
        for key, layers in alike.items():
            kept, errors = [x.kept for x in layers], [x.error for x in layers if x.error is not None]
            rows.append((_folded_name(layers), *key[:3], _span(kept, ".1%"), _span(errors, ".3f"), key[3]))
        lines = [table(("layer", "tokens", "sparse calls", "dense calls", "kept", "error", "dense because of"), rows)]
        if (worst := max(self.layers, key=lambda x: _nan_last(x.error or 0))).error and len(rows) < len(self.layers):
            lines.append(f"The largest error is that of {worst.name}.")
        return "\n".join([*lines, f"In total, {self.saved:.1%} of attention's work was saved."])

    __repr__ = __str__


def _nan_last(x: float) -> float:
    return math.inf if math.isnan(x) else x


def _span(values: list[float], form: str) -> str:
    ends = [format(end(values, key=_nan_last), form) for end in (min, max) if values]
    return " to ".join(dict.fromkeys(ends))


def _folded_name(layers: list[LayerReport]) -> str:
    """Gives a name such as `blocks.{1-3,7}.attn1`."""
    name = ""
    for parts in zip(*(_NUMBER.split(x.name) for x in layers), strict=True):
        if len(set(parts)) == 1:
            name += parts[0]
            continue
        numbers = enumerate(sorted(set(map(int, parts))))
        runs = [[number for _, number in run] for _, run in itertools.groupby(numbers, lambda x: x[1] - x[0])]
        name += "{" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) + "}"
    return name


def progress_bar() -> Any:
    """Its tasks need the field `detail`."""
    from rich import progress
    from rich.console import Console

    detail = progress.TextColumn("{task.fields[detail]:.45}", markup=False)
    columns = (*progress.Progress.get_default_columns()[:3], progress.TimeElapsedColumn(), detail)
    options: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False, "refresh_per_second": 2}
    return progress.Progress(*columns, console=Console(stderr=True), **options)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first and last columns hold words, and the others numbers."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid, text = Table(box=None, pad_edge=False), io.StringIO()
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if 0 < index < len(headings) - 1 else "left")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _outside_transforms(number: Tensor) -> Tensor:
    """A tensor of torch.vmap's must not outlive it, so the mean of what it stands for is kept."""
    plain = torch.func.debug_unwrap(number)
    return plain.float().mean().to(plain.dtype) if plain.dim() else plain


class _Sum:
    """Of tensors, each left on its device until the total is read."""

    def __init__(self) -> None:
        self.parts: dict[torch.device, Tensor] = {}

    def add(self, x: Tensor) -> None:
        self.parts[x.device] = self.parts[x.device] + x if x.device in self.parts else x

    def read(self) -> Tensor | None:
        return torch.stack([x.cpu() for x in self.parts.values()]).sum(0) if self.parts else None


class Tally:
    """One layer's calls."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.order: int | None = None
        self.tokens = self.sparse_calls = self.pairs = self.dense_pairs = 0
        self.reasons: dict[str, int] = {}
        self.sparse_pairs, self.squares = _Sum(), _Sum()

    def _count(self, tokens: int, pairs: int) -> None:
        self.order = next(_first_calls) if self.order is None else self.order
        self.tokens, self.pairs = tokens, self.pairs + pairs

    def count_dense(self, query_shape: Sequence[int], keys: int, reason: str) -> None:
        tokens = query_shape[-2]
        pairs = math.prod(query_shape[:-2]) * count_blocks(tokens, self.block) * count_blocks(keys, self.block)
        with LOCK:
            self._count(tokens, pairs)
            self.reasons[reason] = self.reasons.get(reason, 0) + 1
            self.dense_pairs += pairs

    def count_sparse(self, tokens: int, pairs: int, kept: Iterable[Tensor], squares: Iterable[Tensor]) -> None:
        """Each piece of the call brings the pairs that it kept, and perhaps what `measure` found."""
        with LOCK:
            self._count(tokens, pairs)
            self.sparse_calls += 1
            for count in kept:
                self.sparse_pairs.add(_outside_transforms(count))
            for pair in squares:
                self.squares.add(torch.stack([_outside_transforms(x) for x in pair]))

    def read(self, name: str, measured: bool) -> LayerReport:
        with LOCK:
            sparse_pairs, squares = self.sparse_pairs.read(), self.squares.read()
            kept = self.dense_pairs + (0 if sparse_pairs is None else int(sparse_pairs))
            error = 0.0 if squares is None or squares[0] == 0 else math.sqrt(squares[0] / squares[1])
            return LayerReport(
                name=name,
                tokens=self.tokens,
                sparse_calls=self.sparse_calls,
                dense_calls=sum(self.reasons.values()),
                kept=kept / self.pairs if self.pairs else 1.0,
                reason="; ".join(self.reasons) or None,
                error=error if measured else None,
                pairs=self.pairs,
            )

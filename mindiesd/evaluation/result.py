"""The figures of an evaluation, as a table and as a picture."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._files import replacing
from ..integrations.sparsify import Report
from ..integrations.sparsify.report import table

_COLUMNS = {
    "psnr": ("PSNR", "{0.psnr:.1f} dB"),
    "worst_psnr": ("worst frame", "{0.worst_psnr:.1f} dB (#{0.worst_frame})"),
    "ssim": ("SSIM", "{0.ssim:.4f}"),
    "error": ("relative error", "{0.error:.4f}"),
    "seconds": ("seconds", "{0.seconds:.2f}"),
    "speed_up": ("speed-up", "{0.speed_up:.2f}x"),
    "kept": ("kept", "{0.kept:.1%}"),
}
_GAIN = 4  # of the differences that are drawn


@dataclass(frozen=True, eq=False)
class Row:
    """One run. A figure that does not apply, or that would be false, is None."""

    name: str
    settings: Mapping[str, Any]
    error: float | None  # ‖result - dense‖ / ‖dense‖
    psnr: float | None
    worst_psnr: float | None
    worst_frame: int | None
    ssim: float | None
    seconds: float
    speed_up: float
    kept: float
    peak_memory: int | None  # in bytes, beyond what was held before the run
    report: Report = field(repr=False)
    output: Tensor = field(repr=False)  # latents, or frames as [frames, height, width, channels] from 0 to 1


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` found: `rows` has a `Row` for each setting, and `dense` is one too. It prints as a table."""

    dense: Row
    rows: tuple[Row, ...]
    note: str = ""  # says so if two dense runs differed

    def __str__(self) -> str:
        hidden = ("psnr", "worst_psnr", "ssim") if self.dense.psnr is None else ("error",)
        columns, rows = {name: x for name, x in _COLUMNS.items() if name not in hidden}, []
        for row in (self.dense, *self.rows):
            absent = [*hidden, *list(_COLUMNS)[:4]] if row is self.dense and not self.note else []
            cells = ("" if x in absent or getattr(row, x) is None else columns[x][1].format(row) for x in columns)
            memory = "" if row.peak_memory is None else f"+{row.peak_memory / 2**20:,.0f} MiB"
            rows.append((row.name, *cells, memory))
        headings = ("setting", *(heading for heading, _ in columns.values()), "peak memory")
        return f"{table(headings, rows)}\n{self.note}".rstrip()

    __repr__ = __str__

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the same frames of each run with their differences from dense, and quality against time.

        The frames are the first, the last and the worst. Latents get only the chart. It returns matplotlib's figure,
        which it also saves to `path` if given.
        """
        from matplotlib.figure import Figure

        figure: Any = Figure(figsize=(max(7, 2.6 * (1 + len(self.rows))), 3), layout="constrained")
        chart = figure
        if self.dense.psnr is not None:
            count, height, width, _ = self.dense.output.shape
            worst = min(self.rows, key=lambda row: row.worst_psnr or float("inf")).worst_frame or 0
            frames = sorted({0, count - 1, worst if 0 < worst < count - 1 else count // 2})
            inches = 2 * len(frames) * min(max(height / width, 0.3), 2) * 2.4 + 0.4
            figure.set_figheight(inches + 3)
            pictures, chart = figure.subfigures(2, height_ratios=(inches, 3))
            self._draw_frames(pictures, frames)
        self._draw_chart(chart.add_subplot())
        if path is not None:
            with replacing(path) as partial:
                figure.savefig(partial, format=partial.suffix[1:] or "png", dpi=150)
        return figure

    def _draw_frames(self, figure: Any, frames: list[int]) -> None:
        grid = figure.subplots(
            2 * len(frames), 1 + len(self.rows), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
        )
        for column, row in zip(grid.T, (self.dense, *self.rows), strict=True):
            column[0].set_title(row.name.replace(", ", "\n"), fontsize="medium", parse_math=False)
            for frame, above, below in zip(frames, column[::2], column[1::2], strict=True):
                picture = row.output[frame]
                above.imshow(picture.clamp(0, 1).numpy(), cmap="gray", vmin=0, vmax=1)
                difference = (picture - self.dense.output[frame]).abs().amax(2).numpy()
                drawn = below.imshow(difference, cmap="inferno", vmin=0, vmax=1 / _GAIN)
                if row is self.dense:
                    above.set_ylabel(f"frame {frame}")
                    below.set_ylabel("difference")
        figure.colorbar(drawn, ax=grid[:, -1], shrink=0.3, extend="max", label="difference, as a share of the range")

    def _draw_chart(self, axes: Any) -> None:
        name = "error" if self.dense.psnr is None else "psnr"
        for row in self.rows:
            if getattr(row, name) is not None:
                axes.plot(row.seconds, getattr(row, name), "o", label=row.name.replace("$", r"\$"))
        axes.axvline(self.dense.seconds, color="black", linestyle="--", label="dense")
        axes.margins(0.15)
        axes.set(xlabel="seconds", ylabel="PSNR against dense, dB" if name == "psnr" else "relative error", xlim=0)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

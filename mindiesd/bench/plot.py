"""Draws results: speed-ups as bars, and approximations as error against time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._files import replacing
from .packages import need
from .race import DENSE

Row = dict[str, Any]
_METHODS = {"plain": "RainFusion", "compensated": "RainFusion, compensated"}


def file_types() -> list[str]:
    return list(need("matplotlib.backend_bases", "matplotlib").FigureCanvasBase.get_supported_filetypes())


def _draw_speed_ups(axes: Any, rows: Sequence[Row]) -> None:
    names, labels, position = list(dict.fromkeys(name for row in rows for name in row["peers"])), {}, 0.0
    for row in rows:
        labels[position + (len(row["peers"]) - 1) / 2] = f"{row['operator']}, {row['case']}, {row['dtype']}"
        for name, seconds in row["peers"].items():
            bars = axes.barh(position, seconds / row["seconds"], 0.9, color=f"C{names.index(name)}", label=name)
            axes.bar_label(bars, fmt=" %.2f", fontsize="small")
            position += 1
        position += 0.6
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(list(labels), list(labels.values()))
    axes.set(xlabel="mindiesd's speed-up over each peer", ylim=(position, -1), xmargin=0.1)
    handles, shown = axes.get_legend_handles_labels()
    axes.legend([handles[shown.index(name)] for name in names], names, loc="lower left", bbox_to_anchor=(0, 1), ncols=4)


def _draw_curve(axes: Any, row: Row) -> None:
    for kind in dict.fromkeys(name.split()[0] for name in row["variants"]):
        points = {n.split()[1]: (s * 1e3, row["errors"][n]) for n, s in row["variants"].items() if n.startswith(kind)}
        axes.plot(*zip(*points.values(), strict=True), "o-", label=_METHODS.get(kind, kind))
        for sparsity, point in points.items():
            axes.annotate(sparsity, point, xytext=(4, 4), textcoords="offset points", fontsize="small")
    axes.margins(0.12)
    dense = f"{DENSE}: {row['peers'][DENSE] * 1e3:.0f} ms" if DENSE in row["peers"] else None
    axes.set_title(f"{row['case']}, {row['dtype']}", parse_math=False)  # a clip's name may hold dollar signs
    axes.set(xlabel="ms for all layers", ylabel="relative error", xlim=0, ylim=0)
    axes.legend(title=dense)


def save_plot(rows: Sequence[Row], title: str, path: Path) -> None:
    curves, bars = [row for row in rows if row["errors"]], [row for row in rows if row["peers"] and not row["errors"]]
    heights = [3.2] * -(-len(curves) // 2) + [1 + 0.25 * sum(len(row["peers"]) + 1 for row in bars)] * bool(bars) or [1]
    figure = need("matplotlib.figure", "matplotlib").Figure(figsize=(10, sum(heights) + 0.6), layout="constrained")
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for index, row in enumerate(curves):
        _draw_curve(figure.add_subplot(grid[index // 2, index % 2]), row)
    if bars:
        _draw_speed_ups(figure.add_subplot(grid[-1, :]), bars)
    source = "\nOn encoders (V-JEPA 2 for clips, DINOv2 for images), not on generated video. Points are sparsities."
    figure.suptitle(title + source * bool(curves), fontsize="medium")
    with replacing(path) as partial:
        figure.savefig(partial, dpi=90)

"""A sparsity for each layer, and its file."""

import json
import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...utils import ParametersInvalid
from ._report import table
from ._settings import Settings, Steps

FORMAT, VERSION = "mindiesd plan", 1
MAX_BYTES = 2**24  # a hundred thousand layers


class ModelShape(NamedTuple):
    """Enough to tell one architecture from another."""

    name: str  # in the pipeline
    kind: str
    depth: int
    width: int

    def __str__(self) -> str:
        where = f" as {self.name}" if self.name else ""
        return f"{self.kind} ({self.depth} layers of width {self.width}){where}"


class LayerPlan(NamedTuple):
    name: str
    sparsity: tuple[float | None, ...]  # for equal parts of the schedule; None is dense
    error: float  # the largest that calibration estimated


@dataclass(frozen=True)
class Plan:
    """What `calibrate` found. Layers that it does not list stay dense."""

    models: tuple[ModelShape, ...]
    settings: Settings
    max_error: float
    saved: float  # the share of all attention's pairs of blocks that it would have skipped in the calibration run
    layers: tuple[LayerPlan, ...]

    def __str__(self) -> str:
        rows = [
            (x.name, f"{x.error:.3f}", " ".join("dense" if s is None else f"{s:g}" for s in x.sparsity))
            for x in self.layers
        ]
        return (
            f"{table(('layer', 'error', 'sparsity, from the first steps to the last'), rows)}\n"
            f"Expected to save {self.saved:.0%} of attention's work, with {self.settings.method} attention.\n"
            f"The error budget of {self.max_error:g} is per layer. Errors add up through the model."
        )

    __repr__ = __str__

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws the sparsities by layer and returns matplotlib's figure, which it also saves to `path` if given."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("plotting a plan needs matplotlib: pip install matplotlib") from error
        figure = Figure(figsize=(8, 1.5 + 0.18 * len(self.layers)), layout="constrained")
        axes, parts = figure.add_subplot(), max((len(x.sparsity) for x in self.layers), default=1)
        for part in range(parts):
            sparsities = [x.sparsity[part * len(x.sparsity) // parts] or 0 for x in self.layers]
            axes.plot(sparsities, range(len(sparsities)), "o-", label=f"steps up to {(part + 1) / parts:.0%}")
        axes.set_yticks(range(len(self.layers)), [x.name for x in self.layers], fontsize="small", parse_math=False)
        axes.set(xlabel="sparsity", xlim=(-0.02, 1), ylim=(len(self.layers), -1))
        figure.suptitle(f"Error of at most {self.max_error:g} per layer: {self.saved:.0%} of attention's work saved")
        if parts > 1:
            axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    def check_fits(self, models: tuple[ModelShape, ...], names: Collection[str]) -> None:
        if sorted(models) != sorted(self.models):
            planned, given = (" and ".join(map(str, shapes)) for shapes in (self.models, models))
            raise ParametersInvalid(f"the plan is for another model: it was made for {planned}, but this is {given}")
        for layer in self.layers:
            if layer.name not in names:
                raise ParametersInvalid(f"the plan is for another model: this one has no layer {layer.name!r}")

    def save(self, path: str | os.PathLike[str]) -> None:
        settings = {name: getattr(self.settings, name) for name in _SETTINGS}
        # Editors may write 1.0 as 1, which would turn a share into a count.
        settings["dense_steps"] = [{"share" if isinstance(x, float) else "count": x} for x in self.settings.dense_steps]
        head = {"format": FORMAT, "version": VERSION, "max_error": self.max_error, "saved": self.saved, **settings}
        lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in head.items()]
        for name, records in (("models", self.models), ("layers", self.layers)):
            rows = ",\n".join(f"    {json.dumps(record._asdict())}" for record in records)
            lines.append(f'  "{name}": [\n{rows}\n  ]')
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Raises `ParametersInvalid`, with the cause, for any file that is not a sound plan. It runs no code."""
        if not isinstance(path, (str, os.PathLike)):
            raise ParametersInvalid(f"plan must be a Plan or the path of one, got {type(path).__name__}")
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise ParametersInvalid(f"cannot read the plan {path}: {error}") from None
        if len(data) > MAX_BYTES:
            raise ParametersInvalid(f"{path} is not a plan, which has at most {MAX_BYTES} bytes")
        try:
            fields = json.loads(data, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise ParametersInvalid(f"the plan {path} is damaged, and not valid JSON: {error}") from None
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ParametersInvalid(f'{path} is not a plan: it lacks "format": "{FORMAT}"')
        try:
            version = _whole(fields, "version", least=1)
            if version <= VERSION:
                return _read_plan(fields)
        except ValueError as error:
            raise ParametersInvalid(f"the plan {path} is damaged: {error.args[0]}") from None
        raise ParametersInvalid(
            f"the plan {path} has version {version}, which is newer than the {VERSION} that this mindiesd reads: "
            "upgrade mindiesd, or calibrate again"
        )


_SETTINGS = ("method", "block_size", "min_tokens", "dense_layers", "dense_steps")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} appears twice")
        fields[name] = value
    return fields


def _field(record: Any, name: str, kind: Any, expected: str) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing" + ("" if "format" in str(record) else f" in {record!r:.80}"))
    if not isinstance(record[name], kind) or isinstance(record[name], bool):
        raise ValueError(f"{name!r} must be {expected}, got {record[name]!r:.80}")
    return record[name]


def _number(record: Any, name: str, least: float = 0, most: float = 1e300) -> float:
    value = _field(record, name, (int, float), "a number")
    if not least <= value <= most:
        bounds = f"at least {least} and finite" if most == 1e300 else f"from {least} to {most}"
        raise ValueError(f"{name!r} must be {bounds}, got {value!r:.80}")
    return float(value)


def _whole(record: Any, name: str, least: float = 0) -> int:
    value = _number(record, name, least)
    if value != math.floor(value):
        raise ValueError(f"{name!r} must be a whole number, got {value}")
    return int(value)


def _read_steps(records: list[Any]) -> list[Steps]:
    if len(records) != 2 or not all(isinstance(x, dict) and list(x) in (["share"], ["count"]) for x in records):
        example = json.dumps([{"share": 0.2}, {"count": 0}])
        raise ValueError(f"'dense_steps' must give the first and the last, as in {example}, got {records!r:.80}")
    return [_number(x, "share", most=1) if "share" in x else _whole(x, "count") for x in records]


def _read_layer(record: Any) -> LayerPlan:
    name, parts = _field(record, "name", str, "text"), _field(record, "sparsity", list, "a list, such as [0.8]")
    label = f"the sparsity of {name}"
    if not parts:
        raise ValueError(f"{label} is empty")
    if "dense" in parts:  # as the plan prints
        raise ValueError(f"{label} must say null for dense")
    sparsity = tuple(None if part is None else _number({label: part}, label, most=1) for part in parts)
    return LayerPlan(name, sparsity, _number(record, "error"))


def _read_plan(fields: dict[str, Any]) -> Plan:
    models, layers, dense, steps = (
        _field(fields, name, list, "a list") for name in ("models", "layers", "dense_layers", "dense_steps")
    )
    settings = Settings().changed(
        method=_field(fields, "method", str, "text"),
        block_size=_whole(fields, "block_size"),
        min_tokens=_whole(fields, "min_tokens"),
        dense_layers=[x if isinstance(x, str) else _whole({"dense_layers": x}, "dense_layers", -1e9) for x in dense],
        dense_steps=_read_steps(steps),
    )
    shapes = tuple(
        ModelShape(
            _field(x, "name", str, "text"), _field(x, "kind", str, "text"), _whole(x, "depth"), _whole(x, "width")
        )
        for x in models
    )
    plans = tuple(map(_read_layer, layers))
    if not plans:
        raise ValueError("'layers' is empty")
    _without_repeats([(layer.name, None) for layer in plans])
    return Plan(shapes, settings, _number(fields, "max_error"), _number(fields, "saved", most=1), plans)

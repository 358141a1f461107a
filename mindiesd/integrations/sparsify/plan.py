"""A sparsity for each layer, and its file."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._files import read_json, replacing
from ...utils import ParametersInvalid
from .policy import Settings, Sizes
from .report import table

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
    sizes: Sizes | None = None  # None serves any size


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
        sizes = " or ".join(dict.fromkeys(str(x.sizes or "any size") for x in self.layers))
        return (
            f"{table(('layer', 'error', 'sparsity, from the first steps to the last'), rows)}\n"
            f"Expected to save {self.saved:.0%} of attention's work, with {self.settings.method} attention.\n"
            f"It serves {sizes}.\n"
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
            with replacing(path) as partial:
                figure.savefig(partial, format=partial.suffix[1:] or "png")
        return figure

    def check_fits(self, models: tuple[ModelShape, ...], names: Collection[str]) -> None:
        if not set(self.models) <= set(models):
            planned, given = (" and ".join(map(str, shapes)) for shapes in (self.models, models))
            raise ParametersInvalid(f"the plan is for another model: it was made for {planned}, but this is {given}")
        for layer in self.layers:
            if layer.name not in names:
                raise ParametersInvalid(f"the plan is for another model: this one has no layer {layer.name!r}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. If that fails, an earlier file stays as it was."""
        from .plan_file import FORMAT, VERSION

        settings = self.settings._asdict()
        # Editors may write 1.0 as 1, which would turn a share into a count.
        settings["dense_steps"] = [{"share" if isinstance(x, float) else "count": x} for x in self.settings.dense_steps]
        head = {"format": FORMAT, "version": VERSION, "max_error": self.max_error, "saved": self.saved, **settings}
        lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in head.items()]
        layers = [x._asdict() | {"sizes": x.sizes and x.sizes._asdict()} for x in self.layers]
        for name, records in (("models", [x._asdict() for x in self.models]), ("layers", layers)):
            rows = ",\n".join(f"    {json.dumps(record)}" for record in records)
            lines.append(f'  "{name}": [\n{rows}\n  ]')
        with replacing(path) as partial:
            partial.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Raises `ParametersInvalid`, with the cause, for any file that is not a sound plan. It runs no code."""
        if not isinstance(path, (str, os.PathLike)):
            raise ParametersInvalid(f"plan must be a Plan or the path of one, got {type(path).__name__}")
        from .plan_file import PlanFile  # which loads pydantic

        fields = read_json(path, PlanFile, "the plan", MAX_BYTES)
        fields["dense_steps"] = [x.get("count", x.get("share")) for x in fields["dense_steps"]]
        # Version 1 was calibrated with a new order at every step.
        given = {"order_lifetime": 1} | {name: fields[name] for name in Settings._fields if name in fields}
        try:
            settings = Settings().changed(**given)
        except ParametersInvalid as error:
            raise ParametersInvalid(f"cannot read the plan {path}: {error.args[0]}") from None
        models = (ModelShape(**x) for x in fields["models"])
        layers = (LayerPlan(**x | {"sizes": x.get("sizes") and Sizes(**x["sizes"])}) for x in fields["layers"])
        return Plan(tuple(models), settings, fields["max_error"], fields["saved"], tuple(layers))

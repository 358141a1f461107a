"""`sparsify`, and the handle that it returns."""

import os
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from ..._arguments import as_flag, as_share
from ...utils import ParametersInvalid
from ._denoiser import Denoiser, sparsified_in
from ._families import family_of
from ._layer import Layer
from ._modules import has_scheduler, joined, matches, models_in, modules_to_watch, plainly_attends
from ._plan import ModelShape, Plan
from ._report import Report
from ._runs import Runs
from ._settings import Settings, Steps, default_settings
from ._steps import step
from ._wrapping import wrapping_of


def _parts(target: object) -> Iterator[tuple[str, Module, dict[str, Module]]]:
    """The models with their modules that may attend. One of a known family is a model of its own wherever it is."""
    for name, model in models_in(target).items():
        if isinstance(model, ScriptModule):
            raise ParametersInvalid("model is TorchScript, whose attention cannot be reached: pass the original module")
        rest = dict(modules_to_watch(model))
        known = [(own, x) for own, x in model.named_modules() if family_of(x)]
        for own, part in known:
            modules = {key: x for key, x in modules_to_watch(part) if any(x is y for y in rest.values())}
            rest = {key: x for key, x in rest.items() if not any(x is y for y in modules.values())}
            yield joined(name, own), part, modules
        if not known or any(map(plainly_attends, rest.values())):
            yield name, model, rest


def _shape_of(denoiser: Denoiser) -> ModelShape:
    """Facts that adapters, quantisation and offloading leave as they are."""
    layers = [x for x in denoiser.modules.values() if plainly_attends(x)] or [denoiser.model]
    widths = (getattr(x, "in_features", None) for x in layers[0].modules())
    width = next((width for width in widths if isinstance(width, int)), 0)
    return ModelShape(denoiser.name, type(denoiser.model).__name__.removeprefix("FSDP"), denoiser.depth, width)


class Sparsified:
    """A model or pipeline whose self-attention is sparse, until `remove` or the end of a `with` block."""

    step = staticmethod(step)

    def __init__(self, target: object, settings: Settings, sparsity: float | Plan, measure: bool = False) -> None:
        pipeline, self._runs = target if has_scheduler(target) else None, Runs()
        self._denoisers = [Denoiser(*part, settings, pipeline, self._runs) for part in _parts(target)]
        self._layers: list[Layer] = [layer for x in self._denoisers for layer in x.layers.values()]
        self._shapes, self._measures = tuple(map(_shape_of, self._denoisers)), measure
        names = [name for x in self._denoisers for own, layer in x.layers.items() for name in (own, layer.name)]
        for pattern in settings.dense_layers:
            if isinstance(pattern, str) and not any(matches(name, pattern) for name in names):
                example = f", such as {names[-1]!r}" if names else ""
                raise ParametersInvalid(f"dense_layers has {pattern!r}, which matches no layer's name{example}")
        if isinstance(sparsity, Plan):
            sparsity.check_fits(self._shapes, {layer.name for layer in self._layers})
            planned = {layer.name: layer.sparsity for layer in sparsity.layers}
        for layer in self._layers:
            layer.sparsities = planned.get(layer.name, ()) if isinstance(sparsity, Plan) else (sparsity,)

        replaced = [earlier for model in models_in(target).values() for earlier in sparsified_in(model)]
        watchers = (wrapping_of(part) for x in self._denoisers for part in x.modules.values())
        if any(watcher and watcher.layer and watcher.layer.denoiser not in replaced for watcher in watchers):
            raise ParametersInvalid("model is a part of another that is sparse already: remove that first")

        for earlier in replaced:
            earlier.uninstall()
        for denoiser in self._denoisers:
            denoiser.measures = measure
            denoiser.install()

    def report(self) -> Report:
        """What has happened since `sparsify`, layer by layer. It waits for the device, and works after `remove` too."""
        self._runs.warn_if_over()
        ran = sorted((x for x in self._layers if x.tally.order is not None), key=lambda x: x.tally.order or 0)
        return Report(tuple(layer.tally.read(layer.name, self._measures) for layer in ran))

    def remove(self) -> None:
        """Makes the model dense again, bit for bit."""
        for denoiser in self._denoisers:
            denoiser.uninstall()
        self._runs.warn_if_over(or_left=True)
        if not any(layer.tally.sparse_calls for layer in self._layers) and self._reasons():
            self._runs.warn(self._reasons())

    def _reasons(self) -> list[str]:
        return list(dict.fromkeys(reason for layer in self._layers for reason in layer.tally.reasons))

    def __enter__(self) -> "Sparsified":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._runs.warns &= error is None
        self.remove()


def sparsify(
    model: Any,
    sparsity: float | None = None,
    *,
    method: str | None = None,
    block_size: int | None = None,
    min_tokens: int | None = None,
    dense_layers: Iterable[int | str] | None = None,
    dense_steps: Steps | tuple[Steps, Steps] | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    measure: bool = False,
) -> Sparsified:
    """Makes a model's self-attention block-sparse, in place. A second call replaces the first.

    Key padding is honoured. Cross-attention, causal attention, dropout and any other mask stay exact.

    Args:
        model: A `torch.nn.Module` that calls `scaled_dot_product_attention` or `attention_forward`, or a pipeline, of
            which it takes every denoiser.
        sparsity: The share of key blocks to drop, from 0 to 1. The default is 0.8.
        method: `"clustered"`, the default, or `"rainfusion"`, which needs a model whose grid is known.
        block_size: Tokens per block, 128 by default.
        min_tokens: Shorter attention stays dense, because it would not be faster. The default is 2048.
        dense_layers: Indices of each denoiser's self-attention layers in running order, or patterns of names such as
            `"blocks.1?"`. The default is the first layer.
        dense_steps: How many of the first steps stay dense: a count, or a share if it is a float. A pair gives the
            first and the last steps. The default is 0.2 for a pipeline with a scheduler, and otherwise 0.
        plan: From `calibrate`, or its file. It takes the place of `sparsity` and of the defaults.
        measure: Estimate each call's error for the report, from 128 query rows that are computed exactly.

    Returns:
        A handle with `report()`, `remove()` and `step()`, which is also a context manager.

    Raises:
        ParametersInvalid: An argument is wrong, or the plan does not fit. The model is then left as it was.
    """
    keywords = {"min_tokens": min_tokens, "dense_layers": dense_layers, "dense_steps": dense_steps}
    measure = as_flag(measure, "measure")
    if plan is None:
        settings = default_settings(has_scheduler(model)).changed(method=method, block_size=block_size, **keywords)
        return Sparsified(model, settings, as_share(0.8 if sparsity is None else sparsity, "sparsity"), measure)
    plan = plan if isinstance(plan, Plan) else Plan.load(plan)
    if sparsity is not None:
        raise ParametersInvalid("give either sparsity or plan, which has a sparsity for each layer")
    if plan.settings.changed(method=method, block_size=block_size) != plan.settings:
        raise ParametersInvalid(
            f"the plan holds for method={plan.settings.method!r} and block_size={plan.settings.block_size}: "
            "calibrate again to change them"
        )
    return Sparsified(model, plan.settings.changed(**keywords), plan, measure)

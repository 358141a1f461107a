"""`sparsify`, and the handle that it returns."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from ..._arguments import as_flag, as_share
from ..._pipelines import has_scheduler, is_held_denoiser, models_in
from ..._torch import plain_name
from ...utils import ParametersInvalid
from .layer import SparseLayer
from .models.denoiser import Denoiser
from .models.families import UNKNOWN_FAMILY, family_of
from .models.finding import likely_layers, matches, modules_to_watch, plainly_attends
from .models.requests import Requests
from .models.thread import step
from .models.watcher import install, installed_at, sparsified_in, uninstall
from .plan import ModelShape, Plan
from .policy import Policy, Settings, Steps
from .report import Report


def default_settings(target: object) -> Settings:
    return Settings(dense_steps=(0.2 if has_scheduler(target) else 0, 0))


@contextlib.contextmanager
def left_as_it_was(target: object) -> Iterator[None]:
    """Makes the model dense for a `with` block, and then puts back what an earlier `sparsify` had installed."""
    models = models_in(target).values()
    earlier = [denoiser for model in models for denoiser in sparsified_in(model)]
    try:
        for denoiser in earlier:
            uninstall(denoiser)
        yield
    finally:
        for denoiser in [denoiser for model in models for denoiser in sparsified_in(model)]:
            uninstall(denoiser)
        for denoiser in earlier:
            install(denoiser)


def _parts(target: object) -> Iterator[tuple[str, Module, dict[str, Module]]]:
    """Yields the models with their modules that may attend. One of a known family is a model wherever it is."""
    for name, model in models_in(target).items():
        if isinstance(model, ScriptModule):
            raise ParametersInvalid("model is TorchScript, whose attention cannot be reached: pass the original module")
        rest = dict(modules_to_watch(model))
        known = [(own, x) for own, x in model.named_modules() if family_of(x) is not UNKNOWN_FAMILY]
        known = known or [(own, x) for own, x in model.named_children() if is_held_denoiser(model, own)]
        for own, part in known:
            modules = {key: x for key, x in modules_to_watch(part) if x in rest.values()}
            rest = {key: x for key, x in rest.items() if x not in modules.values()}
            yield plain_name(name, own), part, modules
        if not known or any(map(plainly_attends, rest.values())):
            yield name, model, rest


def _shape_of(name: str, model: Module, modules: dict[str, Module], depth: int) -> ModelShape:
    """Returns facts that adapters, quantisation and offloading leave as they are."""
    widths = (getattr(x, "in_features", None) for x in next(filter(plainly_attends, modules.values()), model).modules())
    width = next((width for width in widths if isinstance(width, int)), 0)
    return ModelShape(name, type(model).__name__.removeprefix("FSDP"), depth, width)


def _undivided_shapes(target: object, denoisers: list[Denoiser]) -> Iterator[ModelShape]:
    """A plan may be from a time when the family of a model within another was not known."""
    for name, model in models_in(target).items():
        if not any(x.model is model for x in denoisers):
            modules = dict(modules_to_watch(model))
            yield _shape_of(name, model, modules, len(likely_layers(modules)))


class Sparsified:
    """A model or pipeline whose self-attention is sparse, until `remove` or the end of a `with` block."""

    step = staticmethod(step)

    def __init__(
        self, target: object, settings: Settings, sparsities: tuple[float, ...] | Plan, make: Callable[..., SparseLayer]
    ) -> None:
        layers, uniform = (sparsities.layers, ()) if isinstance(sparsities, Plan) else ((), sparsities)
        planned, default = (
            {x.name: Policy(settings, x.sparsity, sizes=x.sizes) for x in layers},
            Policy(settings, uniform),
        )
        self._requests = Requests(target if has_scheduler(target) else None, settings)
        self._denoisers = [
            Denoiser(*part, self._requests, lambda name: planned.get(name, default), make) for part in _parts(target)
        ]
        self._requests.layers = [layer for x in self._denoisers for layer in x.layers.values()]
        self._shapes = tuple(_shape_of(x.name, x.model, x.modules, x.peers.depth) for x in self._denoisers)
        names = [own for x in self._denoisers for own in x.modules] + [x.name for x in self._requests.layers]
        for pattern in settings.dense_layers:
            if isinstance(pattern, str) and not any(matches(name, pattern) for name in names):
                example = f", such as {names[-1]!r}" if names else ""
                raise ParametersInvalid(f"dense_layers has {pattern!r}, which matches no layer's name{example}")
        if isinstance(sparsities, Plan):
            shapes = (*self._shapes, *_undivided_shapes(target, self._denoisers))
            sparsities.check_fits(shapes, {layer.name for layer in self._requests.layers})

        replaced = [earlier for model in models_in(target).values() for earlier in sparsified_in(model)]
        if any(installed_at(part) not in (None, *replaced) for x in self._denoisers for part in x.modules.values()):
            raise ParametersInvalid("model is a part of another that is sparse already: remove that first")
        for denoiser in self._denoisers:
            install(denoiser)
        for earlier in replaced:
            uninstall(earlier)

    def _layers_that_ran(self) -> list[SparseLayer]:
        return sorted((x for x in self._requests.layers if x.tally.order is not None), key=lambda x: x.tally.order or 0)

    def report(self) -> Report:
        """Tells what has happened since `sparsify`. It waits for the device, and works after `remove` too."""
        self._requests.warn_if_over(self._requests.current())
        return Report(tuple(layer.tally.read(layer.name, layer.measures) for layer in self._layers_that_ran()))

    def remove(self) -> None:
        """Makes the model dense again, bit for bit. Calls that have begun keep their settings, also in backward."""
        requests, request = self._requests, self._requests.current()
        for denoiser in self._denoisers:
            uninstall(denoiser)
        requests.warn_if_over(request, or_left=True)
        if not any(layer.tally.sparse_calls for layer in requests.layers) and requests.reasons():
            requests.warn()

    def __enter__(self) -> "Sparsified":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._requests.warns &= error is None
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
    compensate: bool | None = None,
    precision: str | None = None,
    order_lifetime: int | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    measure: bool = False,
) -> Sparsified:
    """Makes a model's self-attention block-sparse, in place. A second call replaces the first.

    Key padding is honoured. Cross-attention, causal attention, dropout and any other mask stay exact.

    Args:
        model: A `torch.nn.Module` that attends through PyTorch, mindiesd, diffusers, flash_attn, SageAttention or
            torch_npu. Or any object that holds denoisers, such as a pipeline.
        sparsity: The share of key blocks to drop, from 0 to 1. The default is 0.8.
        method: `"clustered"`, the default, or `"rainfusion"`, which needs a model whose grid is known.
        block_size: Tokens per block, 128 by default.
        min_tokens: Shorter attention stays dense, because it would not be faster. The default is 2048.
        dense_layers: Indices of each denoiser's self-attention layers in running order, or patterns of names such as
            `"blocks.1?"`. The default is the first layer.
        dense_steps: How many of the first steps stay dense: a count, or a share if it is a float. A pair gives the
            first and the last steps. The default is 0.2 for a pipeline with a scheduler, and otherwise 0.
        compensate: With `"rainfusion"`, the dropped blocks take part through their means. Clustered ones always do.
        precision: `"mix"` or `"fp8"` computes the kept blocks in 8 bits. The default, `"bf16"`, rounds nothing.
        order_lifetime: The denoising steps for which clustered attention keeps an order. 1 keeps none.
        plan: From `calibrate`, or its file. It takes the place of `sparsity` and of the defaults. Attention of a size
            that it was not made for stays dense.
        measure: Estimate each call's error for the report, from 256 query rows of each head that are computed exactly.

    Returns:
        A handle with `report()`, `remove()` and `step()`, which is also a context manager.

    Raises:
        ParametersInvalid: An argument is wrong, or the plan does not fit. The model is then left as it was.
    """
    free = {"min_tokens": min_tokens, "dense_layers": dense_layers, "dense_steps": dense_steps}
    fixed: dict[str, Any] = {"method": method, "block_size": block_size, "compensate": compensate}
    fixed |= {"precision": precision, "order_lifetime": order_lifetime}
    make = functools.partial(SparseLayer, measures=as_flag(measure, "measure"))
    if plan is None:
        sparsity = as_share(0.8 if sparsity is None else sparsity, "sparsity")
        return Sparsified(model, default_settings(model).changed(**fixed, **free), (sparsity,), make)
    plan = plan if isinstance(plan, Plan) else Plan.load(plan)
    if sparsity is not None:
        raise ParametersInvalid("give either sparsity or plan, which has a sparsity for each layer")
    for name, value in fixed.items():
        if plan.settings.changed(**{name: value}) != plan.settings:
            held = getattr(plan.settings, name)
            raise ParametersInvalid(f"the plan holds for {name}={held!r}: calibrate again to change it")
    return Sparsified(model, plan.settings.changed(**free), plan, make)

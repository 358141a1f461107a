"""One sparsified model: its layers, and the state of the forward call that each thread is in."""

import fnmatch
import functools
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from ..._torch import autograd_engine, current_autograd_node, tree_leaves
from ...utils import ModelExecError, ParametersInvalid
from ._attention import CROSS, Attention
from ._compiled import enter_directly, write_note
from ._diffusers import ulysses_ranks, whole_image_ids
from ._families import FAMILIES, FAMILY_NAMES, Clues, family_of, patch_size_of, read_layout
from ._forward import Watcher
from ._intercept import outside_the_compiler
from ._layer import Call, Layer, Ticketed
from ._modules import is_cross, joined, likely_layers, matches
from ._pieces import Piece
from ._report import LOCK
from ._runs import Runs
from ._settings import METHODS, Settings
from ._steps import Clock, PerThread, Step

_ATTRIBUTE = "_mindiesd_denoiser"


class Observer(Protocol):
    """Looks at the calls that would be sparse, which then stay dense."""

    def observe(self, layer: Layer, step: Step, attention: Attention, pieces: list[Piece]) -> None: ...


class _InCall(PerThread):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.note: Tensor | None = None  # the same, for compiled blocks


def sparsified_in(model: Module) -> list["Denoiser"]:
    return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]


class Denoiser(Ticketed):
    """Making one changes nothing. `install` does, and cannot fail."""

    def __init__(
        self, name: str, model: Module, modules: dict[str, Module], settings: Settings, pipeline: Any, runs: Runs
    ) -> None:
        """`modules` are those that may call attention, by their names in the model."""
        super().__init__()
        self.name, self.model, self.modules, self.settings, self.runs = name, model, modules, settings, runs
        self.family, self.needs_grid = family_of(model), METHODS[settings.method].needs_grid
        record = None if self.family is None else FAMILIES[self.family]
        if record is None and self.needs_grid:
            raise ParametersInvalid(
                f"method {settings.method!r} needs the grid of the tokens, which is known for {FAMILY_NAMES}, "
                f"but not for {type(model).__name__}: use 'clustered'"
            )
        self.gather = None if record is None else record.gather
        self.patch = (1, 1, 1) if record is None else patch_size_of(model)
        self.clock = Clock(pipeline, any(settings.dense_steps), record is not None and record.timesteps_rise)
        self.local, self.measures = _InCall(), False
        self.traced_note: Tensor | None = None
        self.latest_step = Step()
        self.observer: Observer | None = None
        self.rehearsed: set[Any] = set()
        self.watchers: list[Watcher] = []
        for module in modules.values():
            ulysses_ranks(module)

        # What dense_layers counts. In an unknown model only running it tells, and until then there is a guess.
        if record is None:
            likely = likely_layers(modules)
        else:
            likely = [n for pattern in record.layers for n in modules if fnmatch.fnmatchcase(n, pattern)]
        self.layers: dict[str, Layer] = {}
        for own, module in modules.items():
            exclusion = CROSS if own not in likely and is_cross(own, module) else None
            if record is not None and own not in likely:
                exclusion = exclusion or "attention that is not over the image or video"
            self.layers[own] = Layer(self, joined(name, own) or type(model).__name__, exclusion)
        self.counted = [self.layers[own] for own in likely] if record else []
        self.depth = len(likely)
        self._list_dense_layers(likely)

    def _list_dense_layers(self, likely: list[str]) -> None:
        for entry in self.settings.dense_layers:
            if isinstance(entry, str):
                for own, layer in self.layers.items():
                    layer.is_listed_dense |= matches(own, entry) or matches(layer.name, entry)
            elif -len(likely) <= entry < 0:
                self.layers[likely[entry]].is_listed_dense = True
            elif entry < 0 or entry >= max(1, len(likely)):
                raise ParametersInvalid(
                    f"dense_layers must count within the model's {len(likely)} self-attention layers, got {entry}; "
                    "it also takes their names"
                )

    def has_dense_index(self, layer: Layer) -> bool:
        with LOCK:
            if layer not in self.counted:
                self.counted.append(layer)
            return self.counted.index(layer) in self.settings.dense_layers

    def install(self) -> None:
        for own, module in self.modules.items():
            self.watchers.append(Watcher(module, self.layers[own], self if module is self.model else None))
        if not any(module is self.model for module in self.modules.values()):
            self.watchers.append(Watcher(self.model, None, self))
        vars(self.model)[_ATTRIBUTE] = self

    def uninstall(self) -> None:
        if vars(self.model).get(_ATTRIBUTE) is self:
            del vars(self.model)[_ATTRIBUTE]
        while self.watchers:
            self.watchers.pop().remove()

    def begin(self, clues: Clues, timestep: Tensor | None, request: list[int], trains: bool) -> Call:
        if self.family == "FLUX":
            clues = clues[0], [whole_image_ids(self.model, ids) for ids in clues[1]]
        layout = read_layout(self.family, clues, self.needs_grid)
        step = self.read_step(timestep, request + clues[0], trains)
        if current_autograd_node() is None:
            self.runs.begin_forward(step)
        return Call(step, layout, {})

    def trains(self) -> bool:
        return self.model.training and torch.is_grad_enabled()

    def read_step(self, timestep: Tensor | None, request: list[int], trains: bool) -> Step:
        if current_autograd_node() is None or self.clock.stated() != Step():
            step = self.latest_step = self.clock.read(timestep, request, trains)
            step.is_among(*self.settings.dense_steps)  # which raises if the setting cannot be followed
            return step
        steps_matter = any(self.settings.dense_steps) or any(len(x.sparsities) > 1 for x in self.layers.values())
        if steps_matter and self.latest_step.number > 0:
            raise ModelExecError(
                "gradient checkpointing runs sparse attention again, which cannot tell the step that it belongs to: "
                "checkpoint the blocks within the model's forward, or state the step within the checkpointed function"
            )
        return self.latest_step

    def enter(self, call: Call | None) -> None:
        self.local.call, self.local.note = call, None if call is None else write_note(call)

    def end(self, output: Any) -> None:
        call = self.local.call
        if call is not None and torch.is_grad_enabled():
            # Gradient checkpointing runs the layers again, perhaps after other forward calls.
            for x in tree_leaves([(leaf, getattr(leaf, "__dict__", None)) for leaf in tree_leaves(output)]):
                if isinstance(x, Tensor) and x.grad_fn is not None:
                    x.register_hook(functools.partial(self._resume, call._replace(cuts=None)))
        self.runs.warn_if_over()

    def _resume(self, call: Call, gradient: Tensor) -> None:
        self.enter(call)
        autograd_engine.queue_callback(functools.partial(self.enter, None))

    def current_call(self) -> Call:
        if self.local.call is not None:
            return self.local.call
        self._check_direct_entry()
        return Call(outside_the_compiler(self.read_step)(None, [], self.trains()))

    def current_note(self, exports: bool) -> Tensor | None:
        note = self.local.note if self.traced_note is None else self.traced_note
        if note is not None:
            return note
        self._check_direct_entry()
        return None if exports else enter_directly(self.ticket, self.trains())

    def _check_direct_entry(self) -> None:
        """An unknown model may be entered by any method, because its layers need nothing from `forward`."""
        if self.family is not None:
            raise ModelExecError(
                "sparse attention reads the text and the grid from the model's arguments: "
                "call the model, not one of its blocks, and call sparsify again after replacing its forward"
            )

"""One sparsified model: its layers, and the context that each of its forward calls gives them."""

import dataclasses
import fnmatch
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...._pipelines import TIMESTEP_NAMES, parameter_names
from ...._torch import current_autograd_node, plain_name
from ....utils import ModelExecError, ParametersInvalid
from ..hosts.diffusers import context_parallelism, is_unmodified, ulysses_group, whole_sequence
from ..layer import Context, Peers, SparseLayer
from ..orders import can_be_read
from ..policy import Policy, Step
from .families import NAMES_WITH_GRIDS, UNKNOWN_FAMILY, family_of, read_layout
from .finding import innermost, kind_of, likely_layers, matches, plainly_attends
from .handles import HasHandle
from .requests import Requests
from .text import image_and_text, patching_of, tensors_in, text_names
from .thread import thread

_serials = itertools.count()


class Inputs(NamedTuple):
    """What a forward call's arguments tell. torch.compile passes these fields to an operator."""

    sizes: list[int]  # for the family's reader
    tensors: list[Tensor]  # likewise
    timestep: Tensor | None
    shape: list[int]  # of the latents, which does not change within a generation
    continued: list[Tensor]  # the latents and the text, if orders may be kept
    trains: bool


class Role(NamedTuple):
    """What is known of a module before it runs."""

    kind: str | None  # "self", "cross", "text" for attention that is not over the image or video, or unknown
    must_attend: bool


@dataclasses.dataclass
class ForwardCall:
    denoiser: "Denoiser"
    context: Context
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))
    stated: Step | None = None
    entered: set[Module | None] = dataclasses.field(default_factory=set)  # what a pipeline has called directly

    def repeated(self) -> "ForwardCall":
        """Gradient checkpointing runs the layers again, perhaps after other forward calls."""
        return ForwardCall(self.denoiser, Context(self.context.step, self.context.layout, counts=False))


class Denoiser(HasHandle):
    """Making one changes nothing in the model."""

    def __init__(
        self,
        name: str,
        model: Module,
        modules: dict[str, Module],
        requests: Requests,
        policy_of: Callable[[str], Policy],
        make_layer: Callable[[str, Policy, Peers], SparseLayer],
    ) -> None:
        """`modules` are those that may call attention, by their names in the model."""
        super().__init__()
        self.name, self.model, self.modules, self.requests = name, model, modules, requests
        self.settings, self.family, self.latest = requests.settings, family_of(model), Context()
        self.needs_grid, self.keeps_orders = self.settings.sparse_method().needs_grid, self.settings.keeps_orders
        if self.needs_grid and self.family.reader == "count":
            raise ParametersInvalid(
                f"method {self.settings.method!r} needs the grid of the tokens, which is known for {NAMES_WITH_GRIDS}, "
                f"but not for {type(model).__name__}: use 'clustered', or call register_family"
            )
        self.patching = patching_of(model)
        self.texts = text_names(parameter_names(type(model)), self.family is not UNKNOWN_FAMILY)
        self.traced: Tensor | None = None  # the encoded call, while torch.compile traces the whole model
        for module in modules.values():
            context_parallelism(module)  # which refuses ring attention

        # What dense_layers counts. Unless the family lists them only running tells, and until then there is a guess.
        listed = [own for pattern in self.family.layers for own in modules if fnmatch.fnmatchcase(own, pattern)]
        likely = listed if self.family.layers else likely_layers(modules)
        attending, from_end = innermost([x for x in modules if plainly_attends(modules[x])]), self._from_end(likely)
        self.peers, self.layers, self.roles = Peers(len(likely)), dict[Module, SparseLayer](), dict[Module, Role]()
        for own, module in modules.items():
            full, kind = (
                plain_name(name, own) or type(model).__name__,
                "self" if own in listed else kind_of(own, module),
            )
            patterns = (x for x in self.settings.dense_layers if isinstance(x, str))
            is_dense = own in from_end or any(matches(own, x) or matches(full, x) for x in patterns)
            self.layers[module] = make_layer(full, policy_of(full)._replace(is_listed_dense=is_dense), self.peers)
            is_elsewhere = self.family.layers and own not in listed and kind != "cross"
            self.roles[module] = Role("text" if is_elsewhere else kind, own in attending or own in listed)
        self.peers.running_order += [self.layers[modules[own]] for own in listed]

    def _from_end(self, likely: list[str]) -> list[str]:
        indices = [entry for entry in self.settings.dense_layers if isinstance(entry, int)]
        for entry in indices:
            if not -len(likely) <= entry < max(1, len(likely)):
                raise ParametersInvalid(
                    f"dense_layers must count within the model's {len(likely)} self-attention layers, got {entry}; "
                    "it also takes their names"
                )
        return [likely[entry] for entry in indices if entry < 0]

    def gather(self, arguments: dict[str, Any], is_direct: bool) -> Inputs:
        """torch.compile traces this. With `is_direct` the arguments are not the model's, but one of its modules'."""
        sizes: list[int] = []
        tensors: list[Tensor] = []
        if is_direct and (self.needs_grid or (self.family.layers and self.family.text != "none")):
            raise ModelExecError(
                "sparse attention reads the text and the grid from the model's arguments: "
                "call the model, not one of its blocks, and call sparsify again after replacing its forward"
            )
        if not is_direct and self.family.gather is not None:
            sizes, tensors = self.family.gather(arguments, self.patching[0])
        elif not is_direct:
            sizes = image_and_text(arguments, self.texts, *self.patching)
        timestep = None
        for name in TIMESTEP_NAMES:
            if timestep is None and isinstance(arguments.get(name), (Tensor, int, float)):
                timestep = torch.as_tensor(arguments[name]).detach()
        given = [x for x in tensors_in(list(arguments.values())) if x.is_floating_point()]
        # Caches and guidance change the batch within a generation.
        shape = [*given[0].shape[1:], given[0].element_size(), *sizes] if given else []
        # A checkpoint runs without gradients at first, and its repeat must find the same orders.
        keeps = self.keeps_orders and not torch.is_grad_enabled() and not any(x.requires_grad for x in given)
        # A block's further arguments hold the timestep's modulation, which changes too fast to compare.
        continued = [x for x in given if x.dim() > 2 and x.numel()][: 1 if is_direct else 4] if keeps else []
        trains = self.model.training and torch.is_grad_enabled()
        return Inputs(sizes, [x.detach() for x in tensors], timestep, shape, continued, trains)

    def begin(self, inputs: Inputs, entered: Module | None) -> ForwardCall:
        """`entered` is the module that was called, if not the model. Such calls are one until a module repeats."""
        call = self.requests.current().call
        goes_on = call and call.denoiser is self and entered not in call.entered and call.stated == thread.stated
        if entered is None or not goes_on:
            call = ForwardCall(self, self._context(inputs, entered is not None), stated=thread.stated)
        if call.context.counts:
            call.entered.add(entered)
            self.requests.current().call = call
        return call

    def _context(self, inputs: Inputs, is_direct: bool) -> Context:
        tensors = [whole_sequence(self.model, "img_ids", x, 0) for x in inputs.tensors]
        reader, text = self.family.reader, self.family.text
        layout = None if is_direct else read_layout(reader, text, (inputs.sizes, tensors), self.needs_grid)
        if current_autograd_node() is not None:
            return Context(self._repeated_step(), self.latest.layout if is_direct else layout, counts=False)
        can_read = all(map(can_be_read, tensors_in([inputs.timestep, inputs.continued])))
        has_steps = can_read and not inputs.trains
        request = self.requests.begin_call(inputs.timestep, tuple(inputs.shape), self.family.timesteps_rise, has_steps)
        self.latest = Context(step := request.step or Step(), layout)
        branch = request.orders[self.number].branch_for(step, inputs.continued) if can_read else None
        return Context(step, layout, branch, shares_masks=functools.cache(functools.partial(is_unmodified, self.model)))

    def _repeated_step(self) -> Step:
        if thread.stated is None and self.requests.steps_matter and self.latest.step.number > 0:
            raise ModelExecError(
                "gradient checkpointing runs sparse attention again, which cannot tell the step that it belongs to: "
                "checkpoint the blocks within the model's forward, or state the step within the checkpointed function"
            )
        return thread.stated or self.latest.step


def context_for(module: Module, context: Context) -> Context:
    if (group := ulysses_group(module)) is None:
        return context
    heads = getattr(module, "heads", 0)
    return dataclasses.replace(context, group=group, uneven_heads=heads if heads % group.size() else 0)

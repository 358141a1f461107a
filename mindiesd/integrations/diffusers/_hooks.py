"""The work that is done once per forward call, on the host and outside any compiled graph."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._arguments import as_tensor
from ..._torch import autograd_engine
from ...utils import ParametersInvalid
from ._layout import Layout
from ._models import Model
from ._processors import Forward, check_processor


def _read_together(tensors: dict[str, Tensor]) -> dict[str, list[float]]:
    """Waits once for a device, however many of the tensors it holds."""
    values = {}
    for device in {tensor.device for tensor in tensors.values()}:
        here = {name: tensor.detach().flatten().float() for name, tensor in tensors.items() if tensor.device == device}
        numbers, start = torch.cat(list(here.values())).tolist(), 0
        for name, tensor in here.items():
            values[name] = numbers[start : start + len(tensor)]
            start += len(tensor)
    return values


class StepCounter:
    """Timesteps fall within a generation, and guidance repeats them, so one that rises starts the next generation."""

    def __init__(self) -> None:
        self.step, self.timestep = 0, -torch.inf

    def advance(self, timestep: float) -> int:
        if timestep != self.timestep:
            self.step = self.step + 1 if timestep < self.timestep else 0
        self.timestep = timestep
        return self.step


class ForwardHooks:
    """The hooks are bound methods, so that a deep copy of the model gets hooks and a state of its own."""

    def __init__(self, transformer: Any, model: Model, state: Forward, layers: list[int], dense_steps: int) -> None:
        self.model, self.state, self.sparse_layers, self.dense_steps = model, state, layers, dense_steps
        self.steps = StepCounter()
        self.handles = (
            transformer.register_forward_pre_hook(self.before, with_kwargs=True),
            transformer.register_forward_hook(self.after, always_call=True),
        )

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._check_processors(transformer)
        arguments = self.model.name_arguments(args, kwargs)
        wanted = self.model.values_to_read(arguments)
        if self.dense_steps:
            # With one timestep per token, those of a given image are zero.
            wanted["timestep"] = as_tensor(arguments.get("timestep"), "timestep").float().max()
        values = _read_together(wanted)
        layout = self.model.layout(transformer.config, arguments, values, self.state.options["block_size"])
        dense = self.dense_steps and self.steps.advance(values["timestep"][0]) < self.dense_steps
        self.state.running, self.state.layout = True, None if dense else layout

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, transformer: Any, args: tuple[Any, ...], output: Any) -> None:
        if output is not None and output[0].requires_grad:
            # Gradient checkpointing runs the blocks again, perhaps after other forward calls with other layouts.
            output[0].register_hook(functools.partial(self._resume, self.state.layout))
        self._finish()

    def _resume(self, layout: Layout | None, gradient: Tensor) -> None:
        self.state.running, self.state.layout = True, layout
        autograd_engine.queue_callback(self._finish)

    def _finish(self) -> None:
        self.state.running, self.state.layout = False, None

    def _check_processors(self, transformer: Any) -> None:
        layers = self.model.attention_layers(transformer)
        for index in self.sparse_layers:
            processor = layers[index].processor
            if getattr(processor, "forward_state", None) is not self.state:
                raise ParametersInvalid(
                    f"the attention processor of layer {index} was replaced after enable_rainfusion: "
                    "call enable_rainfusion again, or disable_rainfusion"
                )
            check_processor(processor, index)

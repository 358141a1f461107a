"""The requests that run on one sparsified pipeline or model, one in each thread, and the step that each is at."""

import sys
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ....utils import ParametersInvalid
from ..hosts.diverting import divert
from ..layer import SparseLayer
from ..orders import KeptOrders
from ..policy import UNKNOWN, Settings, Step
from ..steps import StepCounter
from .thread import thread

_MOST_CALLS_PER_STEP = 8  # of a model that is given no timestep, before we conclude that nothing tells its steps
_ADVICE = "pass the pipeline, or call the model within `with sparse.step(index, total):`"
_listening: "weakref.WeakSet[Requests]" = weakref.WeakSet()


class Request:
    """One generation. Nothing in it outlives the next, its thread, or `remove()`."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.counter: StepCounter | None = None
        self.orders: defaultdict[int, KeptOrders] = defaultdict(KeptOrders)  # for each model
        self.step: Step | None = None  # of the latest forward call
        self.call: Any = None  # the latest ForwardCall, where no Python frame holds it
        self.sparse_calls = 0  # of all layers, before it began
        self.is_foreign = False  # whether its scheduler has been stepped before the model was called


class Requests:
    def __init__(self, pipeline: Any, settings: Settings) -> None:
        self.pipeline, self.settings, self.warns = pipeline, settings, True
        self.layers: list[SparseLayer] = []
        self.running: weakref.WeakKeyDictionary[threading.Thread, Request] = weakref.WeakKeyDictionary()
        self.scheduler = getattr(pipeline, "scheduler", None)
        self.stepped: Request | None = None  # the one that the pipeline's own scheduler is running

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model starts afresh, and learns of its scheduler when that is set up."""
        return {name: vars(self)[name] for name in ("settings", "layers")} | {"had_pipeline": self.pipeline is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Requests.__init__(self, () if state["had_pipeline"] else None, state["settings"])
        self.layers = state["layers"]

    @property
    def steps_matter(self) -> bool:
        return any(self.settings.dense_steps) or any(len(layer.policy.sparsities) > 1 for layer in self.layers)

    def listen(self) -> None:
        """Servers give each request a scheduler of its own, so all schedulers tell us when they are used."""
        if self.steps_matter or self.settings.keeps_orders:
            _listening.add(self)
            base = getattr(sys.modules.get("diffusers.schedulers.scheduling_utils"), "SchedulerMixin", None)
            for kind in {type(self.scheduler), *(_subclasses(base) if base else ())}:
                for name, handler in (("set_timesteps", _on_set_up), ("step", _on_step)):
                    divert(getattr(kind, name, None), handler)

    def close(self) -> None:
        _listening.discard(self)
        self.running.clear()
        self.stepped = None

    def current(self) -> Request:
        return self.running.get(threading.current_thread()) or self.restart(self.scheduler)

    def restart(self, scheduler: Any) -> Request:
        request = self.running[threading.current_thread()] = Request(scheduler)
        return request

    def _resumed(self, timestep: Tensor | None) -> Request:
        """A request may go on in another thread, or after another pipeline has run between its steps."""
        own, stepped = self.current(), self.stepped
        # Threads may share a scheduler that keeps no count, each for a request of its own.
        is_free = own.is_foreign if own.scheduler is not self.scheduler else hasattr(own.scheduler, "step_index")
        if stepped and stepped is not own and is_free and stepped.counter and stepped.counter.expects(timestep):
            own = self.running[threading.current_thread()] = stepped
        return own

    def begin_call(self, timestep: Tensor | None, size: Any, timesteps_rise: bool, has_steps: bool) -> Request:
        """Returns the request that a forward call belongs to, with that call's step."""
        if (scheduler := getattr(self.pipeline, "scheduler", None)) is not self.scheduler:
            self.scheduler, self.stepped = scheduler, None
            self.restart(scheduler)
        earlier = request = self._resumed(timestep) if has_steps else self.current()
        if earlier.step is None:
            self.listen()
        step = thread.stated or Step()
        if has_steps and thread.stated is None and self in _listening:
            request.counter = counter = request.counter or StepCounter(request.scheduler, timesteps_rise)
            if (counted := counter.read(timestep, size)) is None:
                request = self.restart(counter.scheduler)
                request.counter = counter = StepCounter(counter.scheduler, timesteps_rise)
                counted = counter.read(timestep, size)
            step = self._checked(counted or Step(), counter, timestep is not None)
        first, last = self.settings.dense_steps
        if step.number != UNKNOWN and step.total == UNKNOWN and (last or (first and isinstance(first, float))):
            self._complain("dense_steps as a share or as last steps needs the number of steps", step.number > 0)
        if earlier.step is None or step.number < earlier.step.number or UNKNOWN in (step.number, earlier.step.number):
            self.warn_if_over(earlier, or_left=True)
            request.sparse_calls = self._sparse_calls()
        request.step = step
        return request

    def _checked(self, step: Step, counter: StepCounter, has_timestep: bool) -> Step:
        may_be_stepped = counter.scheduler is not None and counter.calls <= _MOST_CALLS_PER_STEP
        if has_timestep or counter.is_driven or may_be_stepped:
            return step
        if any(self.settings.dense_steps):
            self._complain("dense_steps needs to know the step, and the model was given no timestep", True)
        return Step()

    def _complain(self, problem: str, is_certain: bool) -> None:
        """A pipeline's dense steps may be our default, which must not stop its run."""
        if self.pipeline is None or thread.stated is not None:
            raise ParametersInvalid(f"{problem}: {_ADVICE}")
        if is_certain:
            warnings.warn(f"dense_steps has no effect from here on. {problem}: {_ADVICE}", stacklevel=1)

    def _sparse_calls(self) -> int:
        return sum(layer.tally.sparse_calls for layer in self.layers)

    def reasons(self) -> list[str]:
        return list(dict.fromkeys(reason for layer in self.layers for reason in list(layer.tally.reasons)))

    def warn_if_over(self, request: Request, or_left: bool = False) -> None:
        """Warns, once, of a run in which nothing was sparse. `or_left` says that no further step will come.

        A run is a generation if the steps are known, and otherwise one forward call. One that was cancelled is let off.
        """
        if request.step is not None and self.warns and self._sparse_calls() == request.sparse_calls:
            number, total = request.step
            is_late = or_left or not request.step.is_among(*self.settings.dense_steps)
            if is_late if total == UNKNOWN else number == total - 1:
                self.warn()

    def warn(self) -> None:
        if self.warns:
            self.warns = False
            cause = "; ".join(self.reasons()) or "a model that calls neither scaled_dot_product_attention nor its kin"
            warnings.warn(f"No attention was sparse in this run, because of: {cause}", stacklevel=1)


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield from (subclass, *_subclasses(subclass))


def _on_set_up(function: Any, original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    for requests in () if torch.compiler.is_dynamo_compiling() else list(_listening):
        requests.warn_if_over(requests.current(), or_left=True)
        requests.restart(scheduler)
        requests.stepped = None if scheduler is requests.scheduler else requests.stepped
    return original(scheduler, *args, **kwargs)


def _on_step(function: Any, original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and type(scheduler).step is function:  # and not through super()
        for requests in list(_listening):
            request = requests.current()
            request.call, request.is_foreign = None, request.counter is None
            if request.counter is not None:
                request.counter.tick(scheduler)
                requests.stepped = request if scheduler is requests.scheduler else requests.stepped
            if request.step is not None and request.step.number == request.step.total - 1:
                request.orders.clear()
    return original(scheduler, *args, **kwargs)

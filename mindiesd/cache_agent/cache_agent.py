"""`CacheAgent` and its two methods of reuse."""

import copy
import functools
import threading
from collections.abc import Callable
from numbers import Number
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch import outside_the_compiler
from ..utils import ModelExecError, ParametersInvalid, logger
from ._continuity import History, floats_to_judge, has_other_ranks, sample_of
from ._position import Position, form_of, is_array
from .cache import CacheConfig, checked


class _Cloning(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _snapshot(value: Any) -> Any:
    """A copy that no later write to `value` reaches, and that keeps gradients."""
    with _Cloning():
        return copy.deepcopy(value)


class CacheAgent:
    """Route every block's call through `apply`. The agent knows block and step by counting the calls.

    Each thread has its own count and results. A new run starts after `steps_count` steps, after a block raises, when a
    block's tensors change their shape, dtype or device, and when a step's input does not continue the last step's.
    """

    def __init__(self, config: CacheConfig) -> None:
        self._config = checked(config)
        self._run = _Run(self._config)

    def reset(self) -> None:
        """Starts a new run in this thread, and frees what is held for it."""
        self._run.reset()

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function`, or stands in for it.

        `dit_block_cache` needs the keyword `hidden_states` and takes `encoder_hidden_states`. They become the first
        positional arguments, and `function` returns their new values in that order.
        """
        if not callable(function):
            raise ParametersInvalid(f"function must be callable, got {type(function).__name__}")
        run, c = self._run, self._config
        never_reuses = c.step_interval == 1 or c.step_start == c.step_end or c.block_start == c.block_end
        if never_reuses or c.step_start >= c.steps_count or c.block_start >= c.blocks_count:
            return function(*args, **kwargs)
        inputs = []
        if c.method == "dit_block_cache":
            if (hidden := kwargs.pop("hidden_states", None)) is None:
                raise ParametersInvalid("dit_block_cache needs the keyword hidden_states")
            inputs = [x for x in (hidden, kwargs.pop("encoder_hidden_states", None)) if x is not None]
        try:
            held = outside_the_compiler(run.recall)(function, inputs, args, kwargs)
            result = held[0] if held else function(*inputs, *args, **kwargs)
            outside_the_compiler(run.record)(result)
        except BaseException:
            run.reset()
            raise
        return result


class _Run(threading.local):
    def __init__(self, config: CacheConfig) -> None:
        self._config, self._position = config, Position(config.blocks_count, config.steps_count)
        self._log_once = functools.cache(logger.info)
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Run, (self._config,)

    def reset(self) -> None:
        self._position.restart()
        self._forget()

    def _forget(self) -> None:
        self._histories: dict[int, History] = {}
        self._results: dict[int, Any] = {}
        self._inputs: list[Any] = []
        self._changes: list[Any] = []
        self._returns_tuple = False

    def _reuses(self, step: int) -> bool:
        c = self._config
        start = max(c.step_start, has_other_ranks())  # ranks cannot judge a run's second input alike
        return start < step <= c.step_end and (step - c.step_start) % c.step_interval != 0

    def _locate(self, function: Callable[..., Any], inputs: list[Any], args: Any, kwargs: dict[str, Any]) -> None:
        position, form = self._position, form_of([inputs, args, [kwargs[name] for name in sorted(kwargs)]])
        if position.is_first_block_again(function):
            self.reset()
        if not position.continues_with(form):
            self._forget()
        block, tensors = position.count.block, floats_to_judge([inputs, kwargs.get("hidden_states"), args, kwargs])
        # An accelerator is waited for once in a step. Within a range of cached blocks, the inputs are not comparable.
        judges_all = self._config.method == "attention_cache" and not has_other_ranks()
        if tensors and (block == 0 or (judges_all and tensors[0].is_cpu)):
            sample = sample_of(tensors[0])
            if block in self._histories and not self._histories[block].continues_with(sample, tensors):
                self._log_once("CacheAgent starts a new run, because an input does not continue the last one")
                block = 0
                self.reset()
                position.continues_with(form)
            self._histories.setdefault(block, History(sample, tensors, block > 0))
        position.note(function)

    def recall(self, function: Callable[..., Any], inputs: list[Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """The result that stands in for this call, if there is one."""
        self._locate(function, inputs, args, kwargs)
        c, step, block = self._config, self._position.count.step, self._position.count.block
        if c.method == "attention_cache":
            return [self._results.pop(block)] if block in self._results else []
        if self._reuses(step) and self._changes and c.block_start <= block < c.block_end:
            if len(inputs) < len(self._changes):
                raise ParametersInvalid("reusing two outputs needs the keyword encoder_hidden_states")
            pairs = zip(inputs, self._changes, strict=False)
            outputs = tuple(x + change if block == c.block_start else x for x, change in pairs)
            return [outputs if self._returns_tuple else outputs[0]]
        if self._reuses(step + 1) and block == c.block_start:
            self._inputs = _snapshot(inputs)  # a block may work in place
        return []

    def record(self, result: Any) -> None:
        if self._config.method == "dit_block_cache":
            self._record_changes(result)
        elif self._reuses(self._position.count.step + 1):
            self._results[self._position.count.block] = _snapshot(result)
        if self._position.advance():
            self.reset()

    def _record_changes(self, result: Any) -> None:
        outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        if len(outputs) not in (1, 2) or not all(is_array(x) or isinstance(x, Number) for x in outputs):
            raise ModelExecError(f"function must return one or two tensors, got {[type(x).__name__ for x in outputs]}")
        if not self._inputs or self._position.count.block != self._config.block_end - 1:
            return
        if len(outputs) > len(self._inputs):
            raise ParametersInvalid("reusing two outputs needs the keyword encoder_hidden_states")
        before, after = ([getattr(x, "shape", ()) for x in side[: len(outputs)]] for side in (self._inputs, outputs))
        if before != after:
            raise ModelExecError(f"the cached blocks must return their inputs' shapes in order, {before}, got {after}")
        self._changes = [new - old for new, old in zip(outputs, self._inputs, strict=False)]
        self._inputs, self._returns_tuple = [], isinstance(result, (tuple, list))

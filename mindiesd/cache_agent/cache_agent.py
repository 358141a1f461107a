"""`CacheAgent` and its two methods of reuse."""

import copy
import dataclasses
from collections.abc import Callable
from numbers import Number
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .._torch import tree_map
from ..utils import ModelExecError, ParametersInvalid
from ._position import Position, form_of, is_array
from .cache import CacheConfig, checked


def _snapshot(value: Any) -> Any:
    """A copy that no later write to `value` reaches. Unlike `copy.deepcopy`, it keeps gradients."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        if isinstance(leaf, SimpleNamespace):
            return SimpleNamespace(**_snapshot(vars(leaf)))
        if dataclasses.is_dataclass(type(leaf)):
            twin = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(twin, field.name, _snapshot(getattr(leaf, field.name)))  # it may be frozen
            return twin
        return copy.copy(leaf) if is_array(leaf) else leaf

    return tree_map(copy_leaf, value)


class CacheAgent:
    """Route every block's call through `apply`. The agent knows block and step by counting the calls.

    It serves one request at a time. A new run starts after `steps_count` steps, after a block raises, and when a
    block's tensors change their shape, dtype or device. Call `reset` if you abandon a run in any other way.
    """

    def __init__(self, config: CacheConfig) -> None:
        self._config = checked(config)
        self.reset()

    def reset(self) -> None:
        """Starts a new run and frees what is held."""
        self._position = Position(self._config.blocks_count, self._config.steps_count)
        self._forget()

    def _forget(self) -> None:
        self._results: dict[int, Any] = {}
        self._inputs: list[Any] = []
        self._changes: list[Any] = []
        self._returns_tuple = False

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function`, or stands in for it.

        `dit_block_cache` needs the keyword `hidden_states` and takes `encoder_hidden_states`. They become the first
        positional arguments, and `function` returns their new values in that order.
        """
        if not callable(function):
            raise ParametersInvalid(f"function must be callable, got {type(function).__name__}")
        c = self._config
        never_reuses = c.step_interval == 1 or c.step_start == c.step_end or c.block_start == c.block_end
        if never_reuses or c.step_start >= c.steps_count or c.block_start >= c.blocks_count:
            return function(*args, **kwargs)
        if c.method == "dit_block_cache" and kwargs.get("hidden_states") is None:
            raise ParametersInvalid("dit_block_cache needs the keyword hidden_states")
        if not self._position.continues_with(form_of([args, [kwargs[name] for name in sorted(kwargs)]])):
            self._forget()
        method = self._apply_attention if c.method == "attention_cache" else self._apply_block
        try:
            result = method(self._position.count.step, self._position.count.block, function, args, kwargs)
        except BaseException:
            self.reset()
            raise
        if self._position.advance():
            self.reset()
        return result

    def _reuses(self, step: int) -> bool:
        c = self._config
        return c.step_start < step <= c.step_end and (step - c.step_start) % c.step_interval != 0

    def _apply_attention(
        self, step: int, block: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = self._results.pop(block) if block in self._results else function(*args, **kwargs)
        if self._reuses(step + 1):
            self._results[block] = _snapshot(result)
        return result

    def _apply_block(
        self, step: int, block: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        hidden, encoder = kwargs.pop("hidden_states"), kwargs.pop("encoder_hidden_states", None)
        inputs = [hidden] if encoder is None else [hidden, encoder]
        first, last = self._config.block_start, self._config.block_end - 1
        if self._reuses(step) and self._changes and first <= block <= last:
            outputs = [x + change if block == first else x for x, change in zip(inputs, self._changes, strict=False)]
            if len(outputs) < len(self._changes):
                raise ParametersInvalid("reusing two outputs needs the keyword encoder_hidden_states")
            return tuple(outputs) if self._returns_tuple else outputs[0]

        if self._reuses(step + 1) and block == first:
            self._inputs = _snapshot(inputs)  # a block may work in place
        result = function(*inputs, *args, **kwargs)
        outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        if len(outputs) not in (1, 2) or not all(is_array(x) or isinstance(x, Number) for x in outputs):
            raise ModelExecError(f"function must return one or two tensors, got {[type(x).__name__ for x in outputs]}")
        if self._inputs and block == last:
            self._record_changes(outputs)
            self._returns_tuple = isinstance(result, (tuple, list))
        return result

    def _record_changes(self, outputs: list[Any]) -> None:
        if len(outputs) > len(self._inputs):
            raise ParametersInvalid("reusing two outputs needs the keyword encoder_hidden_states")
        before, after = ([getattr(x, "shape", ()) for x in side[: len(outputs)]] for side in (self._inputs, outputs))
        if before != after:
            raise ModelExecError(f"the cached blocks must return their inputs' shapes in order, {before}, got {after}")
        self._changes = [new - old for new, old in zip(outputs, self._inputs, strict=False)]
        self._inputs = []

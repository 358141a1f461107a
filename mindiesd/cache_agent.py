"""Reuses results from one denoising step in the next few."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

from torch import Tensor

from .utils import ConfigError, ModelExecError, ParametersInvalid

_NO_END = 10000


@dataclass
class CacheConfig:
    """Steps from `step_start` to `step_end` compute once every `step_interval` steps, and reuse in between.

    `"attention_cache"` reuses each call's result. `"dit_block_cache"` reuses the change that the blocks from
    `block_start` up to `block_end` made together. `blocks_count` calls make a step, and `steps_count` steps a run.
    """

    method: str
    blocks_count: int
    steps_count: int
    step_start: int = 0
    step_interval: int = 1
    step_end: int = _NO_END
    block_start: int = 0
    block_end: int = _NO_END


def _checked(config: CacheConfig) -> CacheConfig:
    if not isinstance(config, CacheConfig):
        raise ConfigError(f"config must be a CacheConfig, got {type(config).__name__}")
    if config.method not in ("attention_cache", "dit_block_cache"):
        raise ConfigError(f"method must be 'attention_cache' or 'dit_block_cache', got {config.method!r}")
    least = {"step_start": 0, "block_start": 0, "step_end": config.step_start, "block_end": config.block_start}
    for field in fields(CacheConfig)[1:]:
        value, minimum = getattr(config, field.name), least.get(field.name, 1)
        if not isinstance(value, Integral) or value < minimum:
            raise ConfigError(f"{field.name} must be an integer of at least {minimum}, got {value!r}")
    if config.method == "dit_block_cache" and config.blocks_count < config.block_end != _NO_END:
        raise ConfigError(f"block_end must be at most blocks_count, {config.blocks_count}, got {config.block_end}")
    return replace(config, block_end=min(config.block_end, config.blocks_count))


class CacheAgent:
    """Route every block's call through `apply`. The agent knows block and step by counting the calls."""

    def __init__(self, config: CacheConfig) -> None:
        self._config = _checked(config)
        self.reset()

    def reset(self) -> None:
        """Starts a new run and frees what is held. It happens by itself after `steps_count` steps."""
        self._calls = 0
        self._results: dict[int, Any] = {}
        self._inputs: list[Tensor] = []
        self._changes: list[Tensor] = []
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
        step, block = divmod(self._calls, c.blocks_count)
        method = self._apply_attention if c.method == "attention_cache" else self._apply_block
        result = method(step, block, function, args, kwargs)
        self._calls += 1
        if self._calls == c.blocks_count * c.steps_count:
            self.reset()
        return result

    def _reuses(self, step: int) -> bool:
        c = self._config
        return c.step_start < step <= c.step_end and (step - c.step_start) % c.step_interval != 0

    def _apply_attention(
        self, step: int, block: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = self._results.pop(block) if self._reuses(step) else function(*args, **kwargs)
        if self._reuses(step + 1):
            self._results[block] = result
        return result

    def _apply_block(
        self, step: int, block: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        hidden, encoder = kwargs.pop("hidden_states", None), kwargs.pop("encoder_hidden_states", None)
        if hidden is None:
            raise ParametersInvalid("dit_block_cache needs the keyword hidden_states")
        inputs = [hidden] if encoder is None else [hidden, encoder]
        first, last = self._config.block_start, self._config.block_end - 1
        if self._reuses(step) and first <= block <= last:
            if len(self._changes) > len(inputs):
                raise ParametersInvalid("reusing two outputs needs the keyword encoder_hidden_states")
            outputs = [x + change if block == first else x for x, change in zip(inputs, self._changes, strict=False)]
            return tuple(outputs) if self._returns_tuple else outputs[0]

        records = self._reuses(step + 1)
        if records and block == first:
            self._inputs = [x.clone() for x in inputs]  # a block may work in place
        result = function(*inputs, *args, **kwargs)
        outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        if len(outputs) not in (1, 2) or not all(isinstance(output, Tensor) for output in outputs):
            raise ModelExecError(f"function must return one or two tensors, got {[type(x).__name__ for x in outputs]}")
        if records and block == last:
            self._record_changes(outputs)
            self._returns_tuple = not isinstance(result, Tensor)
        return result

    def _record_changes(self, outputs: list[Tensor]) -> None:
        if len(outputs) > len(self._inputs):
            raise ParametersInvalid("reusing two outputs needs the keyword encoder_hidden_states")
        before, after = [x.shape for x in self._inputs[: len(outputs)]], [x.shape for x in outputs]
        if before != after:
            raise ModelExecError(f"the cached blocks must return their inputs' shapes in order, {before}, got {after}")
        self._changes = [new - old for new, old in zip(outputs, self._inputs, strict=False)]
        self._inputs = []

"""The settings of a step cache."""

from dataclasses import dataclass, fields, replace
from numbers import Integral

from ..utils import ConfigError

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


def checked(config: CacheConfig) -> CacheConfig:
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

"""A base for modules whose buffers a cast would spoil."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class ExactBuffers(nn.Module):
    """Its buffers follow the model to any device, and keep their dtypes."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def without_casting(x: Tensor) -> Tensor:
            result = fn(x)
            return result if result.dtype == x.dtype or isinstance(x, nn.Parameter) else x.to(result.device)

        return super()._apply(without_casting, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loading would silently truncate a float model's weights to integers."""
        mismatches = [
            f"{prefix}{name} must be {buffer.dtype} because the layer is quantised, got {given.dtype}"
            for name, buffer in self.named_buffers(recurse=False)
            if isinstance(given := state.get(prefix + name), Tensor) and given.dtype != buffer.dtype
        ]
        if mismatches:
            *_, errors = rest
            errors += mismatches
        else:
            super()._load_from_state_dict(state, prefix, *rest)

"""`attend_backward`, the gradient of block-sparse attention. Each device brings its own kernel.

It gives the gradients of the query, the key and the value, from those of the forward pass's `out` and `lse`. With
`has_means`, those two also cover keys that it is not given. Otherwise a device may have left `lse` NaN, unless the
caller `asked_for_lse`.
"""

from typing import Any

from torch import Tensor

from ._registration import register_step


def _fake(grad_out: Tensor, grad_lse: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (query, key, value))


register_step("attend_backward", None, _fake)

"""`attend`, the operator behind every sparse method, and the gradient that it shares with the public ones."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._arguments import call_checked
from .._registry import register_step
from .means import GROUP, Means
from .tables import Blocking, BlockTables

_ops = torch.ops.mindiesd_internal
_MEANS = ("key_means", "value_means", "bias", "slope")


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tables: BlockTables,
    *,
    block: int,
    scale: float,
    means: Means | None = None,
    wants_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attends exactly to the blocks in `tables`, and through `means`, if given, to all the others. Tensors are BNSD.

    Returns the result and its log-sum-exp, which may be used only if `wants_lse` is set.
    """
    stand_ins = means or (None,) * len(Means._fields)
    return call_checked(_ops.attend.default, query, key, value, *tables, *stand_ins, block, GROUP, scale, wants_lse)


def empty_result(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=torch.float32)


def refuse_training(*_: Any) -> NoReturn:
    """The gradient of a GPU's shortcuts. Only a traced graph can bring them tensors that need one."""
    raise RuntimeError("this graph was traced for inference; trace it again with inputs that require gradients")


def _empty_gradients(grad_out: Tensor, grad_lse: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in operands[:3])


def attention_gradients(
    arguments: dict[str, Any],
    grads: Sequence[Tensor],
    tables: BlockTables,
    blocking: Blocking,
    *,
    scale: float,
    asked_for_lse: bool,
    has_means: bool = False,
) -> dict[str, Tensor | None]:
    """For any operator that has `query`, `key` and `value`, and saves its outputs. Each device brings its own kernel.

    With `has_means`, the saved outputs also cover keys that it is not given. Otherwise a device may have left the
    log-sum-exp NaN, unless the caller `asked_for_lse`.
    """
    if torch.is_grad_enabled():
        raise RuntimeError("block-sparse attention has no second derivative, so create_graph=True is not supported")
    (out, lse), (grad_out, grad_lse), names = arguments["outputs"], grads, ("query", "key", "value")
    found = _ops.attend_backward(
        grad_out=grad_out,
        grad_lse=grad_lse.reshape(out.shape[:-1]),
        **{name: arguments[name] for name in names},
        out=out,
        lse=lse.reshape(out.shape[:-1]),
        **tables._asdict(),
        block_shape=blocking.block_shape,
        q_lens=blocking.q_lens,
        kv_lens=blocking.kv_lens,
        scale=scale,
        asked_for_lse=asked_for_lse,
        has_means=has_means,
    )
    return dict(zip(names, found, strict=True))


def gradients(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    """The saved log-sum-exp covers the means too, so the two kinds of key can be differentiated apart."""
    tables, has_means = BlockTables(a["blocks"], a["counts"]), a["key_means"] is not None
    blocking = Blocking(a["query"], a["key"], (a["block"], a["block"]))
    found = attention_gradients(
        a, grads, tables, blocking, scale=a["scale"], asked_for_lse=a["wants_lse"], has_means=has_means
    )
    if has_means:
        names = ("query", "key", "blocks", "counts", *_MEANS, "block", "group", "scale")
        more, *of_means = _ops.means_backward(*grads, *a["outputs"], **{name: a[name] for name in names})
        found |= zip(("query", *_MEANS), (found["query"] + more, *of_means), strict=False)
    return found


register_step("attend", None, empty_result, gradients, saves_outputs=True)
register_step("attend_backward", None, _empty_gradients)
register_step("run_signal_handlers", lambda: None, lambda: None)  # see csrc/ops/interrupt.h

"""The fakes and gradients of the two public attention operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from .._registry import register
from .attend import attention_gradients, empty_result
from .block_scaling import FP8, refuse_gradient
from .tables import Blocking, BlockTables


def _fake_block_sparse(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    out, lse = empty_result(query)
    return out.bfloat16() if query.dtype == FP8 else out, lse.unsqueeze(-1)


def _rainfusion_backward(asked_for_lse: bool, a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    tables = BlockTables(a["select_idx"], a["select_num_idx"])
    blocking = Blocking(a["query"], a["key"], a["blockshape"], a["actual_seq_qlen"], a["actual_seq_kvlen"])
    return attention_gradients(a, grads, tables, blocking, scale=a["scale"], asked_for_lse=asked_for_lse)


def _block_sparse_backward(a: dict[str, Any], grads: Sequence[Tensor]) -> dict[str, Tensor | None]:
    if a["query"].dtype == FP8:
        refuse_gradient()
    tables = BlockTables(a["block_sparse_mask"])
    blocking = Blocking(a["query"], a["key"], a["block_shape"], a["actual_seq_lengths"], a["actual_seq_lengths_kv"])
    return attention_gradients(
        a, grads, tables, blocking, scale=a["scale_value"], asked_for_lse=a["softmax_lse_flag"] == 1
    )


for _name, _fake, _backward in (
    ("rainfusionattention", empty_result, partial(_rainfusion_backward, False)),
    ("rainfusionattention_with_lse", empty_result, partial(_rainfusion_backward, True)),
    ("block_sparse_attention", _fake_block_sparse, _block_sparse_backward),
):
    register(_name, _fake, _backward, autocast_like="scaled_dot_product_attention", saves_outputs=True)

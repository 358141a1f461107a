"""MindIE-SD's laser attention, which is dense attention over padded keys."""

import torch
from torch import Tensor

from .._arguments import call_checked

_ops = torch.ops.mindiesd


def la(
    query: Tensor, key: Tensor, value: Tensor, *, scale_value: float = 1.0, pre_tokens: int = 2147483647
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and **then** the attention of BNSD inputs, both in float32.

    `pre_tokens` is the number of trailing keys that are padding. 0 and the default mean none.
    """
    return call_checked(_ops.la.default, query, key, value, scale_value=scale_value, pre_tokens=pre_tokens)


def la_preprocess(query: Tensor, key: Tensor, value: Tensor, align_len: int = 256) -> tuple[Tensor, Tensor, Tensor]:
    """Turns each BSND input into float16 BNSD, padded with zero tokens to a multiple of `align_len`."""
    return call_checked(_ops.la_preprocess.default, query, key, value, align_len)

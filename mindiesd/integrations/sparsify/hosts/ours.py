"""The operators behind our own `attention_forward` and `attention_forward_varlen`."""

import itertools
from typing import Any

from ..call import AttentionCall
from .host import Arguments, Host, Reading, heads_first, tokens_first_like

_OPERANDS = ("query", "key", "value")


def _call(operands: Any, a: Arguments, segments: Any, is_causal: bool) -> AttentionCall:
    q, k, v = operands
    return AttentionCall(q, k, v, a.get("mask"), a["scale"], segments, "causal attention" if is_causal else None)


def _read_dense(a: Arguments) -> Reading:
    return Reading(_call([a[name] for name in _OPERANDS], a, None, a["causal_offset"] is not None))


def _read_segments(a: Arguments) -> Reading:
    ends = list(itertools.accumulate(a["q_lens"])), list(itertools.accumulate(a["kv_lens"]))
    return Reading(_call([a[name] for name in _OPERANDS], a, ends, a["causal"]))


def _read_packed(a: Arguments) -> Reading:
    operands, ends = [heads_first(a[name]) for name in _OPERANDS], (a["q_offsets"][1:], a["kv_offsets"][1:])
    return Reading(_call(operands, a, ends, a["causal"]), tokens_first_like(a["query"]))


_READERS = {"attend_densely": _read_dense, "attend_segments": _read_segments, "attend_packed": _read_packed}
HOSTS = [Host(f"torch:ops.mindiesd_internal.{name}", read) for name, read in _READERS.items()]

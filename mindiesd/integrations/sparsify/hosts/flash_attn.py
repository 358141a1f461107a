"""FlashAttention 2 and 3, for plain and packed samples."""

import functools
import sys
from typing import Any

from ..call import AttentionCall
from .host import Arguments, Host, Reading, heads_first, tokens_first_like, unsupported_option

_OPERANDS = ("qkv", "q", "kv", "k", "v")
_UNDERSTOOD = (
    *(*_OPERANDS, "softmax_scale", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"),
    *("max_seqlen", "max_seqlen_q", "max_seqlen_k", "deterministic", "num_splits", "pack_gqa", "sm_margin"),
)


def _read(arguments: Arguments) -> Reading:
    given = [(name, arguments[name]) for name in _OPERANDS if name in arguments]
    q, k, v = [x for name, y in given for x in (y.unbind(-3) if len(name) > 1 else [y])]
    offsets: Any = [arguments.get(f"cu_seqlens_{side}", arguments.get("cu_seqlens")) for side in "qk"]
    segments = None if q.dim() == 4 else (offsets[0][1:], offsets[1][1:])
    scale, problem = arguments.get("softmax_scale"), unsupported_option(arguments, _UNDERSTOOD)
    call = AttentionCall(heads_first(q), heads_first(k), heads_first(v), None, scale, segments, problem)
    return Reading(call, tokens_first_like(q))


def _read_3(module: str, arguments: Arguments) -> Reading:
    """Early releases always return the log-sum-exp too, and only a call of one token tells which this is."""
    reading, plain = _read(arguments), sys.modules[module].flash_attn_func
    if "return_attn_probs" in plain.__signature__.parameters or reading.call.obstacle():
        return reading
    token = reading.call.value[:1, :1, :1].detach()
    return reading._replace(others=int(isinstance(plain(token, token, token), tuple)))


_NAMES = [
    f"flash_attn_{varlen}{packing}func" for varlen in ("", "varlen_") for packing in ("", "kvpacked_", "qkvpacked_")
]
_THIRD = ("flash_attn_interface", "flash_attn_3.flash_attn_interface")
HOSTS = [
    *(Host(f"flash_attn:{name}", _read) for name in _NAMES),
    *(Host(f"{module}:{name}", functools.partial(_read_3, module)) for module in _THIRD for name in _NAMES),
]

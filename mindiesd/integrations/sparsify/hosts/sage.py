"""SageAttention's `sageattn`, and the kernels that it chooses among."""

from ..call import AttentionCall
from .host import Arguments, Host, Reading, heads_first, tokens_first_like, unsupported_option

_ROUNDING = ("smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend")
_UNDERSTOOD = ("q", "k", "v", "tensor_layout", "sm_scale", *_ROUNDING)


def _read(arguments: Arguments) -> Reading:
    q, k, v, layout = arguments["q"], arguments["k"], arguments["v"], arguments.get("tensor_layout", "HND")
    problem = unsupported_option(arguments, _UNDERSTOOD) if layout in ("HND", "NHD") else f"the layout {layout}"
    if layout != "NHD":
        return Reading(AttentionCall(q, k, v, None, arguments.get("sm_scale"), None, problem))
    call = AttentionCall(heads_first(q), heads_first(k), heads_first(v), None, arguments.get("sm_scale"), None, problem)
    return Reading(call, tokens_first_like(q))


_KERNELS = ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")
HOSTS = [Host(f"sageattention:{name}", _read) for name in ("sageattn", *(f"sageattn_qk_int8_pv_{x}" for x in _KERNELS))]

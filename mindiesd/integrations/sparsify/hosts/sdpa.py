"""PyTorch's `scaled_dot_product_attention`."""

from ...._arguments import autocast_operands
from ...._torch import PRIVATE_NAMES
from ..call import EXOTIC, MASKED, AttentionCall, is_exotic
from .host import Arguments, Host, Reading, unsupported_option

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def read(arguments: Arguments) -> Reading:
    q, k, v = autocast_operands(arguments["query"], arguments["key"], arguments["value"])
    mask, problem = arguments.get("attn_mask"), unsupported_option(arguments, (*PARAMETERS[:4], *PARAMETERS[6:]))
    if any(is_exotic(x) or x.dim() != q.dim() for x in (q, k, v)) or q.dim() not in (3, 4):
        problem = problem or EXOTIC
    elif q.shape[-3] != k.shape[-3] and not (q.dim() == 4 and arguments.get("enable_gqa")):
        problem = problem or "queries, keys and values of different shapes"
    # PyTorch's CausalBias is a tensor whose values mean nothing, and diffusers also passes a BlockMask.
    elif mask is not None and (hasattr(mask, "variant") or not 2 <= getattr(mask, "ndim", 0) <= q.dim()):
        problem = problem or MASKED
    if problem is not None:
        return Reading(AttentionCall(q, k, v, unsupported=problem))
    mask = None if mask is None else mask[(None,) * (q.dim() - mask.dim())]
    if q.dim() == 4:
        return Reading(AttentionCall(q, k, v, mask, arguments.get("scale")))
    q, k, v, mask = q[:, None], k[:, None], v[:, None], None if mask is None else mask[:, None]
    return Reading(AttentionCall(q, k, v, mask, arguments.get("scale")), lambda out: out[:, 0])


HOSTS = [
    Host(path, read, PARAMETERS) for path in (PRIVATE_NAMES["sdpa"], "torch:ops.aten.scaled_dot_product_attention")
]

"""torch_npu's `npu_fusion_attention` and `npu_fused_infer_attention_score`."""

from torch import Tensor

from ..call import MASKED, AttentionCall
from .host import Arguments, Host, Reading, heads_first, tokens_first_like, unsupported_option

_LAYOUTS = ("BNSD", "BSND", "BSH", "SBH", "TND", "BNSD_BSND")
_WINDOW = ("pre_tockens", "next_tockens", "pre_tokens", "next_tokens")
_NO_WINDOW = 65535  # what Ascend's model code passes; without a mask, CANN ignores the window
_UNDERSTOOD = (
    *("query", "key", "value", "head_num", "num_heads", "num_key_value_heads", "input_layout", "atten_mask", "scale"),
    *("keep_prob", "inner_precise", "gen_mask_parallel", "sync", *_WINDOW),
)


def _as_bnsd(x: Tensor, layout: str, size: int) -> Tensor:
    if layout in ("BSH", "SBH"):
        x = (x if layout == "BSH" else x.transpose(0, 1)).unflatten(2, (-1, size))
    return x if layout.startswith("BNSD") else heads_first(x)


def _restore(out: Tensor, layout: str, query: Tensor) -> Tensor:
    if layout in ("BSH", "SBH"):
        return (out.permute(0, 2, 1, 3) if layout == "BSH" else out.permute(2, 0, 1, 3)).contiguous().flatten(2)
    return out.contiguous() if layout == "BNSD" else tokens_first_like(query)(out)


def _read(arguments: Arguments, heads: int, lengths: tuple[str, str], others: int) -> Reading:
    query, hidden = arguments["query"], arguments.get("atten_mask")
    layout = arguments.get("input_layout", "BSH").upper()
    if layout not in _LAYOUTS or query.dim() != len(layout[:4]):
        return Reading(AttentionCall(query, query, query, unsupported=f"the layout {layout}"))
    q, k, v = (_as_bnsd(arguments[name], layout, query.shape[-1] // heads) for name in ("query", "key", "value"))
    is_packed = layout == "TND" and all(arguments.get(name) is not None for name in lengths)
    problem = unsupported_option(arguments, (*_UNDERSTOOD, *(lengths if is_packed else ())))
    reach = max(q.shape[2], k.shape[2])
    if any(arguments.get(name, reach) < (min(reach, _NO_WINDOW) if hidden is None else reach) for name in _WINDOW):
        problem = "a window"
    if arguments.get("keep_prob", 1.0) != 1:
        problem = "dropout"
    if hidden is not None and hidden.dim() != 4:
        problem = problem or MASKED
    mask = None if hidden is None or problem else hidden.logical_not()
    segments = (arguments[lengths[0]], arguments[lengths[1]]) if is_packed else None
    call = AttentionCall(q, k, v, mask, arguments.get("scale", 1.0), segments, problem)
    return Reading(call, lambda out: _restore(out, layout, query), others)


def _read_training(arguments: Arguments) -> Reading:
    return _read(arguments, arguments["head_num"], ("actual_seq_qlen", "actual_seq_kvlen"), others=6)


def _read_inference(arguments: Arguments) -> Reading:
    return _read(arguments, arguments.get("num_heads", 1), ("actual_seq_lengths", "actual_seq_lengths_kv"), others=1)


HOSTS = [
    Host(f"{module}{name}", read)
    for module in ("torch_npu:", "torch:ops.npu.")
    for name, read in (("npu_fusion_attention", _read_training), ("npu_fused_infer_attention_score", _read_inference))
]

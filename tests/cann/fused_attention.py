"""CANN's flash attention on host tensors, as torch_npu's `npu_fusion_attention` operators present it.

It refuses what CANN refuses, and gives NaN where CANN's result is undefined.
"""

import itertools

import torch

CAUSAL_SIDE, COMPRESSED_ROWS = 2048, 1024
TOP_LEFT, BOTTOM_RIGHT = 2, 3


def require(condition, message):
    if not condition:
        raise RuntimeError(f"stand-in: flash attention: {message}")


def _as_bnsd(x, layout):
    return {"BNSD": x, "BSND": x.transpose(1, 2)}[layout] if x.dim() == 4 else x.transpose(0, 1)[None]


def _from_bnsd(x, layout):
    return (x[0].transpose(0, 1) if layout == "TND" else _as_bnsd(x, layout)).contiguous()


def _segments(q, k, a):
    if a["input_layout"] != "TND":
        return [(slice(None), slice(None))]
    ends = [list(a[name] or []) for name in ("actual_seq_qlen", "actual_seq_kvlen")]
    require(0 < len(ends[0]) == len(ends[1]) <= 2048, "TND needs two lists of up to 2048 lengths")
    require([ends[0][-1], ends[1][-1]] == [q.shape[2], k.shape[2]], "the lengths must be cumulative")
    pairs = list(zip(*([slice(*pair) for pair in itertools.pairwise([0, *each])] for each in ends), strict=True))
    for rows, columns in pairs:
        queries, keys = rows.stop - rows.start, columns.stop - columns.start
        require(queries >= 0 and keys > 0, "a segment has no keys")
        require(a["sparse_mode"] != BOTTOM_RIGHT or queries <= keys, "mode 3 needs as many keys as queries")
    return pairs


def _scores(q, k, a):
    (batch, heads, queries, _), keys, bias, mask = q.shape, k.shape[2], a["pse"], a["atten_mask"]
    scores = q @ k.repeat_interleave(heads // k.shape[1], 1).mT
    if bias is not None:
        shapes = [(batch, heads, queries, keys), (1, heads, queries, keys), (batch, heads, 1, keys)]
        require(bias.shape in shapes and bias.dtype == a["query"].dtype, f"bad pse {bias.dtype} {bias.shape}")
        require(bias.shape[2] <= COMPRESSED_ROWS or queries == keys, "a long pse must be square")
        scores = scores + bias.double().nan_to_num(torch.nan, torch.nan, torch.nan)  # a tile of -inf has no maximum
    scores = scores * a["scale"]
    if mask is None:
        return scores
    require(mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8")
    if a["sparse_mode"] in (TOP_LEFT, BOTTOM_RIGHT):
        triangle = torch.ones(CAUSAL_SIDE, CAUSAL_SIDE, dtype=mask.dtype, device=mask.device).triu(1)
        require(mask.shape == triangle.shape and (mask.is_meta or mask.equal(triangle)), "not the causal mask")
        offset = keys - queries if a["sparse_mode"] == BOTTOM_RIGHT else 0
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(offset + 1)
    else:
        require(a["sparse_mode"] == 0, "that sparse_mode is not imitated")
        require(mask.shape[:-2] in [(batch, heads), (batch, 1), (1, 1), ()], f"bad atten_mask {mask.shape}")
        require(mask.shape[-2:] == (queries, keys), f"bad atten_mask {mask.shape}")
    return scores.masked_fill(mask.bool(), -torch.inf)


def _operands(a):
    layout, operands = a["input_layout"], [a[name] for name in ("query", "key", "value")]
    require(layout in ("BNSD", "BSND", "TND") and a["keep_prob"] == 1, "that variant is not imitated")
    require(all(x.dim() == len(layout) and x.dtype == a["query"].dtype and x.numel() for x in operands), "bad operand")
    q, k, v = (_as_bnsd(x, layout).double() for x in operands)
    require(q.shape[1] == a["head_num"] <= 256 and q.shape[1] % k.shape[1] == 0, "bad head count")
    require(q.shape[0] == k.shape[0] <= 2**21 and k.shape == v.shape, "the operands do not match")
    require(max(q.shape[2], k.shape[2]) <= 2**20 and q.shape[3] == k.shape[3] <= 768, "too large")
    return q, k, v


def _weights(scores, top, total, a):
    weights = (scores - top).exp() / total
    return weights.masked_fill(top == -torch.inf, 0) if a["inner_precise"] == 2 else weights


def forward(**a):
    """The result, and the rows' maxima and sums."""
    (q, k, v), layout, parts = _operands(a), a["input_layout"], []
    for rows, columns in _segments(q, k, a):
        scores = _scores(q[:, :, rows], k[:, :, columns], a)
        top = scores.amax(3, keepdim=True)
        total = (scores - top).exp().sum(3, keepdim=True)
        values = v[:, :, columns].repeat_interleave(q.shape[1] // k.shape[1], 1)
        parts.append((_weights(scores, top, total, a) @ values, top, total))
    out, *statistics = (torch.cat(each, 2) for each in zip(*parts, strict=True))
    statistics = [_from_bnsd(x.float().expand(-1, -1, -1, 8), "TND" if layout == "TND" else "BNSD") for x in statistics]
    return _from_bnsd(out, layout).to(a["query"].dtype), *statistics


def backward(**a):
    """The gradients of the query, the key and the value. CANN computes none for `pse`."""
    a["scale"], layout = a["scale_value"], a["input_layout"]
    q, k, v = _operands(a)
    upstream, out = (_as_bnsd(a[name], layout).double() for name in ("dy", "attention_in"))
    group, parts = q.shape[1] // k.shape[1], []
    for rows, columns in _segments(q, k, a):
        scores, dy = _scores(q[:, :, rows], k[:, :, columns], a), upstream[:, :, rows]
        top = scores.amax(3, keepdim=True)
        weights = _weights(scores, top, (scores - top).exp().sum(3, keepdim=True), a)
        keys, values = (x[:, :, columns].repeat_interleave(group, 1) for x in (k, v))
        slopes = weights * (dy @ values.mT - (dy * out[:, :, rows]).sum(3, keepdim=True)) * a["scale"]
        of_keys = (x.unflatten(1, (-1, group)).sum(2) for x in (slopes.mT @ q[:, :, rows], weights.mT @ dy))
        parts.append((slopes @ keys, *of_keys))
    return tuple(_from_bnsd(torch.cat(each, 2), layout).to(a["query"].dtype) for each in zip(*parts, strict=True))

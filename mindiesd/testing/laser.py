"""The records of laser attention and its preprocessing."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from .record import (
    ATTENTION_KERNELS,
    COMPOSED,
    Arguments,
    Draw,
    Invalid,
    Record,
    Workload,
    both_names,
    sample,
    with_arguments,
    with_edit,
)


def _attention(float_result: bool, a: Arguments, dtype: torch.dtype) -> tuple[Tensor, ...]:
    wide = torch.promote_types(dtype, torch.float32)
    query, keys = a["query"].to(wide), a["key"].shape[2] - a.get("pre_tokens", 0)
    key, value = (
        a[n][:, :, :keys].to(wide).repeat_interleave(query.shape[1] // a[n].shape[1], 1) for n in ("key", "value")
    )
    scores = query @ key.mT * a["scale_value"]
    out = (scores.softmax(-1).to(dtype).to(wide) @ value).to(dtype)
    return tuple(x.to(wide if float_result else dtype) for x in (scores.logsumexp(-1), out))


def _preprocess(a: Arguments, dtype: torch.dtype) -> tuple[Tensor, ...]:
    outputs = []
    for x in (a["query"], a["key"], a["value"]):
        batch, tokens, heads, width = x.shape
        padded = tokens + -tokens % a.get("align_len", 256)
        outputs.append(
            torch.zeros(batch, heads, padded, width, dtype=dtype if dtype == torch.float64 else torch.float16)
        )
        outputs[-1][:, :, :tokens] = x.transpose(1, 2)
    return tuple(outputs)


def _operands(draw: Draw, *shape: int) -> Arguments:
    return {name: draw(*shape) for name in ("query", "key", "value")}


def _expanded(x: Tensor, tokens: int) -> Tensor:
    return x[:, :, :1].expand(-1, -1, tokens, -1)


def _laser(name: str, operator: str, float_result: bool, summary: str) -> Record:
    return Record(
        name,
        (operator,),
        partial(_attention, float_result),
        (
            sample(
                "padded",
                lambda d: {
                    "query": d(1, 2, 40, 128),
                    "key": d(1, 2, 256, 128),
                    "value": d(1, 2, 256, 128),
                    "scale_value": 0.09,
                    "pre_tokens": 100,
                },
            ),
            sample(
                "grouped",
                lambda d: {
                    "query": d(2, 4, 9, 24),
                    "key": d(2, 2, 11, 24),
                    "value": d(2, 2, 11, 24),
                    "scale_value": 0.2,
                    "head_num": 4,
                },
            ),
        ),
        (
            Invalid("mask", lambda a: a | {"atten_mask": a["query"]}, "atten_mask must be None"),
            with_arguments("dropout", "keep_prob must be 1", keep_prob=0.9),
            with_arguments("layout", "input_layout must be 'BNSD'", input_layout="BSND"),
            with_arguments("heads", "head_num must be query's head count", head_num=3),
            with_arguments("all_padding", "pre_tokens counts padded keys", pre_tokens=256),
            with_edit("elements", r"query must have fewer than 2\^34", lambda x: _expanded(x, 2**28), "query"),
            with_edit("scores", r"fewer than 2\^46 scores", lambda x: _expanded(x, 2**24), "query", "key", "value"),
            with_edit("rank", "key must have 4 dimensions", lambda x: x[0], "key"),
            with_edit("value", "value must have key's shape", lambda x: x[:, :, :200], "value"),
        ),
        ops.la,
        summary,
        "`npu_fusion_attention`",
        ATTENTION_KERNELS,
        Workload(
            lambda d, n: _operands(d, 1, n.heads, n.tokens // 4, 128) | {"scale_value": 0.09, "head_num": n.heads},
            lambda q, k, v, scale, heads: (None, F.scaled_dot_product_attention(q, k, v, scale=scale)),
            lambda a: 4 * a["query"].numel() * a["key"].shape[2],
        ),
        rounds_as_input=True,
    )


RECORDS = (
    _laser("la", "mindiesd::la", True, "Dense attention over padded keys, in float32; the result comes second"),
    _laser("la_mindie_sd", "mindie::la_mindie_sd", False, "The same in the query's dtype; only in `mindie::`"),
    Record(
        "la_preprocess",
        both_names("la_preprocess"),
        _preprocess,
        (
            sample("default", lambda d: {"query": d(2, 5, 3, 16), "key": d(2, 256, 3, 16), "value": d(2, 257, 3, 16)}),
            sample("aligned", lambda d: dict.fromkeys(("query", "key", "value"), d(1, 8, 2, 4)) | {"align_len": 4}),
        ),
        (
            with_arguments("alignment", "align_len must be between 1", align_len=0),
            with_edit("batch", "key must have the batch size", lambda x: x[:1], "key"),
        ),
        ops.la_preprocess,
        "BSND to zero-padded float16 BNSD",
        "ATen",
        COMPOSED,
        Workload(
            lambda d, n: _operands(d, 1, n.tokens, n.heads, 128),
            lambda *qkv: [F.pad(x.transpose(1, 2), (0, 0, 0, -x.shape[1] % 256)).half().contiguous() for x in qkv],
        ),
    ),
)

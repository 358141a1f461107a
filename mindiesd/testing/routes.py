"""Records of the calls that the operators' own samples do not reach: attention, its gradients, and quantised layers.

A route has no operator. `wrapper` runs it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import layers
from .._attention.attend_8bit import attend_8bit
from .._attention.tables import BlockTables
from .._cuda import steps as cuda_steps
from . import attention, laser, rotary
from .attention_case import AttentionCase
from .quantized_linear import QUANTIZED_LINEAR
from .record import COMPOSED, Arguments, Draw, Record, Sample, find_operator, sample
from .steps import STEPS, in_float64

# A gradient is rounded at more places than a result, so a route may have this many times an operator's error.
SLACK = 3
_OPERANDS = ("query", "key", "value")


def _route(
    name: str, call: Any, reference: Any, samples: dict[str, Callable[[Draw], Arguments]], **more: Any
) -> Record:
    return Record(
        name, (), reference, tuple(itertools.starmap(sample, samples.items())), (), call, "", "", COMPOSED, None, **more
    )


def _with_gradients(function: Callable[..., Any], **arguments: Any) -> tuple[Tensor, ...]:
    """The results in the query's dtype, and then the operands' gradients."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in _OPERANDS}
    with torch.enable_grad():
        results = [x.to(arguments["query"].dtype) for x in function(**arguments | leaves)]
        draw = Draw(torch.bfloat16)
        upstream = [draw(*x.shape).to(x.dtype).to(x.device) for x in results]
        found = torch.autograd.grad(results, list(leaves.values()), upstream)
    return tuple(x.detach().contiguous() for x in (*results, *found))


def _reference(formula: Callable[..., Any]) -> Callable[[Arguments, torch.dtype], tuple[Tensor, ...]]:
    return lambda a, dtype: formula(**a | {name: a[name].to(dtype) for name in _OPERANDS})


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | float = 0) -> tuple[Tensor]:
    """BSND. The weights are rounded to the operands' dtype, as in fused kernels."""
    wide = torch.promote_types(query.dtype, torch.float32)
    q, k, v = (x.transpose(1, 2).repeat_interleave(query.shape[2] // x.shape[2], 1) for x in (query, key, value))
    scores = ((q @ k.mT).to(wide) * q.shape[3] ** -0.5 + bias).to(wide)
    is_blind = scores.amax(3, keepdim=True) == -torch.inf
    weights = scores.masked_fill(is_blind, 0).softmax(3).masked_fill(is_blind, 0).to(q.dtype)
    return ((weights @ v).transpose(1, 2),)


def _dense(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, causal: bool = False) -> Any:
    bias = torch.ones(query.shape[1], key.shape[1]).tril(0 if causal else key.shape[1]).log()
    if attn_mask is not None:
        bias = bias + (attn_mask if attn_mask.is_floating_point() else attn_mask.float().log())
    return _attend(query, key, value, bias)


def _operands(draw: Draw, queries: int = 70, keys: int = 150, batch: int = 2) -> Arguments:
    return {"query": draw(batch, queries, 4, 32), "key": draw(batch, keys, 2, 32), "value": draw(batch, keys, 2, 32)}


def _bias(draw: Draw, *shape: int) -> Tensor:
    return draw(*shape).masked_fill(draw(*shape) > 0.5, -torch.inf)


_DENSE: dict[str, Callable[[Draw], Arguments]] = {
    "plain": _operands,
    "heads_first": lambda d: {n: x.transpose(1, 2).contiguous().transpose(1, 2) for n, x in _operands(d).items()},
    "causal": lambda d: _operands(d) | {"causal": True},
    "left_padding": lambda d: _operands(d, 20, 1100, 1) | {"attn_mask": torch.arange(1100) > 1050},
    "additive_padding": lambda d: _operands(d, 1100, 30) | {"attn_mask": _bias(d, 2, 1, 1, 30)},
    "mask": lambda d: _operands(d) | {"attn_mask": (d(4, 70, 150) > 0) & (d(70, 1) > -1)},
    "shared_bias": lambda d: _operands(d) | {"attn_mask": _bias(d, 70, 150)},
    "causal_bias_by_head": lambda d: _operands(d) | {"attn_mask": _bias(d, 2, 4, 70, 150), "causal": True},
}


def _packed(query: Tensor, key: Tensor, value: Tensor, offsets: tuple[list[int], list[int]], causal: bool) -> Any:
    rows, columns = ([stop - start for start, stop in itertools.pairwise(each)] for each in offsets)
    blocks = (torch.ones(a, b).tril(b - a if causal else b) for a, b in zip(rows, columns, strict=True))
    return (_attend(query[None], key[None], value[None], torch.block_diag(*blocks).log())[0][0],)


def _varlen(query: Tensor, key: Tensor, value: Tensor, offsets: tuple[list[int], list[int]], causal: bool) -> Any:
    return (layers.attention_forward_varlen(query, key, value, *offsets, causal=causal),)


def _packed_sample(q_offsets: list[int], causal: bool, draw: Draw) -> Arguments:
    operands = {name: x[0] for name, x in _operands(draw).items()}
    return operands | {"offsets": (q_offsets, [0, 20, 27, 150]), "causal": causal}


def _sparse_sample(draw: Draw, **settings: Any) -> Arguments:
    """The 64 keys of each window are equal, so their means lose nothing and the result is that of dense attention."""
    query, value = draw(2, 1, 9 * 64, 2, 64)
    key = draw(1, 9, 1, 2, 64).expand(-1, -1, 64, -1, -1).flatten(1, 2)
    return {"query": query, "key": key, "value": value, "latent_shape_q": (9, 8, 8), "sparsity": 0.6} | settings


def _clustered_sample(draw: Draw) -> Arguments:
    """Tokens are clustered by their queries too, so those of a window are equal as well."""
    arguments = _sparse_sample(draw, sparse_type="clustered")
    return arguments | {"query": arguments["query"][:, ::64].repeat_interleave(64, 1)}


def _dominated_sample(draw: Draw) -> Arguments:
    """Each query all but ignores the other blocks, so dropping them loses nothing."""
    arguments = _sparse_sample(draw, sparse_type="rf_v2", protect_first_frame=False)
    own_block = 20 * torch.eye(64, dtype=draw.dtype)[torch.arange(9 * 64) // 128, None]
    return arguments | {name: arguments[name] / 8 + own_block for name in ("query", "key")}


def _sparse(query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
    return layers.sparse_attention(query, key, value, input_layout="BSND", **settings)


def _representable_sample(draw: Draw) -> Arguments:
    """FP8 holds these operands, their weights and their result exactly, under another scale for each block."""
    unit, position = torch.eye(64, dtype=draw.dtype), torch.arange(512)
    key = 7 * unit[position // 8] * (1 - 2 * (position[:, None] % 2))  # their mean is zero
    value = (4 * draw(2, 64, 2, 64)).round().clamp(-7, 7)[:, position // 8] * (1 + position[:, None, None] // 256)
    query = 28 * unit[draw(2, 150, 4, 64).argmax(3)] * (1 + position[:150, None, None] // 128)
    return {"query": query, "key": key[:, None].expand(value.shape), "value": value}


def _mix_sample(draw: Draw) -> Arguments:
    """8 bits hold these operands exactly, under scales that differ, and their weights are powers of two."""
    unit, position = torch.eye(72, dtype=draw.dtype), torch.arange(300)
    key = unit[position // 2 % 9 * 8] * (1 - 2 * (position[:, None] % 2))  # their mean is zero
    key = key * (1 + (position[:, None] // 64 + torch.arange(2).view(2, 1, 1)) % 2)
    query = unit[8 * draw(1, 4, 150, 9).argmax(3)] * (1 + draw(1, 4, 150, 1, 3).argmax(4))
    value = (8 * draw(1, 2, 300, 72)).round().clamp(-7, 7) * (1 + draw(1, 2, 1, 72, 3).argmax(4))
    mask = (draw(1, 4, 2, 3) > 0) | (torch.arange(3) == 2)
    return {"query": query, "key": key[None], "value": value, "mask": mask}


def _mix(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """With the rounding in its own pass, and in the one that reorders.

    Float16 at best, since tensor cores sum FP8 products in fewer bits than float32 has.
    """
    ops, scale = torch.ops.mindiesd_internal, math.log(2)
    out = attend_8bit(query, key, value, BlockTables(mask), block=128, scale=scale, precision="mix", rotate=False)
    sources = (torch.arange(x.shape[2], dtype=torch.int32, device=x.device).flip(0) for x in (query, key))
    q, _, _, _, _, *codes = ops.reorder_operands(*(x.flip(2) for x in (query, key, value)), *sources, 32, None, True)
    return out.half(), ops.attend_codes(q, *codes, mask, None, key.shape[2], 128, scale)[0].half()


def _exact_mix(a: Arguments, dtype: torch.dtype) -> tuple[Tensor, ...]:
    k, v = (a[name].double().repeat_interleave(2, 1) for name in ("key", "value"))
    kept = a["mask"].repeat_interleave(128, 2).repeat_interleave(128, 3)[:, :, :150, :300]
    weights = (a["query"].double() @ k.mT).exp2() * kept
    out = weights / weights.sum(3, keepdim=True) @ v
    return (out if dtype == torch.float64 else out.to(dtype).half(),) * 2


def _gradient_sample(case: AttentionCase, flag: int, draw: Draw) -> Arguments:
    return case.with_mask(draw.dtype) | {"softmax_lse_flag": flag}


def _block_sparse(function: Callable[[Arguments], Any], **arguments: Any) -> Any:
    return function(arguments)[: 1 + arguments["softmax_lse_flag"]]


_GRADIENT_CASES = {
    "packed": (AttentionCase(q_lens=(130, 40), kv_lens=(200, 129), head_size=128), 0),
    "grouped_with_unused_blocks": (AttentionCase(heads=2, kv_heads=1, density=0.3), 0),
    "log_sum_exp": (AttentionCase(q_lens=(150,), kv_lens=(140,), layout="BNSD", density=1), 1),
}


_PRODUCTS = {step.name: step for step in QUANTIZED_LINEAR}


def _product_sample(name: str, dtype: torch.dtype) -> Arguments:
    return _PRODUCTS[name].make(Draw(dtype)) | {"name": name}


def _exact_product(arguments: Arguments, dtype: torch.dtype) -> tuple[Tensor]:
    tensors = {key: x.double() if x.is_floating_point() else x for key, x in arguments.items() if key != "name"}
    return (_PRODUCTS[arguments["name"]].reference(**tensors).to(dtype),)


(_MEANS_BACKWARD,) = (step for step in STEPS if step.name == "means_backward")


def _means_gradients(**arguments: Any) -> list[Tensor]:
    return [x.to(arguments["query"].dtype) for x in torch.ops.mindiesd_internal.means_backward(**arguments)]


_FUSED = {step.name: step for step in STEPS if step.name in cuda_steps.STEPS and step is not _MEANS_BACKWARD}


def _step_sample(name: str, draw: Draw) -> Arguments:
    return {"like": draw(1), "name": name} | (_FUSED[name].at_a_models_size or _FUSED[name].make)(draw)


def _run_step(like: Tensor, name: str, **arguments: Any) -> list[Tensor]:
    """The step's results, in the dtype of `like`. For float64 they are its reference's."""
    step = _FUSED[name]
    if like.dtype == torch.float64:
        results = step.reference(**in_float64(arguments))
    else:
        arguments |= {written: arguments[written].clone() for written in step.writes}
        results = find_operator(f"mindiesd_internal::{name}")(**arguments)
        results = [arguments[written] for written in step.writes] or step.read(results, arguments)
    results = [results] if isinstance(results, Tensor) else results
    return [x.to(like.dtype if x.is_floating_point() else torch.float32).contiguous() for x in results]


def _one_row(shape: tuple[int, ...], mode: int, dtype: torch.dtype) -> Arguments:
    draw, row = Draw(dtype), (1,) * (len(shape) - 1) + shape[-1:]
    return {"query": draw(*shape), "key": draw(*row), "value": draw(*row), "mode": mode}


ROUTES = (
    _route(
        "attention_forward",
        partial(_with_gradients, lambda **a: (layers.attention_forward(**a),)),
        _reference(partial(_with_gradients, _dense)),
        _DENSE,
    ),
    _route(
        "attention_forward_varlen",
        partial(_with_gradients, _varlen),
        _reference(partial(_with_gradients, _packed)),
        {
            "plain": partial(_packed_sample, [0, 30, 30, 70], False),
            "causal": partial(_packed_sample, [0, 15, 15, 70], True),
            "causal_with_blind_rows": partial(_packed_sample, [0, 30, 35, 70], True),
        },
    ),
    _route(
        "sparse_attention",
        _sparse,
        _reference(lambda query, key, value, **_: _attend(query, key, value)),
        {
            "rf_v2": _dominated_sample,
            "ada_bsa": lambda d: _dominated_sample(d) | {"sparse_type": "ada_bsa", "cdf_threshold": 0.9},
            "compensated": partial(_sparse_sample, sparse_type="rf_v2", compensate=True),
            "clustered": _clustered_sample,
        },
        npu_takes_float32=False,
    ),
    _route(
        "quant_attention",
        partial(layers.quant_attention, layout="BSND"),
        _reference(_attend),
        {"fp8": _representable_sample},
    ),
    dataclasses.replace(
        _route("mix_attention", _mix, _exact_mix, {}),
        samples=(Sample("sparse", lambda dtype: _mix_sample(Draw(dtype)), runs_on_npu=False),),
    ),
    _route(
        "block_sparse_gradients",
        partial(_with_gradients, partial(_block_sparse, lambda a: torch.ops.mindiesd.block_sparse_attention(**a))),
        _reference(
            partial(
                _with_gradients, partial(_block_sparse, lambda a: attention.BLOCK_SPARSE.reference(a, a["query"].dtype))
            )
        ),
        {name: partial(_gradient_sample, *settings) for name, settings in _GRADIENT_CASES.items()},
        npu_takes_float32=False,
    ),
    _route(
        "means_gradients",
        _means_gradients,
        lambda a, dtype: [x.to(dtype) for x in _MEANS_BACKWARD.reference(**in_float64(a))],
        {"with_a_slope": _MEANS_BACKWARD.make},
        npu_takes_float32=False,
    ),
    _route(
        "fused_steps",
        _run_step,
        lambda a, dtype: _run_step(**a | {"like": a["like"].to(dtype)}),
        {name: partial(_step_sample, name) for name in _FUSED},
        npu_takes_float32=False,
    ),
    dataclasses.replace(
        _route(
            "quantized_linear", lambda name, **a: find_operator(f"mindiesd_internal::{name}")(**a), _exact_product, {}
        ),
        samples=tuple(Sample(x.name, partial(_product_sample, x.name), not x.needs_fp8) for x in QUANTIZED_LINEAR),
        npu_takes_float32=False,
    ),
    dataclasses.replace(
        laser.RECORDS[0],
        name="la_gradients",
        operators=(),
        wrapper=partial(_with_gradients, torch.ops.mindiesd.la),
        reference=_reference(partial(_with_gradients, lambda **a: laser.RECORDS[0].reference(a, a["query"].dtype))),
    ),
    dataclasses.replace(
        rotary.RECORDS[0],
        name="rope_with_one_row",
        operators=(),
        wrapper=torch.ops.mindiesd.rope,
        samples=(
            Sample("half", partial(_one_row, (2, 3, 4, 64), 0)),
            Sample("interleaved", partial(_one_row, (2, 3, 4, 64), 1)),
            Sample("packed", partial(_one_row, (5, 3, 64), 0)),
        ),
    ),
)

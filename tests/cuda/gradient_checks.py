"""Checks of the backward kernels, for the interpreter and for a GPU."""

from dataclasses import replace
from typing import NamedTuple

import torch

from mindiesd._attention.attend import attend
from mindiesd._attention.means import GROUP, Means
from mindiesd._attention.tables import BlockTables
from mindiesd.testing.accuracy import assert_accurate
from mindiesd.testing.attention import BLOCK_SPARSE, CASES, RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import Draw, find_operator, to_device
from mindiesd.testing.steps import in_float64

from ..ops.test_gradients import gradients
from .bad_tables import bad_and_clean_tables

OPERANDS = ("query", "key", "value", "grad_out", "grad_lse")
GRADIENT_CASES = CASES | {
    "huge_scores": AttentionCase((140,), (150,), magnitude=3000, density=1),  # with gradients that float16 can hold
    "small_and_steep": AttentionCase((50,), (70,), 1, 1, 32, (40, 40), magnitude=30, scale=-1.0, density=1),
    "wide_and_long_blocks": AttentionCase((70,), (90,), 1, 1, 256, (2**62, 2**62), scale=-0.1, density=1),
    "grouped_heads_in_a_ragged_batch": AttentionCase((70, 130), (200, 40), 6, 2, 24, (48, 80), "BNSD"),
}


def ours(record, arguments, device):
    return gradients(lambda a: find_operator(record.operators[0])(**a), to_device(arguments, device), ())


def compare(found, record, arguments):
    exact = gradients(lambda a: record.reference(a, torch.float64), in_float64(arguments), ())
    plain = gradients(lambda a: record.reference(a, arguments["query"].dtype), arguments, ())
    for results in zip(found, exact, plain, strict=True):
        assert results[0].is_contiguous()
        assert_accurate(*results)


def check_case(name, dtype, device):
    arguments = GRADIENT_CASES[name].with_tables(dtype)
    compare(ours(RAINFUSION, arguments, device), RAINFUSION, arguments)


def check_masks(device):
    arguments = AttentionCase((130, 20), (20, 140), 2, 1).with_mask(torch.float16)
    for given in (arguments, arguments | {"block_sparse_mask": None}):
        compare(ours(BLOCK_SPARSE, given, device), BLOCK_SPARSE, given)


def check_rows_that_need_care_beside_others(device):
    """The first block has a few huge scores. In the second all are so low that a key of zeros would outweigh them."""
    arguments = AttentionCase((300,), (200,), 1, 1, density=1).with_tables(torch.float16)
    arguments["query"][5] *= 3000
    arguments["key"][..., 0], arguments["query"][128:256, :, 0] = 8, -40
    compare(ours(RAINFUSION, arguments, device), RAINFUSION, arguments)


def backward(arguments, grad_out, grad_lse, results=None, **changes):
    out, lse = results or find_operator(RAINFUSION.operators[0])(**arguments)
    query, key, value, *tables = (
        (arguments | changes)[n] for n in ("query", "key", "value", "select_idx", "select_num_idx")
    )
    settings = (arguments[name] for name in ("blockshape", "actual_seq_qlen", "actual_seq_kvlen", "scale"))
    return torch.ops.mindiesd_internal.attend_backward(
        grad_out, grad_lse, query, key, value, out, lse, *tables, *settings, True
    )


def check_bad_entries(dtype, device):
    arguments, bad = bad_and_clean_tables(dtype, 128)
    given = to_device(arguments, device)
    upstream = (
        (torch.arange(x.numel()) * 5 % 7 - 3).view(x.shape) / 4 for x in (given["query"], given["query"][..., 0])
    )
    results = find_operator(RAINFUSION.operators[0])(**given)
    for x in results:  # as the forward kernels leave bad rows; the CPU's would raise
        x[:, 1] = torch.nan
    upstream = next(upstream).to(device, dtype), next(upstream).to(device)
    found = backward(given, *upstream, results, **to_device(bad, device))
    for x in found:
        assert x[:, 1].isnan().all()
        x[:, 1] = 0
    compare(found, RAINFUSION, arguments)


def check_views_give_the_results_of_their_copies(device):
    arguments = to_device(AttentionCase((140,), (140,), 2, 1, 16, density=1).with_tables(torch.float16), device)
    one, memory = torch.ones((), device=device), arguments["query"].flatten()
    upstream = one.half().expand(140, 2, 16), one.expand(140, 2)
    views = {"key": memory.as_strided((140, 1, 16), (3, 0, 7), 1), "value": memory.as_strided((140, 1, 16), (8, 0, 1))}
    copies = {name: view.contiguous() for name, view in views.items()}
    expected = backward(arguments | copies, *(x.contiguous() for x in upstream))
    torch.testing.assert_close(backward(arguments | copies, *upstream, **views), expected, rtol=0, atol=0)


def check_a_nan_stays_in_its_blocks(operand, dtype, device):
    """Blocks attend to themselves, the last to nothing, and each ends in the middle of a tile."""
    arguments = AttentionCase((110,), (110,), 1, 1, 16, (40, 40)).with_tables(dtype)
    arguments |= {"select_idx": torch.arange(3).view(3, 1, 1), "select_num_idx": torch.tensor([[1], [1], [0]])}
    arguments |= {"grad_out": torch.ones(110, 1, 16, dtype=dtype), "grad_lse": torch.ones(110, 1)}
    arguments[operand][[40, 80]] = torch.nan
    given = to_device(arguments, device)
    found = backward(given, given.pop("grad_out"), given.pop("grad_lse"))
    assert all(x[:40].isfinite().all() and not x[80:].any() for x in found)
    assert found[0][40].isnan().all() and found[1][40:80].isnan().all()


def check_huge_scores_beside_means(device):
    """The means have no weight here, and the saved log-sum-exp is too coarse to say so."""
    arguments = replace(CASES["even_batch"], q_lens=(128,), kv_lens=(128,), density=1, magnitude=3000)
    arguments = to_device(arguments.with_mask(torch.float16), device)
    out, lse = find_operator(BLOCK_SPARSE.operators[0])(**arguments)
    tensors = (out, torch.zeros_like(lse[..., 0]), *(arguments[n] for n in ("query", "key", "value")), out, lse[..., 0])
    settings = (None, None, [128, 128], None, None, arguments["scale_value"], False)
    alone, beside = (torch.ops.mindiesd_internal.attend_backward(*tensors, *settings, means) for means in (False, True))
    torch.testing.assert_close(beside, alone)


SINGLE_CHECKS = (
    check_masks,
    check_rows_that_need_care_beside_others,
    check_views_give_the_results_of_their_copies,
    check_huge_scores_beside_means,
)


class MeansCase(NamedTuple):
    queries: int
    keys: int
    block: int
    size: int = 16
    batch: int = 1
    heads: tuple = (1, 1)
    scale: float = 0.2
    has_slope: bool = True


MEANS_CASES = {
    "grouped_heads_in_a_batch": MeansCase(50, 100, 45, 40, batch=2, heads=(4, 2)),
    "more_groups_than_a_tile": MeansCase(20, 480, 7, scale=-0.3, has_slope=False),
    "more_queries_than_all_parts_take_at_once": MeansCase(300, 140, 128),
    "wide_heads": MeansCase(40, 70, 32, 256, scale=0.05),
    "huge_scores": MeansCase(40, 100, 32, scale=1e6),
    "one_huge_block": MeansCase(40, 70, 2**62),
}


def check_means(name, dtype, device):
    """The gradients of the operands and of every part of the means, through both results."""
    case, draw = MEANS_CASES[name], Draw(dtype)
    case = case._replace(scale=min(case.scale, torch.finfo(dtype).max / 100))  # the gradients must be finite
    (heads, key_heads), q_blocks, k_blocks = case.heads, torch.arange(case.queries), torch.arange(case.keys)
    q_blocks, g_blocks, k_blocks = (
        x // case.block for x in (q_blocks, k_blocks[k_blocks % case.block % GROUP == 0], k_blocks)
    )
    kept = draw(case.batch, heads, int(q_blocks[-1]) + 1, int(k_blocks[-1]) + 1) > 0.5
    kept[..., 0] = True
    shared = (case.batch, key_heads)
    arguments = {
        "query": draw(case.batch, case.queries, heads, case.size).transpose(1, 2),
        **{name: draw(*shared, case.keys, case.size) for name in ("key", "value")},
        **{name: draw(*shared, case.size, len(g_blocks)).mT for name in ("keys", "values")},
        "bias": draw(*shared, len(g_blocks), dtype=torch.float32) + 2,
    }
    if case.has_slope:
        arguments["slope"] = (draw(*shared, case.size, case.size) / 8).float()

    def ours(a):
        means, tables = Means(*map(a.get, Means._fields)), BlockTables(kept.to(device))
        settings = {"block": case.block, "scale": case.scale, "wants_lse": True}
        return attend(a["query"], a["key"], a["value"], tables, means=means, **settings)

    def formula(a):
        q, rows = a["query"], kept[:, :, q_blocks]
        a = {name: x.repeat_interleave(heads // key_heads, 1) for name, x in a.items()}
        exact = (q @ a["key"].mT * case.scale).masked_fill(~rows[..., k_blocks], -torch.inf)
        rest = (q @ a["keys"].mT * case.scale + a["bias"][:, :, None]).masked_fill(rows[..., g_blocks], -torch.inf)
        scores = torch.cat([exact, rest], 3)
        weights = scores.softmax(3).to(q.dtype)
        out = weights @ torch.cat([a["value"], a["values"]], 2)
        if case.has_slope:
            out = out + weights[..., case.keys :].sum(3, keepdim=True) * (q @ a["slope"].to(q.dtype))
        return out, scores.logsumexp(3)

    expected = (gradients(formula, given, ()) for given in (in_float64(arguments), arguments))
    for results in zip(gradients(ours, to_device(arguments, device), ()), *expected, strict=True):
        assert_accurate(*results, dtype)

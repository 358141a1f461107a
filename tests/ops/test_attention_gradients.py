"""The backward operators of block-sparse attention, on awkward calls."""

import os
import random
import signal
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindiesd._attention.tables import Blocking, BlockTables
from mindiesd._npu.composed_backward import composed_backward
from mindiesd.testing.accuracy import assert_accurate
from mindiesd.testing.attention import BLOCK_SPARSE, CASES, RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import Draw, Sample, find_operator
from mindiesd.testing.steps import STEPS, in_float64

from ..helpers import DTYPES
from .test_attention import cases
from .test_gradients import gradients
from .test_gradients import test_gradients as check_gradients
from .test_hard_inputs import any_view

STEP = {step.name: step for step in STEPS}
internal = torch.ops.mindiesd_internal
each_operator = pytest.mark.parametrize("name", ["attend_backward", "means_backward"])


def rainfusion(arguments):
    return find_operator(RAINFUSION.operators[0])(**arguments)


@settings(max_examples=15)
@given(case=cases(), dtype=st.sampled_from(DTYPES), scale=st.sampled_from([None, -0.1, 0.0]), as_mask=st.booleans())
def test_random_calls(case, dtype, scale, as_mask):
    case = replace(case, scale=scale)
    record, make = (BLOCK_SPARSE, case.with_mask) if as_mask else (RAINFUSION, case.with_tables)
    check_gradients(record, Sample("random", make), "cpu", dtype)


def test_any_order_and_duplicates():
    tables = {"select_idx": torch.tensor([2, 0, 2, 1, 99]).expand(3, 2, 5), "select_num_idx": torch.full((3, 2), 4)}
    check_gradients(RAINFUSION, Sample("twice", lambda dtype: AttentionCase().with_tables(dtype) | tables), "cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [3, 30, 1000])
def test_tied_scores_share_their_weight_however_large(size, dtype):
    """The log-sum-exp of the largest has no digit left for the number of keys."""
    arguments = AttentionCase((70,), (256,), density=1, scale=1.0).with_tables(dtype)
    arguments |= {name: torch.full_like(arguments[name], size) for name in ("query", "key")}
    value = arguments["value"].requires_grad_()
    (found,) = torch.autograd.grad(rainfusion(arguments)[0].sum(), value)
    torch.testing.assert_close(found, torch.full_like(found, 70 / 256), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_key_with_all_the_weight_passes_nothing_to_the_scores(dtype):
    grad_query, grad_key, _ = gradients(rainfusion, CASES["huge_scores"].with_tables(dtype), (1,))
    assert not grad_query.any() and not grad_key.any()


def test_a_lone_key_has_a_weight_of_exactly_one():
    arguments = AttentionCase((300,), (1,), density=1, magnitude=2, scale=0.11).with_tables(torch.float32)
    value, upstream = arguments["value"].requires_grad_(), torch.eye(300, 64)[:, None].expand(-1, 2, -1)
    assert (torch.autograd.grad(rainfusion(arguments)[0], value, upstream)[0] == 1).all()


def test_the_weights_of_keys_and_means_sum_to_one_for_huge_scores():
    arguments = STEP["attend"].make(Draw(torch.float32)) | {"scale": 1e6}
    leaves = [arguments[name].clone().requires_grad_() for name in ("value", "value_means")]
    out, _ = internal.attend(**arguments | dict(zip(("value", "value_means"), leaves, strict=True)))
    of_values, of_means = (grad.sum(2) for grad in torch.autograd.grad(out.sum(), leaves))
    assert of_values.min() > 0 and of_means.min() > 0
    torch.testing.assert_close(of_values + of_means, torch.full_like(of_values, 2 * out.shape[2]))


def test_a_log_sum_exp_that_was_not_asked_for_may_be_nan():
    arguments = STEP["attend_backward"].make(Draw(torch.float32))
    without = {"lse": arguments["lse"] * torch.nan, "asked_for_lse": False}
    torch.testing.assert_close(internal.attend_backward(**arguments | without), internal.attend_backward(**arguments))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", [(7, 5), (33, 129)])
@pytest.mark.parametrize("operand", ["query", "key", "value", "upstream"])
def test_a_nan_reaches_what_it_does_in_float64(operand, block, dtype):
    case = AttentionCase((4 * block[0] + 3,), (4 * block[1] + 3,), head_size=9, block=block, density=0.4)
    arguments = case.with_tables(dtype)
    arguments["upstream"] = torch.ones_like(arguments["query"])
    arguments[operand][-1, :, -1] = torch.nan  # the last token also fills the spare lanes

    def nans(call, a):
        leaves = [a[name].requires_grad_() for name in ("query", "key", "value")]
        upstream = a.pop("upstream")
        return [grad.isnan() for grad in torch.autograd.grad(call(a)[0], leaves, upstream)]

    expected = nans(lambda a: RAINFUSION.reference(a, torch.float64), in_float64(arguments))
    assert any(x.any() for x in expected)
    torch.testing.assert_close(nans(rainfusion, arguments), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_head_full_of_nans_changes_no_other_head_or_sample(dtype):
    """It comes first, so that the others get the scratch memory that it has used."""
    clean = STEP["attend"].make(Draw(dtype))
    spoiled = {name: x.clone() for name, x in clean.items() if torch.is_tensor(x) and x.is_floating_point()}
    for x in spoiled.values():
        x[0, : x.shape[1] // 2] = torch.nan
    expected, found = (gradients(lambda a: internal.attend(**a), a, ()) for a in (clean, clean | spoiled))
    for before, after in zip(expected, found, strict=True):
        half = before.shape[1] // 2
        assert after[0, :half].isnan().any()
        assert torch.equal(after[1], before[1]) and torch.equal(after[0, half:], before[0, half:])


def test_nans_in_the_padding_reach_no_gradient():
    arguments = CASES["padded_batch"].with_tables(torch.bfloat16)
    expected = gradients(rainfusion, arguments, (1,))
    for name, lengths in (("query", "actual_seq_qlen"), ("key", "actual_seq_kvlen"), ("value", "actual_seq_kvlen")):
        for sample, length in zip(arguments[name], arguments[lengths], strict=True):
            sample[:, length:] = torch.nan
    torch.testing.assert_close(gradients(rainfusion, arguments, (1,)), expected, rtol=0, atol=0)


def attend_with_means(a):
    """Two query heads share the keys. It computes in the query's dtype, but for the softmax."""
    query, block, wide = a["query"], a["block"], torch.promote_types(a["query"].dtype, torch.float32)
    keys, values = (torch.cat([a[name], a[f"{name}_means"]], 2) for name in ("key", "value"))
    kept = a["blocks"].repeat_interleave(block, 2)[:, :, : query.shape[2]]
    exact = kept.repeat_interleave(block, 3)[..., : a["key"].shape[2]]
    dropped = ~kept.repeat_interleave(block // a["group"], 3)[..., : a["bias"].shape[2]]
    bias = torch.cat([exact.to(wide).log(), dropped.to(wide).log() + a["bias"][:, :, None]], 3)
    scores = query.to(wide) @ keys.to(wide).mT * a["scale"] + bias
    weights = scores.softmax(3).to(query.dtype)
    share = weights[..., exact.shape[3] :].sum(3, keepdim=True)
    return weights @ values + share * (query @ a["slope"].to(query.dtype)), scores.logsumexp(3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [0.3, -2.0, 0.0])
def test_gradients_through_several_tiles_of_means(scale, dtype):
    draw = Draw(dtype)
    blocks = draw(1, 2, 3, 19) > 0.5
    blocks[0, 0, 0], blocks[0, 0, 1], blocks[0, 1, 2, :8] = True, False, True  # no means, only means, a hidden tile
    arguments = {"query": draw(1, 2, 150, 9), "blocks": blocks, "counts": None, "block": 64, "group": 4, "scale": scale}
    arguments |= zip(("key", "value"), draw(2, 1, 1, 1190, 9), strict=True)
    arguments |= zip(("key_means", "value_means"), draw(2, 1, 1, 298, 9), strict=True)
    arguments |= {"bias": draw(1, 1, 298, dtype=torch.float32), "slope": draw(1, 1, 9, 9).float() / 8}
    ours = gradients(lambda a: internal.attend(**a, wants_lse=True), arguments, ())
    exact, plain = (gradients(attend_with_means, a, ()) for a in (in_float64(arguments), arguments))
    for found in zip(ours, exact, plain, strict=True):
        assert_accurate(*found, dtype)


@pytest.mark.parametrize("name", ["attend_backward", "means_backward"], ids=["alone", "beside_means"])
def test_the_npus_composed_form_equals_the_kernel(name):
    a, has_means = STEP[name].make(Draw(torch.float32)), name == "means_backward"
    grads, results, value = (a["grad_out"], a["grad_lse"]), (a["out"], a["lse"]), a.get("value", a["key"].flip(2))
    tables, blocking = BlockTables(a["blocks"]), Blocking(a["query"], a["key"], [128, 128])
    expected = internal.attend_backward(
        *grads, a["query"], a["key"], value, *results, *tables, [128, 128], None, None, a["scale"], True, has_means
    )
    found = composed_backward(*grads, value, *results, tables, blocking, a["scale"], has_means)
    torch.testing.assert_close(found, expected)


@each_operator
def test_any_view_gives_the_result_of_its_copy(name):
    choose, operator = random.Random(0), getattr(internal, name)
    for dtype in DTYPES:
        arguments = STEP[name].make(Draw(dtype))
        views = {n: any_view(x, choose) for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
        copies = {n: view.resolve_neg().contiguous() for n, view in views.items()}
        torch.testing.assert_close(operator(**arguments | views), operator(**arguments | copies), atol=0, rtol=0)


@each_operator
def test_every_tensor_is_checked(name):
    arguments = STEP[name].make(Draw(torch.float16))
    for which in (n for n, x in arguments.items() if torch.is_tensor(x)):
        tensor = arguments[which]
        for wrong in (tensor[:1], tensor[0], tensor[:, :, :2], *([] if which == "slope" else [tensor.double()])):
            with pytest.raises(RuntimeError, match="invalid argument"):
                getattr(internal, name)(**arguments | {which: wrong})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks": torch.full((6, 4, 1), 3), "counts": torch.ones(6, 4).long()}, "its sample's 3 key blocks, got 3"),
        ({"blocks": None, "counts": torch.ones(6, 4).long()}, "counts needs the lists"),
        ({"block_shape": [128, 0]}, "two positive sizes"),
        ({"kv_lens": [300, 301]}, "between 0 and 300"),
        ({"scale": float("inf")}, "must be finite"),
    ],
)
def test_bad_settings_are_refused(change, message):
    with pytest.raises(RuntimeError, match=message):
        internal.attend_backward(**STEP["attend_backward"].make(Draw(torch.float16)) | change)


def test_a_signal_handler_stops_a_long_call():
    """The whole call would take many minutes, and run into the tests' time limit."""

    def interrupt(*_):
        raise KeyboardInterrupt

    x, before = torch.zeros(1, 1, 2**20, 1), signal.signal(signal.SIGUSR1, interrupt)
    lse, timer = x[..., 0], threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGUSR1))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            internal.attend_backward(x, lse, x, x, x, x, lse, None, None, [2**16, 2**16], None, None, 1.0, True)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_the_gradient_of_the_summaries():
    step, draw = STEP["summarise_groups"], Draw(torch.float32)
    arguments = step.make(draw)
    arguments["metric"] += draw(*arguments["metric"].shape) / 10  # so that it is not symmetric
    ours, plain = (
        gradients(lambda a, call=call: call(**a), arguments, ()) for call in (internal.summarise_groups, step.reference)
    )
    for found in zip(ours, gradients(lambda a: step.reference(**a), in_float64(arguments), ()), plain, strict=True):
        assert_accurate(*found)

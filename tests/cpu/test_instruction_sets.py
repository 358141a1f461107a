from dataclasses import replace

import pytest
import torch

from mindiesd._native.loader import native
from mindiesd.testing import FUSED_LAYERS
from mindiesd.testing.accuracy import assert_accurate, judge
from mindiesd.testing.attention import CASES, RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.steps import STEPS, in_float64

from ..helpers import DTYPES, check_against_reference
from ..ops.test_gradients import gradients
from ..ops.test_steps import check_step
from ..sparse import test_clustered
from ..sparse.test_compensation import SMALL_BLOCKS, check_call

rainfusion = torch.ops.mindiesd.rainfusionattention


@pytest.fixture(params=native.facts.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("MINDIESD_CPU_ISA", request.param)
    assert native.facts.instruction_set() == request.param


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("record", [RAINFUSION, *FUSED_LAYERS], ids=lambda record: record.name)
def test_every_sample(record, dtype, monkeypatch):
    for sample in record.samples:
        arguments = sample.make(dtype)
        # The references take far longer than the kernels.
        references = {precision: record.reference(arguments, precision) for precision in (torch.float64, dtype)}
        computed = replace(record, reference=lambda _, precision, references=references: references[precision])
        for name in native.facts.instruction_sets():
            monkeypatch.setenv("MINDIESD_CPU_ISA", name)
            assert judge(computed, arguments, "cpu").passes, (sample.name, name)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", ["small_blocks", "odd_query_block", "head_size_256", "one_token", "negative_scale"])
def test_gradients(case, dtype, monkeypatch):
    arguments = CASES[case].with_tables(dtype)
    exact = gradients(lambda a: RAINFUSION.reference(a, torch.float64), in_float64(arguments), ())
    plain = gradients(lambda a: RAINFUSION.reference(a, dtype), arguments, ())
    for name in native.facts.instruction_sets():
        monkeypatch.setenv("MINDIESD_CPU_ISA", name)
        for found in zip(gradients(lambda a: rainfusion(**a), arguments, ()), exact, plain, strict=True):
            assert_accurate(*found)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_means_gradients(instruction_set, dtype):
    check_step(next(step for step in STEPS if step.name == "means_backward"), "cpu", dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_compensation(instruction_set, dtype):
    check_call(SMALL_BLOCKS, "BSND", "cpu", dtype)
    test_clustered.check_call(test_clustered.SMALL_BLOCKS, "cpu", dtype, size=21)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_16_bit_value_survives_conversion(instruction_set, dtype):
    """With one key per sample, the output is the value."""
    value = torch.arange(2**16).to(torch.int16).view(dtype).view(256, 1, 1, 256)
    if dtype == torch.bfloat16:
        value = value.masked_fill(value.abs() < torch.finfo(dtype).tiny, 0)  # the dot product instructions flush these
    zeros, table = torch.zeros_like(value), torch.zeros(256, 1, 1, dtype=torch.int64)
    out, _ = rainfusion(zeros, zeros, value, table, table[..., 0] + 1, [1, 1], None, None, None, None, "BNSD", "BNSD")
    torch.testing.assert_close(out, value, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_layers_round_to_nearest_even_and_keep_nan(instruction_set, dtype):
    below = torch.arange(0x0800, 0x7800).to(torch.int16).view(dtype).float()
    ties = (below[:-1] + below[1:]) / 2
    odd_nan = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    wide = torch.cat([odd_nan, ties, -ties, ties.nextafter(below[1:]), ties.nextafter(below[:-1]), odd_nan])
    out = torch.ops.mindiesd.mul_add(torch.zeros_like(wide, dtype=dtype), wide, torch.ones_like(wide))
    torch.testing.assert_close(out, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_an_unknown_instruction_set_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("MINDIESD_CPU_ISA", "avx9")
    with pytest.raises(RuntimeError, match=f"{native.facts.instruction_sets()[0]}.*got 'avx9'"):
        rainfusion(**AttentionCase().with_tables(torch.float32))


@pytest.mark.parametrize(
    "case",
    [AttentionCase((2500, 2500), (300, 300), heads=6, kv_heads=3), AttentionCase((700,), (900,), 2, 1, block=(32, 16))],
    ids=["many_heads", "one_key_head"],
)
def test_the_thread_count_changes_nothing(case):
    def results():
        return *rainfusion(**arguments), *gradients(lambda a: rainfusion(**a), arguments, ())

    arguments = case.with_tables(torch.float32)
    check_against_reference(RAINFUSION, arguments, "cpu")
    threads, expected = torch.get_num_threads(), results()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


def test_offsets_past_32_bits():
    """Only the pages that are touched take memory."""
    arguments = AttentionCase((3,), (3,), density=1).with_tables(torch.bfloat16)
    spread = torch.empty(2**32 + 256, dtype=torch.bfloat16).as_strided((3, 2, 64), (2**31 + 64, 64, 1))
    spread.copy_(arguments["key"])
    torch.testing.assert_close(rainfusion(**arguments | {"key": spread}), rainfusion(**arguments), rtol=0, atol=0)
